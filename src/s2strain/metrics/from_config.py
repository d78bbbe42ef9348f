"""The text metrics that a config asks for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.data import CorpusSettings
from ..config.job import JobConfig, ScoringSettings
from .defaults import with_deciding
from .normalizer import whisper_normalizer
from .text import TextMetrics

if TYPE_CHECKING:
    from transformers import EvalPrediction


def with_chosen_metrics(config: JobConfig, default: list[str] | None = None) -> ScoringSettings:
    """The config's own metrics, or else its run's, or else ``default``; and the one that decides."""
    metrics = config.scoring.metrics or config.choices.metrics or default or []
    return config.scoring.updated({"metrics": with_deciding(metrics, config.values.get("metric_for_best_model"))})


class ConfigMetrics(TextMetrics):
    """As a config's keys say. ``by_prefix`` holds those of the sets that have keys of their own."""

    def __init__(
        self, scoring: ScoringSettings, corpus: CorpusSettings, spellings: Mapping[str, str] | Path | None
    ) -> None:
        super().__init__(
            scoring.metrics or (),
            target_lang=corpus.prompt.target_lang,
            use_stemmer=scoring.use_stemmer,
            confidence=scoring.confidence,
            normalize=whisper_normalizer(corpus, spellings) if scoring.whisper_normalizer else None,
        )
        self._drops_times = corpus.row_rules > 1
        # That column is the command line's own, and no news to its user.
        self._log_once.is_new("The references are taken from the column 'references'.")
        self.by_prefix: dict[str, ConfigMetrics] = {}

    def main_score(self, predictions: Sequence[str], references: Sequence[str]) -> float:
        """The first metric's alone, with no line about it."""
        name = next(iter(self._scorers))
        scores, _ = self._score_rows(predictions, references, [name])
        return scores[name].values[self.main_key] if scores else math.nan

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        own = self.by_prefix.get(getattr(getattr(prediction, "texts", None), "prefix", ""))
        return super().__call__(prediction) if own is None else own(prediction)
