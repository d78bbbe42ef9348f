"""Rows that a data set builds when they are asked for: each is built once, and sorted among those in memory."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..backends import Backend
from ..batching.collate import Collate
from ..batching.lengths import LengthReader, Lengths, is_arrow
from ..generation.languages import Languages
from ..models import Language
from ..types import Row
from .schedule import NO_ROWS, EvalBatch, EvalSet, EvalSharder, Schedule, collated_window
from .workers import Workers

# Text fits whole, and is sorted as well as a list is. Sound and images come in windows of this size.
_WINDOW_BYTES = 256 * 2**20


class _Window(NamedTuple):
    rows: list[Row]
    lengths: Lengths


def _size(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _size(value[0]) if value else 0
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 32)


class BuiltRows:
    """``chosen`` are the rows to evaluate. Every rank must use ``lengths`` and ``schedule``."""

    def __init__(
        self,
        data: EvalSet,
        chosen: np.ndarray,
        sharder: EvalSharder,
        reader: LengthReader,
        workers: Workers,
        backend: Backend,
    ) -> None:
        self._data, self._chosen, self._reader, self._backend = data, chosen, reader, backend
        shares = replace(sharder, in_step=False).batches(len(chosen), None, None)
        self._places = np.concatenate([NO_ROWS, *shares])
        wanted = [chosen[share].tolist() for share in shares]
        # As bytes: each tensor from a worker would hold a file open for as long as it is kept.
        packed = workers.count > 0
        self._windows = self._fill(
            map(pickle.loads, workers.loader(data, wanted, pickle.dumps))
            if packed
            else workers.loader(data, wanted, list)
        )

    def _fill(self, chunks: Iterator[list[Row]]) -> Iterator[_Window]:
        rows: list[Row] = []
        size = 0
        for chunk in chain(chunks, [[]]):
            rows += chunk
            size += sum(map(_size, chunk))
            if rows and (size > _WINDOW_BYTES or not chunk):
                yield _Window(rows, self._reader.measure_rows(rows))
                rows, size = [], 0

    @cached_property
    def _first(self) -> list[_Window]:
        return [window] if (window := next(self._windows, None)) else []

    @cached_property
    def lengths(self) -> Lengths:
        """Of the first window on every rank, which for text is all rows."""
        shares = self._backend.gather([each.lengths for each in self._first])
        return Lengths.joined([part for share in shares for part in share])

    def schedule(self, sharder: EvalSharder, collate: Collate, languages: Languages | None) -> Schedule:
        alone = replace(sharder, rank=0, ranks=1, in_step=False)

        whole = len(self._first) == 1 and len(self._first[0].rows) == len(self._places) and not sharder.in_step
        size = len(alone.batches(len(self._places), self._first[0].lengths, None)) if whole and not languages else None

        def batches() -> Iterator[EvalBatch]:
            start = 0
            while True:
                window = self._first.pop() if self._first else next(self._windows, None)
                rows = window.rows if window else []
                places, start = self._places[start : start + len(rows)], start + len(rows)
                spoken = self._languages_of(rows, places, languages)
                groups = alone.batches(len(rows), window.lengths, spoken) if window else []
                count = max(self._backend.gather(len(groups))) if sharder.in_step else len(groups)
                if not count:
                    return
                if not rows:
                    rows, places = [self._data.model_rows[int(self._chosen[0])]], NO_ROWS
                    spoken = self._languages_of(rows, np.zeros(1, int), languages)
                yield from collated_window(rows, places, groups + [NO_ROWS] * (count - len(groups)), collate, spoken)

        return Schedule(batches(), size)

    def _languages_of(self, rows: list[Row], places: np.ndarray, languages: Languages | None) -> list[Language] | None:
        if languages is None:
            return None
        return [languages.of_row(self._with_stored(row, place)) for row, place in zip(rows, places, strict=True)]

    def _with_stored(self, row: Row, place: int) -> Row:
        """With the columns that upstream drops from a table before its transform."""
        if self._data.dataset is self._data.raw or not is_arrow(raw := self._data.raw):
            return row
        return {**raw.with_format(None)[int(self._chosen[place])], **row}
