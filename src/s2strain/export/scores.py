"""The scores of an exported model: the run's own if they still hold, and otherwise new ones."""

from dataclasses import dataclass
from pathlib import Path

from ..checkpoints.stored_run import StoredRun
from ..data.columns import Pair
from ..logs import warn
from ..metrics.scorers import ROUGE_KEYS
from ..metrics.text import DEFAULT_METRICS, NAMES, TextMetrics
from ..predictor import Predictor
from ..types import Options
from .card import Scores

VALIDATION_KEYS = ("validation_file", "validation_target_file", "max_eval_samples", "metrics")


def stored_scores(run: StoredRun, step: int) -> list[Scores]:
    """Those of ``step`` that have their signatures."""
    found = []
    for split, prefix in (("validation", "eval"), ("test", "test")):
        results = run.results(prefix)
        signatures = results.get(f"{prefix}_scoring", {}).get("signatures", {})
        values = {
            key: results[f"{prefix}_{key}"]
            for key in (*NAMES, *ROUGE_KEYS)
            if results.get(f"{prefix}_{key}") is not None
        }
        if values and signatures and results.get("step") == step:
            name, rows = run.data_name(split) or split, results.get(f"{prefix}_rows")
            found.append(Scores(split, name, rows, values, list(signatures.values())))
    return found


@dataclass(frozen=True)
class Validation:
    name: str
    rows: list[Pair]
    metrics: TextMetrics

    @classmethod
    def find(cls, run: StoredRun, given: Options, target_lang: str | None) -> "Validation | None":
        """``given`` are config keys over the run's. Without data there is a warning, unless the user named some."""
        keys, file = {**run.config, **given}, given.get("validation_file")
        metrics = TextMetrics(
            keys.get("metrics") or DEFAULT_METRICS, target_lang=target_lang, use_stemmer=keys.get("use_stemmer", True)
        )
        changes = {"validation_target_file": None, "max_eval_samples": None, **given} if file else given
        try:
            rows, why = run.rows("validation", **changes), "There are no validation rows."
        except (ValueError, OSError) as error:
            if file:
                raise
            rows, why = None, f"The run's validation data cannot be read. {error}"
        if not rows:
            warn(f"{why} So the model is not scored; validation_file names data to score it on.")
            return None
        names = [file] if isinstance(file, str) else file or ()
        name = ", ".join(Path(name).name for name in names) or run.data_name("validation")
        return cls(name or "validation", rows, metrics)

    def score(self, predictor: Predictor) -> Scores:
        texts = predictor([pair.source for pair in self.rows])
        values, signatures = self.metrics.score_with_signatures(texts, [pair.references for pair in self.rows])
        return Scores("validation", self.name, len(self.rows), values, list(signatures.values()))
