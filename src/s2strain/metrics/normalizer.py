"""Whisper's normalisers, with which published error rates are computed."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from ..types import Options

SPELLINGS = "normalizer.json"


def whisper_normalizer(config: Options, spellings: Mapping[str, str] | Path | None) -> Callable[[str], str] | None:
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
    if is_english or (config.get("task") == "translate" and not config.get("task_column")):
        return EnglishTextNormalizer(spellings or {})
    return BasicTextNormalizer()
