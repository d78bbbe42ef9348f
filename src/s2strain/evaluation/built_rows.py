"""Rows that a data set builds when they are asked for: each is built once, and sorted among those in memory."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..backends import Backend
from ..batching.collate import Collate
from ..batching.lengths import LengthReader, Lengths, is_arrow
from ..generation.languages import Languages
from ..models import Language
from ..types import Row
from .schedule import NO_ROWS, EvalBatch, EvalSet, EvalSharder, Schedule, collated_window, languages_of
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
    if isinstance(value, str | bytes):
        return len(value)
    return getattr(value, "nbytes", 32)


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
        self._data = data
        self._chosen = chosen
        self._reader = reader
        self._backend = backend
        shares = replace(sharder, in_step=False).batches(len(chosen), None, None)
        self._places = np.concatenate([NO_ROWS, *shares])
        wanted = [chosen[share].tolist() for share in shares]
        if workers.count:
            # As bytes: each tensor from a worker would hold a file open for as long as it is kept.
            self._windows = self._fill(map(pickle.loads, workers.loader(data, wanted, pickle.dumps)))
        else:
            self._windows = self._fill(workers.loader(data, wanted, list))

    def _fill(self, chunks: Iterator[list[Row]]) -> Iterator[_Window]:
        rows: list[Row] = []
        size = 0
        for chunk in chunks:
            rows += chunk
            size += sum(map(_size, chunk))
            if size > _WINDOW_BYTES:
                yield _Window(rows, self._reader.measure_rows(rows))
                rows = []
                size = 0
        if rows:
            yield _Window(rows, self._reader.measure_rows(rows))

    @cached_property
    def _first(self) -> list[_Window]:
        """The first window, if there is one, until the schedule takes it."""
        return list(islice(self._windows, 1))

    @cached_property
    def lengths(self) -> Lengths:
        """Of the first window on every rank, which for text is all rows."""
        shares = self._backend.gather([each.lengths for each in self._first])
        return Lengths.joined([part for share in shares for part in share])

    def schedule(self, sharder: EvalSharder, collate: Collate, languages: Languages | None) -> Schedule:
        alone = replace(sharder, rank=0, ranks=1, in_step=False)
        has_all_rows = len(self._first) == 1 and len(self._first[0].rows) == len(self._places)
        size = None
        if has_all_rows and not sharder.in_step and not languages:
            size = len(alone.batches(len(self._places), self._first[0].lengths, None))

        def batches() -> Iterator[EvalBatch]:
            start = 0
            while True:
                rows, lengths = self._next_window()
                places = self._places[start : start + len(rows)]
                start += len(rows)
                spoken = self._languages_of(rows, places, languages)
                groups = alone.batches(len(rows), lengths, spoken)
                if sharder.in_step:
                    groups += [NO_ROWS] * (max(self._backend.gather(len(groups))) - len(groups))
                if not groups:
                    return
                if not rows:
                    # Fillers need a row.
                    rows = [self._data.model_rows[int(self._chosen[0])]]
                    spoken = self._languages_of(rows, np.zeros(1, int), languages)
                yield from collated_window(rows, places, groups, collate, spoken)

        return Schedule(batches(), size)

    def _next_window(self) -> tuple[list[Row], Lengths | None]:
        if self._first:
            return self._first.pop()
        return next(self._windows, ([], None))

    def _languages_of(self, rows: list[Row], places: np.ndarray, languages: Languages | None) -> list[Language] | None:
        return languages_of(map(self._with_stored, rows, places), languages)

    def _with_stored(self, row: Row, place: int) -> Row:
        """With the columns that upstream drops from a table before its transform."""
        raw = self._data.raw
        if self._data.dataset is raw or not is_arrow(raw):
            return row
        return {**raw.with_format(None)[int(self._chosen[place])], **row}
