"""What a kind of model makes of pairs. Free of Arrow, which the trainer and the predictor run without."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .columns import Example
from .unknown import UnknownTokens

if TYPE_CHECKING:
    from datasets import Dataset

Cells = Mapping[str, Sequence[object]]
"""By column."""
_FAULTS_NAMED = 5


@dataclass(frozen=True)
class TokenizerOptions:
    """``keep_all`` keeps rows without a source or a target, so that predictions line up with their file."""

    prefix: str
    max_source: int
    max_target: int
    max_rows: int | None
    keep_texts: bool
    keep_all: bool


@dataclass
class Tally:
    """What became of a split's rows. ``passed_over`` are files that skipped rows name, with a stamp of each."""

    counts: Counter[str] = field(default_factory=Counter)
    unknown: dict[str, UnknownTokens] = field(default_factory=lambda: defaultdict(UnknownTokens))
    passed_over: dict[str, int] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """Of the first rows that cannot be used. They are collected so that one run finds them all."""
    faulty: int = 0

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.faults, self.faulty = [*self.faults, str(error)][:_FAULTS_NAMED], self.faulty + 1

    def raise_faults(self) -> None:
        if self.faults:
            count = f"{self.faulty:,} rows cannot be used{', among them' * (self.faulty > _FAULTS_NAMED)}: "
            raise InputError(count * (self.faulty > 1) + " ".join(self.faults))


@dataclass
class RowFormat(ABC):
    """How pairs become a model's columns."""

    tokenizer: PreTrainedTokenizerBase
    options: TokenizerOptions

    unchecked: ClassVar[tuple[str, ...]] = ()
    """Columns that may differ between copies of the same rows."""

    @property
    def identity(self) -> object:
        """Changes when the same pairs would give other rows."""
        return type(self).__name__, self.options, _describe(self.tokenizer)

    def check(self, pair: Example) -> None:  # noqa: B027
        """Raises if the pair cannot be used, where that is cheap to know."""

    def accepts(self, pair: Example, tally: Tally) -> bool:
        return True

    def is_current(self, dataset: "Dataset", passed_over: dict[str, int]) -> bool:
        return True

    @abstractmethod
    def columns(self, pairs: list[Example], tally: Tally) -> Cells: ...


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
    )


def size_of(pair: Example) -> int:
    texts = (pair.source, *(pair.references or ()), *(turn["content"] for turn in pair.turns or ()))
    return sum(map(len, texts)) + len((pair.clip and pair.clip.data) or b"")
