"""Whisper's normalisers, with which published error rates are computed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..config.data import CorpusSettings
from ..logs import LogOnce

SPELLINGS = "normalizer.json"
_log_once = LogOnce()


@dataclass(frozen=True)
class Normalizer:
    """``name`` goes into the scores' signatures."""

    name: str
    function: Callable[[str], str]

    def __call__(self, text: str) -> str:
        return self.function(text)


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
        return Normalizer("whisper-basic", BasicTextNormalizer())
    if isinstance(spellings, Path):
        path = spellings / SPELLINGS
        spellings = json.loads(path.read_bytes()) if path.exists() else None
    if spellings:
        return Normalizer("whisper-english", EnglishTextNormalizer(spellings))
    _log_once.warn(
        f"The model has no {SPELLINGS}, so British and American spellings count as different words. For published "
        "scores, copy that file from its base model."
    )
    return Normalizer("whisper-english-without-spellings", EnglishTextNormalizer({}))
