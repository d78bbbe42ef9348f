"""The text metrics that a config asks for."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..types import Options
from .normalizer import whisper_normalizer
from .text import DEFAULT_METRICS, TextMetrics

if TYPE_CHECKING:
    from transformers import EvalPrediction

SPEECH_METRICS = ["wer", "cer"]
SCORING_KEYS = ("metrics", "target_lang", "use_stemmer", "whisper_normalizer", "language", "task")


class ConfigMetrics(TextMetrics):
    """As a config's keys say. ``by_prefix`` holds those of the sets that have keys of their own."""

    def __init__(self, config: Options, spellings: Mapping[str, str] | Path | None) -> None:
        super().__init__(
            config.get("metrics") or DEFAULT_METRICS,
            target_lang=config.get("target_lang"),
            use_stemmer=config.get("use_stemmer", True),
            confidence=config.get("confidence", False),
            normalize=whisper_normalizer(config, spellings),
        )
        # That column is the command line's own, and no news to its user.
        self._log_once.is_new("The references are taken from the column 'references'.")
        self.by_prefix: dict[str, TextMetrics] = {}

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        own = self.by_prefix.get(getattr(getattr(prediction, "texts", None), "prefix", ""))
        return super().__call__(prediction) if own is None else own(prediction)
