"""The texts behind an evaluation's rows: raw where the data set has them, decoded otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..batching.lengths import is_arrow
from ..metrics.text import REFERENCE_COLUMNS, GivenReferences, decode
from ..types import Row, TextRecord
from .results import Result
from .schedule import EvalSet

_SAMPLES = 5


@dataclass
class EvalTexts:
    """
    Args:
        data: ``None`` behind a loader that the user built.
        chosen: The rows that were evaluated, if not all were.
        references: As ``TextMetrics`` takes them.
        prefix: The evaluation's prefix, which ends in the name of its set.
    """

    tokenizer: PreTrainedTokenizerBase | None
    data: EvalSet | None
    chosen: np.ndarray | None
    references: GivenReferences | None
    prefix: str

    def _columns(self) -> Sequence[str]:
        if self.data is None:
            return ()
        raw = self.data.raw
        if is_arrow(raw):
            return raw.column_names
        first: Row = next(iter(self.data.stream), {}) if self.data.streamed else self.data.indexed[0]
        return list(first) if isinstance(first, Mapping) else ()

    def _column(self, name: str) -> list[Any]:
        assert self.data is not None
        raw = self.data.raw
        if is_arrow(raw):
            return self._select(raw.with_format("arrow")[:].column(name).to_pylist())
        if self.data.streamed:
            return [row[name] for row in islice(self.data.stream, None if self.chosen is None else len(self.chosen))]
        raw = self.data.indexed
        return [raw[row][name] for row in (range(len(raw)) if self.chosen is None else self.chosen.tolist())]

    def _select(self, values: Sequence[Any]) -> list[Any]:
        return list(values) if self.chosen is None else [values[row] for row in self.chosen.tolist()[: len(values)]]

    def _text_column(self, *names: str) -> list[Any] | None:
        for name in filter(self._columns().__contains__, names):
            values = self._column(name)
            first = values[0][0] if isinstance(values[0], list | tuple) and values[0] else values[0]
            if isinstance(first, str):
                return values
        return None

    def raw_references(self) -> list[Any] | None:
        given = self.references
        if isinstance(given, Mapping):
            name = max((name for name in given if f"_{self.prefix}".endswith(f"_{name}")), key=len, default=None)
            if name is None:
                raise ValueError(f"TextMetrics has references for {', '.join(given)}, and none for {self.prefix}.")
            given = given[name]
        if given is None:
            return self._text_column(*REFERENCE_COLUMNS)
        if isinstance(given, str):
            if given not in (columns := self._columns()):
                raise ValueError(
                    f"The references are to be in the column {given!r}, but the data set has {list(columns)}. "
                    "Keep that column when tokenising; the trainer hides it from the model."
                )
            return self._column(given)
        if self.data is not None and not self.data.streamed and len(given) != len(self.data.indexed):
            raise ValueError(
                f"TextMetrics has {len(given)} references, but {self.prefix} has {len(self.data.indexed)} rows. "
                "To score several sets, keep the references in a column of each."
            )
        return self._select(given)

    def records(self, result: Result, only_samples: bool = False) -> Iterator[TextRecord]:
        """Source, prediction and reference of each row, or of the same few at every evaluation."""
        count, tokenizer = len(result.rows), self.tokenizer
        assert tokenizer is not None
        each = len(result.predictions) // count
        sources, references = self._text_column("source"), self.raw_references()

        def text(raw: list[Any] | None, ids: Any, row: int) -> Any:
            if raw is not None:
                return raw[row]
            return None if ids is None else decode(tokenizer, ids[row : row + 1])[0]

        for row in np.unique(np.linspace(0, count - 1, _SAMPLES, dtype=int)).tolist() if only_samples else range(count):
            predictions = decode(tokenizer, result.predictions[row * each : (row + 1) * each])
            yield {
                "source": text(sources, result.inputs, row),
                "prediction": predictions[0] if each == 1 else predictions,
                "reference": text(references, result.labels, row),
            }
