"""The texts behind an evaluation's rows: raw where the data set has them, decoded otherwise."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..batching.lengths import is_arrow, sampled_checksum
from ..metrics.outputs import describe_outputs
from ..metrics.preparation import TextPreparation
from ..metrics.references import Reference, own_references, texts_of
from ..models.decoding import TextDecoder
from ..types import IGNORED, LogLine, Nested, Row, Rows, TextRecord
from .results import Result
from .schedule import EvalSet
from .sequences import are_ids


def _identity(rows: Rows) -> object:
    """A copy of stored rows is the same set. Other rows cannot be read without being built."""
    checksum = sampled_checksum(rows)
    if checksum is None or not isinstance(rows, Sized):
        return id(rows)
    return len(rows), checksum


def name_among(eval_dataset: Rows | dict[str, Rows] | None, rows: Rows) -> str | None:
    """The name of ``rows`` in a trainer's ``eval_dataset``; "eval" if they are all of it."""
    if eval_dataset is None:
        return None
    sets = eval_dataset if isinstance(eval_dataset, dict) else {"eval": eval_dataset}
    for name, known in sets.items():
        if known is rows:
            return name
    return next((name for name, known in sets.items() if _identity(known) == _identity(rows)), None)


@dataclass
class EvalTexts:
    """``TextMetrics`` gets this with the predictions, and leaves here what it scored them with.

    Args:
        data: ``None`` behind a loader that the user built.
        row_numbers: Each evaluated row's place in the data set.
        eval_dataset: The trainer's.
        prefix: The evaluation's prefix, which ends in the name of its set.
        seen: For each row, whether it is trained on.
        generation_config, names_language: As ``TextDecoder`` takes them.
    """

    tokenizer: PreTrainedTokenizerBase | None
    data: EvalSet | None
    result: Result
    row_numbers: np.ndarray
    set_size: int | None
    eval_dataset: Rows | dict[str, Rows] | None
    set_name: str | None
    prefix: str
    generation_config: GenerationConfig | None = None
    names_language: bool = False
    seen: np.ndarray | None = None
    decoder_only: bool = False
    references: Sequence[Reference] | None = None
    scoring: LogLine = field(default_factory=dict)

    @property
    def answers(self) -> Nested:
        """The predictions without any prompt, if they have one."""
        return self.result.answers

    def decoder(self, tokenizer: PreTrainedTokenizerBase) -> TextDecoder:
        return TextDecoder(tokenizer, self.generation_config, self.names_language)

    @cached_property
    def identity(self) -> object:
        return self.prefix if self.data is None else _identity(self.data.raw)

    @property
    def own_loader(self) -> bool:
        return self.data is None

    @property
    def streamed(self) -> bool:
        return self.data is not None and self.data.streamed

    @property
    def sequences(self) -> int:
        return len(self.result.predictions)

    def rival_set_has(self, rows: int) -> bool:
        rival = self.eval_dataset
        if rival is None or isinstance(rival, dict) or self.data is None or self.set_name is not None:
            return False
        return not isinstance(rival, Sized) or len(rival) == rows

    def _texts_of_rows(self) -> Sequence[TextRecord]:
        if self.result.texts is not None:
            return self.result.texts
        if self.data is None or is_arrow(self.data.raw):
            return []
        rows = (self.data.indexed[number] for number in self.row_numbers.tolist())
        return [row for row in rows if isinstance(row, dict)]

    def column_names(self) -> Sequence[str]:
        stored = [] if self.data is None else self.data.table_columns
        return list(dict.fromkeys([*stored, *(name for row in self._texts_of_rows() for name in row)]))

    def column(self, name: str) -> list[Reference]:
        if self.data is not None and is_arrow(self.data.raw) and name in self.data.table_columns:
            table = self.data.raw.with_format("python", columns=[name]).select_columns(name)
            return table[self.row_numbers.tolist()][name]
        return [row.get(name) for row in self._texts_of_rows()]

    def sources(self) -> list[str] | None:
        """As they were given, or else decoded."""
        if "source" in self.column_names():
            return [str(text) for text in self.column("source")]
        if self.tokenizer is None:
            return None
        ids = self.result.inputs if self.result.prompts is None else self.result.prompts
        if ids is None and self.data is not None and not self.streamed:
            ids = [self._prompt_of(self.data.indexed[row]) for row in self.row_numbers.tolist()]
        if ids is None or np.asarray(ids[0]).dtype.kind != "i":
            return None
        return TextDecoder(self.tokenizer).texts(ids)

    def _prompt_of(self, row: Row) -> np.ndarray:
        ids = np.asarray(row.get("input_ids"))
        if self.decoder_only and np.shape(row.get("labels", ())) == ids.shape:
            return ids[(np.asarray(row["labels"]) != IGNORED).cumsum() == 0]
        return ids

    def describe_outputs(self) -> dict[str, float]:
        result = self.result
        generated = result.predictions if result.answers is None else result.answers
        if self.tokenizer is None or not are_ids(generated) or len(generated) % len(self.row_numbers):
            return {}
        decoder = self.decoder(self.tokenizer)
        known = len(self.tokenizer)
        pad = self.tokenizer.pad_token_id

        def decoded(ids: np.ndarray) -> list[str]:
            # A model may have more rows than its tokenizer has tokens.
            return decoder.texts([row[(row < known) & (row != pad)].tolist() for row in ids])

        references = None
        if self.references is not None:
            prepare = TextPreparation(None)
            references = [next(map(prepare, texts_of(row)), "") for row in self.references]
        elif are_ids(result.labels):
            references = decoded(result.labels)
        return describe_outputs(decoded(generated[:: len(generated) // len(self.row_numbers)]), references)

    def records(self, samples: int | None) -> Iterator[TextRecord]:
        """Source, prediction and reference of each row, or of the same few at every evaluation."""
        assert self.tokenizer is not None
        result = self.result
        count = len(self.row_numbers)
        generated = result.predictions if result.answers is None else result.answers
        prompts = result.inputs if result.prompts is None else result.prompts
        each = len(generated) // count
        sources = self.column("source") if "source" in self.column_names() else None
        references = self.references
        if references is None:
            own = own_references(self)
            if own is not None:
                references = own.rows
        rows: Sequence[int] = range(count)
        if samples:
            rows = np.unique(np.linspace(0, count - 1, min(samples, count), dtype=int)).tolist()
        decoder = self.decoder(self.tokenizer)
        for row in rows:
            outputs = list(decoder.outputs(generated[row * each : (row + 1) * each]))
            record = {
                "source": _text(row, sources, prompts, decoder),
                "prediction": outputs[0].text if each == 1 else [output.text for output in outputs],
                "reference": _text(row, references, result.labels, decoder),
            }
            if outputs[0].reasoning:
                record["reasoning"] = outputs[0].reasoning
            yield record


def _text(row: int, raw: Sequence[Reference] | None, ids: Nested, decoder: TextDecoder) -> str | list[str] | None:
    if raw is not None:
        value = raw[row]
        if isinstance(value, str):
            return value
        if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            return list(value)
    if ids is None:
        return None
    return decoder.texts(ids[row : row + 1])[0]
