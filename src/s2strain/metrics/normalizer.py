"""Whisper's normalisers, with which published error rates are computed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..logs import LogOnce
from ..types import Options

SPELLINGS = "normalizer.json"
_log_once = LogOnce()


@dataclass(frozen=True)
class Normalizer:
    """``name`` goes into the scores' signatures."""

    name: str
    function: Callable[[str], str]

    def __call__(self, text: str) -> str:
        return self.function(text)


def whisper_normalizer(config: Options, spellings: Mapping[str, str] | Path | None) -> Normalizer | None:
    """The English one where all text is English, and else the basic one. ``None`` unless the config asks for it.

    Args:
        spellings: British to American, which Whisper's tokenizer has; or a folder that it was saved in.
    """
    if not config.get("whisper_normalizer"):
        return None
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    if isinstance(spellings, Path):
        spellings = json.loads((spellings / SPELLINGS).read_bytes()) if (spellings / SPELLINGS).exists() else None
    language = "" if config.get("language_column") else config.get("language") or config.get("target_lang") or ""
    is_english = language.lower().replace("_", "-").split("-")[0] in ("en", "english")
    if not (is_english or (config.get("task") == "translate" and not config.get("task_column"))):
        return Normalizer("whisper-basic", BasicTextNormalizer())
    if not spellings:
        _log_once.warn(
            f"The model has no {SPELLINGS}, so British and American spellings count as different words. For published "
            "scores, copy that file from its base model."
        )
    return Normalizer(
        "whisper-english" + "-without-spellings" * (not spellings), EnglishTextNormalizer(spellings or {})
    )
