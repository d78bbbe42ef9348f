"""How much of a text the tokenizer cannot spell."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakSet

from transformers import PreTrainedTokenizerBase

from ..logs import from_data

# Stray symbols stay well below this. A language whose letters the tokenizer lacks is above it.
HIGH_SHARE = 0.02
REPORTED: WeakSet[object] = WeakSet()
"""Data sets whose share has been said, so that a trainer does not say it again."""


@dataclass
class UnknownTokens:
    """``example`` is a row with many of them, and not one of a word or two."""

    unknown: int = 0
    total: int = 0
    example: str = ""
    worst: float = 0.0

    def add(self, tokenizer: PreTrainedTokenizerBase, rows: list[list[int]], texts: Sequence[str] = ()) -> None:
        self.total += sum(map(len, rows))
        # Byte-level tokenizers spell everything, and some name their end token as the unknown one.
        unknown = tokenizer.unk_token_id
        if unknown in (None, tokenizer.eos_token_id, tokenizer.pad_token_id):
            return
        for number, ids in enumerate(rows):
            count = ids.count(unknown)
            self.unknown += count
            weight = count / (len(ids) + 10)
            if weight > self.worst:
                start = max(ids.index(unknown) - 10, 0)
                spelt = repr(tokenizer.decode(ids[start : start + 40]))
                self.worst = weight
                self.example = f"one reads {spelt}"
                if texts:
                    self.example = f"{texts[number][:120]!r} becomes {spelt}"

    @property
    def share(self) -> str:
        share = self.unknown / max(self.total, 1)
        if share == 0:
            return "0%"
        if share < 0.001:
            return "under 0.1%"
        return f"{share:.1%}"

    def warning(self, where: str, side: str) -> str | None:
        if self.unknown <= HIGH_SHARE * self.total:
            return None
        harm = "can never write that text" if side == "target" else "cannot read that text"
        return (
            f"{where}: {self.share} of the {side} tokens are unknown to the tokenizer, so the model {harm}. "
            f"For example, {from_data(self.example)}. "
            "Choose a model that knows the language, or train with add_missing_characters."
        )
