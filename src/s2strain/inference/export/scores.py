"""The scores of an exported model: the run's own if they still hold, and otherwise new ones."""

import copy
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import nn

from ...config.data import CorpusSettings, PromptSettings
from ...config.inference import ValidationOptions
from ...config.job import UNNAMED
from ...data.example import Example
from ...errors import UserError
from ...evaluation.means import MEAN
from ...logs import warn
from ...metrics.defaults import default_metrics
from ...metrics.from_config import ConfigMetrics, with_chosen_metrics, without_code
from ...metrics.named import NAMES
from ...metrics.scorers import ROUGE_KEYS
from ...metrics.text import TextMetrics
from ...models import adapter_for
from ...models.loading import set_languages
from ...models.wrappers import TextProcessor, tokenizer_of
from ...runs.stored_run import StoredRun
from ...types import Options
from ..predictor import Predictor
from ..run_data import corpora_of, data_name, examples_of, seen_by
from .card import SplitScores


def stored_scores(run: StoredRun, step: int) -> list[SplitScores]:
    """Those of ``step`` that have their signatures."""
    found = []
    for split, file in (("validation", "eval"), ("test", "test")):
        results = run.results(file)
        for name, corpus in corpora_of(run, split).items():
            prefix = f"{file}_{name}" if name else file
            scoring = results.get(f"{prefix}_scoring", {})
            signatures = scoring.get("signatures", {})
            named = ((key, results.get(f"{prefix}_{key}")) for key in scoring.get("scores", (*NAMES, *ROUGE_KEYS)))
            values = {key: value for key, value in named if value is not None}
            if values and signatures and results.get("step") == step:
                data = data_name([corpus]) or split
                rows = results.get(f"{prefix}_rows")
                seen = results.get(f"{prefix}_seen_rows", 0)
                found.append(SplitScores(split, data, rows, values, [*signatures.values()], name, seen))
    return found


def validation_scores(scores: list[SplitScores]) -> dict[str, float]:
    """With several sets, their means come first, and then each set's under its name."""
    sets = {own.name: own.values for own in scores if own.split == "validation"}
    if not sets or UNNAMED in sets:
        return sets.get(UNNAMED, {})
    shared = [key for key in next(iter(sets.values())) if all(key in own for own in sets.values())]
    means = {f"{MEAN}_{key}": fmean(own[key] for own in sets.values()) for key in shared}
    return means | {f"{name}_{key}": value for name, own in sets.items() for key, value in own.items()}


def _corpora(run: StoredRun, given: Options, prompt: PromptSettings) -> dict[str, CorpusSettings]:
    options = ValidationOptions.of(given)
    corpora = corpora_of(run, "validation")
    if options.validation_file:
        whole = corpora_of(run, "test")[UNNAMED]
        other = {"file": options.validation_file, "target_file": options.validation_target_file}
        corpora = {UNNAMED: whole.updated({"split": "validation", "max_samples": None, **other})}
    elif options.validation_target_file and UNNAMED in corpora:
        corpora = {UNNAMED: corpora[UNNAMED].updated({"target_file": options.validation_target_file})}
    for name, own in corpora.items():
        changes = {"reading": own.reading.updated(given), "prompt": own.prompt if name else prompt}
        if "max_eval_samples" in given:
            changes["max_samples"] = given["max_eval_samples"]
        corpora[name] = own.updated(changes)
    return corpora


@dataclass(frozen=True)
class Validation:
    name: str
    corpus: CorpusSettings
    rows: list[Example]
    metrics: TextMetrics
    seen: np.ndarray | None

    @property
    def data(self) -> str:
        return data_name([self.corpus]) or "validation"

    @classmethod
    def find(cls, run: StoredRun, given: Options, prompt: PromptSettings, takes_audio: bool) -> list["Validation"]:
        """``given`` are config keys over the run's. Without data there is a warning, unless the user named some."""
        found = []
        for name, corpus in _corpora(run, given, prompt).items():
            why = "There are no validation rows."
            try:
                rows = examples_of(corpus, takes_audio)
            except (UserError, OSError) as error:
                if given.get("validation_file"):
                    raise
                rows = None
                why = f"The run's validation data cannot be read. {error}"
            if not rows:
                warn(f"{why} So the model is not scored; validation_file names data to score it on.")
                return []
            targets = [(row.references or [""])[0] for row in rows]
            default = default_metrics([row.source for row in rows], targets, takes_audio).names
            scoring = with_chosen_metrics(run.config, default).updated({"confidence": False})
            named = ValidationOptions.of(given)
            scoring = scoring.updated({"metrics": named.metrics}) if named.metrics else without_code(scoring, default)
            scoring = scoring.updated({"bleu_tokenizer": named.bleu_tokenizer or scoring.bleu_tokenizer})
            metrics = ConfigMetrics(scoring, corpus, run.path)
            found.append(cls(name, corpus, rows, metrics, seen_by([run], rows, corpus.prompt)))
        return found

    def score(self, model: nn.Module, processor: TextProcessor, arguments: Options) -> SplitScores:
        arguments = dict(arguments)
        prompt = self.corpus.prompt
        # A named set has a prefix and languages of its own.
        if self.name != UNNAMED:
            arguments |= prompt.model_dump(include={"language", "task"}, exclude_none=True)
            arguments["source_prefix"] = prompt.prefix
            if hasattr(processor, "src_lang"):
                processor = copy.deepcopy(processor)
                set_languages(processor, prompt, "The model")
                arguments |= dict(adapter_for(model).language_named(prompt.target_lang or "", tokenizer_of(processor)))
        predictor = Predictor(model, processor, **arguments)
        texts = [each.text for each in predictor.stream(self.rows)]
        references = [predictor.row_format.references(row) for row in self.rows]
        values, signatures = self.metrics.score_with_signatures(
            texts, references, [row.source for row in self.rows], self.seen
        )
        seen = 0 if self.seen is None else int(self.seen.sum())
        return SplitScores("validation", self.data, len(texts), values, list(signatures.values()), self.name, seen)
