"""Whisper's normalisers, with which published error rates are computed."""

import json
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..config.data import CorpusSettings
from ..logs import LogOnce

SPELLINGS = "normalizer.json"
# The planes for private use. Whisper's normalisers leave their characters alone.
_HIDDEN = 0xF0000
_log_once = LogOnce()


@dataclass(frozen=True)
class Normalizer:
    """``name`` goes into the scores' signatures."""

    name: str
    function: Callable[[str], str]

    def __call__(self, text: str) -> str:
        return self.function(text)


def _keeping_marks(normalize: Callable[[str], str], on_ascii: bool, text: str) -> str:
    """Whisper's normalisers erase combining marks, which in Hindi and Thai are the vowels."""
    hidden = []
    keeps = False
    for character in unicodedata.normalize("NFD", text):
        if not unicodedata.category(character).startswith("M"):
            keeps = character.isalpha() and (on_ascii or not character.isascii())
        elif keeps and ord(character) < 0x20000:
            character = chr(_HIDDEN + ord(character))
        hidden.append(character)
    shown = (chr(ord(own) - _HIDDEN) if ord(own) >= _HIDDEN else own for own in normalize("".join(hidden)))
    return unicodedata.normalize("NFC", "".join(shown))


def _is_english(corpus: CorpusSettings) -> bool:
    prompt = corpus.prompt
    if prompt.task == "translate" and not corpus.reading.task_column:
        return True
    language = (prompt.language or prompt.target_lang or "").lower().replace("_", "-")
    return not corpus.reading.language_column and language.split("-")[0] in ("en", "english")


def whisper_normalizer(corpus: CorpusSettings, spellings: Mapping[str, str] | Path | None) -> Normalizer:
    """The English one where all text is English, and else the basic one.

    Args:
        spellings: British to American, which Whisper's tokenizer has; or a folder that it was saved in.
    """
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    if not _is_english(corpus):
        return Normalizer("whisper-basic-keeping-marks", partial(_keeping_marks, BasicTextNormalizer(), True))
    if isinstance(spellings, Path):
        path = spellings / SPELLINGS
        spellings = json.loads(path.read_bytes()) if path.exists() else None
    if spellings:
        return Normalizer("whisper-english", partial(_keeping_marks, EnglishTextNormalizer(spellings), False))
    _log_once.warn(
        f"The model has no {SPELLINGS}, so British and American spellings count as different words. For published "
        "scores, copy that file from its base model."
    )
    return Normalizer("whisper-english-without-spellings", partial(_keeping_marks, EnglishTextNormalizer({}), False))
