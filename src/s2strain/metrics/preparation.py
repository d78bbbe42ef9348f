"""What is done to predictions and references alike before they are scored."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from ..reasoning import CLOSE, OPEN, split_reasoning
from ..transcripts import SILENCE, has_times, without_times
from .normalizer import Normalizer


@dataclass
class TextPreparation:
    """Remembers which of its steps changed any text, so that the signature names only those."""

    normalize: Callable[[str], str] | None
    drops_times: bool = True
    _composed: bool = False
    _dropped_times: bool = False
    _dropped_reasoning: bool = False

    def __call__(self, text: str) -> str:
        if text == SILENCE:
            return ""
        if self.drops_times and has_times(text):
            text = without_times(text)
            self._dropped_times = True
        if text.lstrip().startswith(OPEN) and CLOSE in text:
            text = split_reasoning(text)[1]
            self._dropped_reasoning = True
        if not unicodedata.is_normalized("NFC", text):
            text = unicodedata.normalize("NFC", text)
            self._composed = True
        return self.normalize(text) if self.normalize else text

    def references(self, texts: list[str]) -> list[str]:
        """Of one row. A blank is none, unless it stands for silence."""
        prepared = [text for text in map(self, texts) if text.strip()]
        is_silent = any(text == SILENCE or (has_times(text) and not without_times(text)) for text in texts)
        return [""] if is_silent and not prepared else prepared

    @property
    def signature(self) -> str:
        parts = []
        if self._dropped_reasoning:
            parts.append("|reasoning:dropped")
        if self._dropped_times:
            parts.append("|timestamps:dropped")
        if self._composed:
            parts.append("|unicode:NFC")
        if self.normalize:
            parts.append(f"|normalize:{self.normalize.name if isinstance(self.normalize, Normalizer) else 'yes'}")
        return "".join(parts)
