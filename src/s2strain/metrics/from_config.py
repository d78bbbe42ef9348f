"""The text metrics that a config asks for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.data import CorpusSettings
from ..config.job import JobConfig, ScoringSettings
from ..escaping import printable
from ..logs import get_logger
from .defaults import with_deciding
from .named import is_built_in
from .normalizer import whisper_normalizer
from .text import TextMetrics

if TYPE_CHECKING:
    from transformers import EvalPrediction


def with_chosen_metrics(config: JobConfig, default: list[str] | None = None) -> ScoringSettings:
    """The config's own metrics, or else its run's, or else ``default``; and the one that decides."""
    metrics = config.scoring.metrics or config.choices.metrics or default or []
    return config.scoring.updated({"metrics": with_deciding(metrics, config.values.get("metric_for_best_model"))})


def without_code(scoring: ScoringSettings, default: list[str]) -> ScoringSettings:
    """Of a stored run, which may be anybody's: only the user's own command may have code imported."""
    others = [name for name in scoring.metrics or () if not is_built_in(name)]
    if others:
        get_logger().info(
            printable(f"The run's {', '.join(others)} would run code. To score with that, name it in metrics.")
        )
    return scoring.updated({"metrics": list(filter(is_built_in, scoring.metrics or ())) or default})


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
            bleu_tokenizer=scoring.bleu_tokenizer,
            normalize=whisper_normalizer(corpus, spellings) if scoring.whisper_normalizer else None,
        )
        self._settings = scoring, corpus, spellings
        self._drops_times = corpus.row_rules > 1
        # That column is the command line's own, and no news to its user.
        self._log_once.is_new("The references are taken from the column 'references'.")
        self.by_prefix: dict[str, ConfigMetrics] = {}

    def for_corpus(self, corpus: CorpusSettings) -> "ConfigMetrics":
        """With the same scorers, since one may hold a large model."""
        scoring, _, spellings = self._settings
        own = ConfigMetrics(scoring.updated({"metrics": ["chrf"]}), corpus, spellings)
        for name in ("_scorers", "keys", "main_key", "greater_is_better"):
            setattr(own, name, getattr(self, name))
        own._settings = scoring, corpus, spellings
        return own

    def quick_score(self, predictions: Sequence[str], references: Sequence[str]) -> tuple[str, float]:
        """The key and the score of the first metric that is built in, with no line about it."""
        scoring, corpus, spellings = self._settings
        name = next(filter(is_built_in, scoring.metrics or ()), "chrf")
        alone = ConfigMetrics(scoring.updated({"metrics": [name]}), corpus, spellings)
        return alone.main_key, alone._score_rows(predictions, references).values.get(alone.main_key, math.nan)

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        own = self.by_prefix.get(getattr(getattr(prediction, "texts", None), "prefix", ""))
        return super().__call__(prediction) if own is None else own(prediction)
