"""The scores of an exported model: the run's own if they still hold, and otherwise new ones."""

import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from torch import nn

from ...data.columns import Example
from ...data.sets import HOW_TO_ASK, UNNAMED, sets_of
from ...evaluation.means import MEAN
from ...logs import warn
from ...metrics.from_config import SPEECH_METRICS, ConfigMetrics
from ...metrics.scorers import ROUGE_KEYS
from ...metrics.text import NAMES, TextMetrics
from ...models import adapter_for
from ...models.loading import set_languages
from ...models.wrappers import TextProcessor, tokenizer_of
from ...runs.stored_run import StoredRun
from ...types import Options
from ..predictor import Predictor
from .card import SplitScores

VALIDATION_KEYS = ("validation_file", "validation_target_file", "max_eval_samples", "metrics")


def stored_scores(run: StoredRun, step: int) -> list[SplitScores]:
    """Those of ``step`` that have their signatures."""
    found = []
    for split, file in (("validation", "eval"), ("test", "test")):
        results = run.results(file)
        for name in sets_of(run.config, split):
            prefix = f"{file}_{name}" if name else file
            signatures = results.get(f"{prefix}_scoring", {}).get("signatures", {})
            named = ((key, results.get(f"{prefix}_{key}")) for key in (*NAMES, *ROUGE_KEYS))
            values = {key: value for key, value in named if value is not None}
            if values and signatures and results.get("step") == step:
                data, rows = run.data_name(split, name) or split, results.get(f"{prefix}_rows")
                found.append(SplitScores(split, data, rows, values, list(signatures.values()), name))
    return found


def validation_scores(scores: list[SplitScores]) -> dict[str, float]:
    """With several sets, their means come first, and then each set's under its name."""
    sets = {own.name: own.values for own in scores if own.split == "validation"}
    if not sets or UNNAMED in sets:
        return sets.get(UNNAMED, {})
    means = {f"{MEAN}_{key}": fmean(own[key] for own in sets.values()) for key in next(iter(sets.values()))}
    return means | {f"{name}_{key}": value for name, own in sets.items() for key, value in own.items()}


@dataclass(frozen=True)
class Validation:
    """``asking`` has a named set's own prefix and languages."""

    name: str
    data: str
    rows: list[Example]
    metrics: TextMetrics
    asking: Options

    @classmethod
    def find(cls, run: StoredRun, given: Options, settings: Options, takes_audio: bool) -> list["Validation"]:
        """``given`` are config keys over the run's. Without data there is a warning, unless the user named some.

        ``takes_audio`` is for a Whisper whose folder has no config to say so.
        """
        file, found = given.get("validation_file"), []
        changes = {"validation_target_file": None, "max_eval_samples": None, **given} if file else given
        if takes_audio:
            changes, given = {**changes, "takes_audio": True}, {"metrics": SPEECH_METRICS, **given}
        for name, keys in ({UNNAMED: run.config} if file else sets_of(run.config, "validation")).items():
            try:
                rows, why = run.rows("validation", name, **changes), "There are no validation rows."
            except (ValueError, OSError) as error:
                if file:
                    raise
                rows, why = None, f"The run's validation data cannot be read. {error}"
            if not rows:
                warn(f"{why} So the model is not scored; validation_file names data to score it on.")
                return []
            names = [file] if isinstance(file, str) else file or ()
            data = ", ".join(Path(each).name for each in names) or run.data_name("validation", name) or "validation"
            asking = {"source_prefix": "", **{key: keys[key] for key in HOW_TO_ASK if keys.get(key)}} if name else {}
            metrics = ConfigMetrics({**keys, **settings, **asking, **given, "confidence": False}, run.path)
            found.append(cls(name, data, rows, metrics, asking))
        return found

    def score(self, model: nn.Module, processor: TextProcessor, options: Options) -> SplitScores:
        own = {key: value for key, value in self.asking.items() if key not in ("source_lang", "target_lang")}
        if self.asking and hasattr(processor, "src_lang"):
            set_languages(processor := copy.deepcopy(processor), self.asking, "The model")
            own |= dict(adapter_for(model).language_named(self.asking["target_lang"], tokenizer_of(processor)))
        predictions = Predictor(model, processor, **{**options, **own}).stream(self.rows)
        heard = [(each.text, pair) for each, pair in zip(predictions, self.rows, strict=True) if not each.skipped]
        texts, references = [text for text, _ in heard], [pair.references for _, pair in heard]
        values, signatures = self.metrics.score_with_signatures(texts, references)
        return SplitScores("validation", self.data, len(heard), values, list(signatures.values()), self.name)
