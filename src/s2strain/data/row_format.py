"""What a kind of model makes of examples. Free of Arrow, which the trainer and the predictor run without."""

import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from transformers import PreTrainedTokenizerBase

from ..config.choices import ROW_RULES
from ..config.data import MIDDLE
from ..errors import InputError
from .example import Example
from .messages import size_of_turn
from .unknown import UnknownTokens

if TYPE_CHECKING:
    from datasets import Dataset

Cells = Mapping[str, Sequence[object]]
"""By column."""
_FAULTS_NAMED = 5


@dataclass(frozen=True)
class TokenizerOptions:
    """
    Args:
        keep_texts: The rows are to be scored.
        keep_all: Also those without a source or a target, so that predictions line up with their file.
        has_set_length: ``max_target`` is the user's, and not merely what the model can write.
        positions: Of a decoder-only model, which the prompt and the answer share.
    """

    prefix: str
    max_source: int
    max_target: int
    max_rows: int | None
    keep_texts: bool
    keep_all: bool
    truncation: str = MIDDLE
    has_set_length: bool = True
    positions: int = sys.maxsize
    row_rules: int = ROW_RULES

    @property
    def skips_long(self) -> bool:
        """A part of a target would teach the model to stop short. A row that is scored is cut for its loss alone."""
        return not (self.has_set_length or self.keep_texts)


@dataclass
class Tally:
    """What became of a split's rows. ``passed_over`` are files that skipped rows name, with a stamp of each."""

    counts: Counter[str] = field(default_factory=Counter)
    unknown: dict[str, UnknownTokens] = field(default_factory=lambda: defaultdict(UnknownTokens))
    passed_over: dict[str, int] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """Of the first rows that cannot be used. They are collected so that one run finds them all."""
    faulty: int = 0
    fingerprints: list[int] = field(default_factory=list)
    rows: int = 0
    """So far, if the format counts them."""
    warning: str | None = None
    has_checksum: bool = True
    """False if the rows' checksum cannot be compared with the one that their run has stored."""

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.faulty += 1
            if self.faulty <= _FAULTS_NAMED:
                self.faults.append(str(error))

    def raise_faults(self) -> None:
        named = " ".join(self.faults)
        if self.faulty > _FAULTS_NAMED:
            raise InputError(f"{self.faulty:,} rows cannot be used, among them: {named}")
        if self.faulty > 1:
            raise InputError(f"{self.faulty:,} rows cannot be used: {named}")
        if self.faulty:
            raise InputError(named)


@dataclass
class RowFormat(ABC):
    """How examples become a model's columns."""

    tokenizer: PreTrainedTokenizerBase
    options: TokenizerOptions

    unchecked: ClassVar[tuple[str, ...]] = ()
    """Columns that may differ between copies of the same rows."""

    @property
    def identity(self) -> object:
        """Changes when the same examples would give other rows."""
        return type(self).__name__, self.options, _describe(self.tokenizer)

    def check(self, example: Example) -> None:  # noqa: B027
        """Raises if the example cannot be used, where that is cheap to know."""

    def accepts(self, example: Example, tally: Tally) -> bool:
        return True

    def is_current(self, dataset: "Dataset", passed_over: dict[str, int]) -> bool:
        return True

    def has_length_limit(self, dataset: "Dataset") -> bool:
        """Whether the limits on a target's and an output's tokens cut these rows' texts."""
        return True

    def references(self, example: Example) -> list[str] | None:
        """What its prediction is scored against."""
        return example.references

    @abstractmethod
    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        """A row for each example, except in training, where one may get none or several."""

    @abstractmethod
    def target_ids(self, target: str) -> list[int]:
        """What the model would have to generate for this text, uncut."""


def _describe(tokenizer: PreTrainedTokenizerBase) -> object:
    probe = "A probe: Ünïcödé 文字, 12.5 MiXed  case!"
    languages = getattr(tokenizer, "src_lang", None), getattr(tokenizer, "tgt_lang", None)
    encoded = dict(tokenizer(probe, text_target=probe))
    return (
        type(tokenizer).__name__,
        sorted(tokenizer.get_vocab().items()),
        encoded,
        languages,
        tokenizer.truncation_side,
        _pipeline(tokenizer),
    )


def _pipeline(tokenizer: PreTrainedTokenizerBase) -> object:
    """Two tokenizers with one vocabulary may differ in the characters that they keep."""
    if not tokenizer.is_fast:
        return None
    backend = tokenizer.backend_tokenizer
    steps = [step.__getstate__() for step in (backend.normalizer, backend.pre_tokenizer) if step is not None]
    return steps, repr(tokenizer.added_tokens_decoder)


def size_of(example: Example) -> int:
    turns = [*(example.turns or ()), *filter(None, [example.answer])]
    size = len(example.source) + sum(map(len, example.references or ())) + sum(map(size_of_turn, turns))
    if example.clip and example.clip.data:
        size += len(example.clip.data)
    return size
