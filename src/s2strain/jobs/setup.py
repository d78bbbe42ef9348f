"""From a config to everything that a trainer needs, with all checks done before the weights load."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import datasets
from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..backends import choose_backend
from ..config.job import UNNAMED, JobConfig
from ..config.keys import Trait, Values
from ..data.corpus import ModelParts, max_reference
from ..data.formats.chat import share_positions
from ..data.formats.choice import positions
from ..data.formats.speech import LANGUAGE, SpeechCollator
from ..errors import InputError
from ..key_table import value_of, with_trait
from ..metrics.from_config import SPEECH_METRICS, ConfigMetrics
from ..metrics.text import TextMetrics
from ..models.kinds import Kind
from ..models.loading import ModelSpec, load_config_and_processor, load_generation_config, load_teacher
from ..models.wrappers import tokenizer_of
from ..runs.records import weights_checksum
from ..runs.run_folder import RunFolder
from ..types import Options
from .arguments import make_arguments, with_defaults
from .corpora import Splits, checksum_of, dataset_of, find_corpora, rows_name_languages


@dataclass
class JobSetup:
    """
    Args:
        config: With a job's defaults filled in.
        generation_limit: For a model and a ``generation_config`` that have none.
    """

    config: JobConfig
    spec: ModelSpec
    args: Seq2SeqTrainingArguments
    model: ModelParts
    splits: Splits
    metrics: TextMetrics | None
    generation_limit: int

    def __post_init__(self) -> None:
        self.backend = choose_backend(self.args, nullcontext)
        self.folder = RunFolder(self.args.output_dir, self.args, self.backend)
        self.tokenizer = tokenizer_of(self.model.processor)
        self.kind = Kind.of(self.model.config, self.spec.model_name_or_path)
        self.has_training_data = "train" in self.splits

    @cached_property
    def datasets(self) -> dict[str, dict[str, datasets.Dataset]]:
        names_languages = rows_name_languages(self.config, self.model)
        return {
            split: {name: dataset_of(corpus, names_languages) for name, corpus in corpora.items()}
            for split, corpora in self.splits.items()
        }

    @property
    def keeps_best(self) -> bool:
        """As ``load_best_model_at_end``, also where this job only scores and so schedules no evaluation."""
        scores_only = not self.has_training_data and self.config.values.get("load_best_model_at_end") is not False
        return self.args.load_best_model_at_end or scores_only

    @cached_property
    def base_checksum(self) -> int | None:
        return weights_checksum(Path(self.spec.base_name))

    @cached_property
    def teacher_checksum(self) -> int | None:
        return weights_checksum(Path(self.spec.teacher)) if self.spec.teacher else None

    def load_teacher(self) -> nn.Module | None:
        return load_teacher(self.spec.teacher, self.spec, self.tokenizer) if self.spec.teacher else None

    def checksum(self, split: str) -> int | None:
        return checksum_of(self.splits.get(split, {}))

    @property
    def validation(self) -> Values:
        """All that its scores depend on."""
        keys = {key: value_of(self.config.values, key) for key in with_trait(Trait.DECIDES_SCORES)}
        return {"checksum": self.checksum("validation"), **keys}

    def trainer_options(self) -> Options:
        sets = {split: own.get(UNNAMED, own) for split, own in self.datasets.items()}
        return {
            "args": self.args,
            "train_dataset": sets.get("train"),
            "eval_dataset": sets.get("validation"),
            "data_collator": SpeechCollator(self.model.processor) if self.kind is Kind.SPEECH else None,
            "processing_class": self.model.processor,
            "compute_metrics": self.metrics,
        }


def set_up_job(config: JobConfig, stand_in: Path | None = None) -> JobSetup:
    """Reads no rows yet, and changes no file. ``stand_in`` is loaded in place of ``model_name_or_path``."""
    prompts = config.prompts() or config.prompts("validation")
    spec = ModelSpec.of({**config.values, **dict(config.prompt.with_some_languages(prompts.values()))})
    if stand_in is not None:
        spec = spec.updated({"model_name_or_path": str(stand_in)})
    model = ModelParts(*load_config_and_processor(spec), None)
    kind = Kind.of(model.config, spec.model_name_or_path)
    if kind is Kind.SPEECH:
        model = model._replace(generation_config=load_generation_config(spec))
        length = config.values.get("max_target_length", positions(model.config))
        config = config.updated({"max_target_length": length, "metrics": config.scoring.metrics or SPEECH_METRICS})
    splits = find_corpora(config, model, kind is Kind.SPEECH)
    limit = _generation_limit(config, model, kind)
    config = with_defaults(config, splits, limit)
    metrics = _metrics(config, model)
    args = make_arguments(config, metrics, list(splits.get("validation", ())), "train" in splits)
    if args.load_best_model_at_end:
        config = config.updated({"load_best_model_at_end": True})
    if "test" in splits and not args.predict_with_generate:
        raise InputError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    if rows_name_languages(config, model):
        args.target_language_from = args.target_language_from or LANGUAGE
    return JobSetup(config, spec, args, model, splits, metrics if args.predict_with_generate else None, limit)


def _generation_limit(config: JobConfig, model: ModelParts, kind: Kind) -> int:
    longest = max_reference(config.lengths, model.config)
    if kind is Kind.CHAT:
        return share_positions(config.lengths.max_source_length, longest, positions(model.config))[1]
    # A text encoder-decoder's limit counts its start token.
    return longest + 1 if kind is Kind.TEXT else longest


def _metrics(config: JobConfig, model: ModelParts) -> ConfigMetrics:
    spellings = getattr(tokenizer_of(model.processor), "english_spelling_normalizer", None)
    metrics = ConfigMetrics(config.scoring, config.corpora("test")[UNNAMED], spellings)
    for name, own in config.corpora("validation").items():
        if name != UNNAMED:
            metrics.by_prefix[f"eval_{name}"] = ConfigMetrics(config.scoring, own, spellings)
    return metrics
