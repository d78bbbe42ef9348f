"""The text metrics that a config asks for."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.data import CorpusSettings
from ..config.job import ScoringSettings
from .normalizer import whisper_normalizer
from .text import DEFAULT_METRICS, TextMetrics

if TYPE_CHECKING:
    from transformers import EvalPrediction

SPEECH_METRICS = ["wer", "cer"]


class ConfigMetrics(TextMetrics):
    """As a config's keys say. ``by_prefix`` holds those of the sets that have keys of their own."""

    def __init__(
        self, scoring: ScoringSettings, corpus: CorpusSettings, spellings: Mapping[str, str] | Path | None
    ) -> None:
        super().__init__(
            scoring.metrics or DEFAULT_METRICS,
            target_lang=corpus.prompt.target_lang,
            use_stemmer=scoring.use_stemmer,
            confidence=scoring.confidence,
            normalize=whisper_normalizer(corpus, spellings) if scoring.whisper_normalizer else None,
        )
        # That column is the command line's own, and no news to its user.
        self._log_once.is_new("The references are taken from the column 'references'.")
        self.by_prefix: dict[str, TextMetrics] = {}

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        own = self.by_prefix.get(getattr(getattr(prediction, "texts", None), "prefix", ""))
        return super().__call__(prediction) if own is None else own(prediction)
