"""From a config to everything that a trainer needs, with all checks done before the weights load."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import datasets
import numpy as np
import torch
from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..backends import choose_backend
from ..batching.targets import longest_target
from ..config.choices import RunChoices
from ..config.data import END
from ..config.job import UNNAMED, JobConfig
from ..config.keys import Trait, Values
from ..config.model import ModelUsage
from ..data.corpus import ModelParts, reference_length
from ..data.fingerprints import are_among, as_asked
from ..data.formats.chat import share_positions
from ..data.formats.choice import positions
from ..data.formats.speech import LANGUAGE, SpeechCollator
from ..errors import InputError
from ..generation.fitting import limit_for
from ..key_table import value_of, with_trait
from ..logs import get_logger
from ..metrics.defaults import default_metrics
from ..metrics.from_config import ConfigMetrics, with_chosen_metrics
from ..models.assembly import TokenPlan, load_model, load_teacher
from ..models.base_weights import Precision
from ..models.kinds import Kind
from ..models.languages import same_language
from ..models.loading import (
    ModelSpec,
    load_config_and_processor,
    load_generation_config,
    set_languages,
)
from ..models.wrappers import tokenizer_of
from ..runs.layout import run_folder_of
from ..runs.records import weights_checksum
from ..runs.run_folder import RunFolder
from ..runs.trained_rows import read_trained_rows
from ..types import Options
from ..vocabulary.growth import Growth
from .arguments import make_arguments, with_defaults
from .corpora import JobSources, Splits, checksum_of, dataset_of, find_sources, rows_name_languages
from .findings import Findings
from .inheritance import trains
from .precision import choose_precision
from .task_prefixes import warn_of_missing_prefix
from .tokens import JobTokens, add_new_languages, grow, tokens_to_look_for


@dataclass
class JobSetup:
    """
    Args:
        config: With a job's defaults filled in.
        metrics: Also if the job generates nothing.
    """

    config: JobConfig
    spec: ModelSpec
    args: Seq2SeqTrainingArguments
    model: ModelParts
    sources: JobSources
    splits: Splits
    metrics: ConfigMetrics
    tokens: JobTokens
    findings: Findings

    def __post_init__(self) -> None:
        self.backend = choose_backend(self.args, nullcontext)
        self.folder = RunFolder(self.args.output_dir, self.args, self.backend)
        self.tokenizer = tokenizer_of(self.model.processor)
        self.kind = Kind.of(self.model.config, self.spec.model_name_or_path)
        self.has_training_data = "train" in self.splits
        self.precision: Precision = choose_precision(self.spec, self.args, self.has_training_data)

    @property
    def usage(self) -> ModelUsage:
        """Of the model that this job trains."""
        dtype, in_4bit, _ = self.precision
        name = None if dtype == torch.float32 else str(dtype).removeprefix("torch.")
        loading = {"model_dtype": name, "load_in_4bit": in_4bit} if self.spec.is_adapter else {}
        return self.config.usage.updated({**loading, "length_ratio": self._length_ratio})

    @cached_property
    def _length_ratio(self) -> float | None:
        return self.findings.length_ratio()

    @cached_property
    def trained_rows(self) -> np.ndarray | None:
        """The sorted fingerprints of all that the model has trained on, in this run or the one that it began with."""
        folders = [run_folder_of(Path(self.config.model.model_name_or_path))]
        named = self.config.values.get("resume_from_checkpoint")
        if isinstance(named, str):
            folders.append(run_folder_of(Path(named)))
        elif self.config.inherited.choices is not None:
            folders.append(self.folder.path)
        earlier = [rows for rows in map(read_trained_rows, folders) if rows is not None]
        return self.findings.trained_rows(earlier) if earlier or self.has_training_data else None

    def seen_rows(self, rows: object) -> np.ndarray | None:
        """For each row of one of ``datasets``, whether the model has trained on it."""
        for split in ("validation", "test"):
            for name, corpus in self.splits.get(split, {}).items():
                if self.datasets[split][name] is rows and self.trained_rows is not None:
                    own = as_asked(np.array(corpus.rows.fingerprints, np.uint64), corpus.settings.prompt)
                    return are_among(own, self.trained_rows)
        return None

    @cached_property
    def datasets(self) -> dict[str, dict[str, datasets.Dataset]]:
        names_languages = rows_name_languages(self.config, self.model)
        return {
            split: {name: dataset_of(corpus, names_languages) for name, corpus in corpora.items()}
            for split, corpora in self.splits.items()
        }

    @cached_property
    def generation_limit(self) -> int:
        """For ``generation_max_length``, where the user sets none."""
        fixed = _fixed_limit(self.config, self.model, self.kind)
        if fixed is not None:
            return fixed
        earlier = self.config.choices.generation_limit
        if earlier and not self.has_training_data:
            return earlier
        splits = ("train", "validation") if self.has_training_data else self.datasets
        longest = max(longest_target(self.datasets.get(split)) for split in splits)
        limit = min(limit_for(longest), positions(self.model.config) - 1) + _start_tokens(self.kind)
        handed_on = self.config.values["generation_max_length"] if self.inherits_limit else 0
        return max(limit, earlier or 0, handed_on)

    @property
    def inherits_limit(self) -> bool:
        return "generation_max_length" in self.config.handed_on

    @cached_property
    def token_plan(self) -> TokenPlan:
        earlier = self.config.inherited.choices
        if earlier is not None or not self.has_training_data:
            return TokenPlan(trained=self.config.choices.trained_tokens or ())
        size = self.model.config.get_text_config().vocab_size
        return self.tokens.plan(self.spec, self.tokenizer, size, self.datasets["train"])

    def choices(self, trained_tokens: list[int]) -> RunChoices:
        follows_data = _fixed_limit(self.config, self.model, self.kind) is None
        uses_limit = self.args.generation_max_length == self.generation_limit
        return self.config.choices.updated(
            {
                "generation_limit": self.generation_limit if follows_data and uses_limit else None,
                "has_own_tokenizer": self.config.choices.has_own_tokenizer or self.tokens.has_changed,
                "trained_tokens": trained_tokens or None,
            }
        )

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

    def load_model(self, trained: Path | None = None, changes: Values | None = None) -> nn.Module:
        spec = self.spec.updated(changes or {})
        tokens = self.token_plan
        if spec.trains_a_part and not self.spec.trains_a_part:
            tokens = self.tokens.plan(spec, self.tokenizer, len(self.tokenizer), self.datasets["train"])
        return load_model(
            spec, self.model.config, self.model.processor, trained, precision=self.precision, tokens=tokens
        )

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
            "compute_metrics": self.metrics if self.args.predict_with_generate else None,
        }


def set_up_job(config: JobConfig, stand_in: Path | None = None) -> JobSetup:
    """Tokenises no rows yet, and changes no file of the run. ``stand_in`` is loaded for ``model_name_or_path``."""
    spec = _model_spec(config, stand_in)
    model = ModelParts(*load_config_and_processor(spec), None)
    kind = Kind.of(model.config, spec.model_name_or_path)
    if kind is Kind.SPEECH:
        model = model._replace(generation_config=load_generation_config(spec))
    if kind is Kind.TEXT and config.inherited.choices is None and not trains(config.values):
        # As a tokenizer truncates, and so as other people's models were trained and scored.
        config = config.updated({"truncation": config.values.get("truncation", END)})
    growth = Growth(tokenizer_of(model.processor))
    add_new_languages(config, growth)
    set_languages(model.processor, spec, spec.model_name_or_path)
    sources = find_sources(config, model, kind is Kind.SPEECH, tokens_to_look_for(config, growth.tokenizer))
    begins = sources.has("train") and config.inherited.choices is None
    config = _with_metrics(config, sources, kind)
    config = with_defaults(config, sources.splits, _fixed_limit(config, model, kind))
    metrics = _metrics(config, model)
    args = make_arguments(config, metrics, sources.names("validation"), sources.has("train"))
    if args.load_best_model_at_end:
        config = config.updated({"load_best_model_at_end": True})
    if sources.has("test") and not args.predict_with_generate:
        raise InputError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    if rows_name_languages(config, model):
        args.target_language_from = args.target_language_from or LANGUAGE
    tokens = JobTokens(new=growth.rows)
    if begins:
        warn_of_missing_prefix(model.config, sources)
        tokens = grow(config, spec, kind, growth, sources.surveys("train"))
        set_languages(model.processor, spec, spec.model_name_or_path)
    findings = Findings(sources, config.files.filters or ())
    splits = sources.corpora(config.lengths, model, findings.filtered())
    return JobSetup(config, spec, args, model, sources, splits, metrics, tokens, findings)


def _model_spec(config: JobConfig, stand_in: Path | None) -> ModelSpec:
    prompts = config.prompts() or config.prompts("validation")
    own_tokenizer = config.inherited.tokenizer
    return ModelSpec.of(
        {
            **config.values,
            **dict(config.prompt.with_some_languages(prompts.values())),
            "model_name_or_path": str(stand_in or config.model.model_name_or_path),
            "row_rules": config.row_rules,
            "own_tokenizer": own_tokenizer and str(own_tokenizer),
        }
    )


def _start_tokens(kind: Kind) -> int:
    """A text encoder-decoder's limit counts its start token."""
    return int(kind is Kind.TEXT)


def _fixed_limit(config: JobConfig, model: ModelParts, kind: Kind) -> int | None:
    """``None`` where the limit of generation follows the data."""
    longest = reference_length(config.lengths, model.config)
    if longest is None:
        return positions(model.config) - 1 if kind is Kind.SPEECH else None
    if kind is Kind.CHAT:
        return share_positions(config.lengths.max_source_length, longest, positions(model.config))[1]
    return longest + _start_tokens(kind)


def _with_metrics(config: JobConfig, sources: JobSources, kind: Kind) -> JobConfig:
    if config.scoring.metrics or config.choices.metrics:
        return config
    split = next(filter(sources.has, ("validation", "train", "test")))
    surveys = sources.surveys(split)
    prompts = [own.prompt for own in config.corpora(split).values()]
    languages = [(own.source_lang, own.target_lang) for own in prompts]
    chosen = default_metrics(
        [text for survey in surveys for text in survey.sources],
        [text for survey in surveys for text in survey.targets],
        is_speech=kind is Kind.SPEECH,
        translates=any(source and target and not same_language(source, target) for source, target in languages),
    )
    if chosen.reason and sources.splits != {"train"} and config.values.get("predict_with_generate") is not False:
        get_logger().info(
            f"The metrics are {', '.join(chosen.names)}, as {chosen.reason}. The key metrics sets others."
        )
    return config.with_choices(config.choices.updated({"metrics": chosen.names}))


def _metrics(config: JobConfig, model: ModelParts) -> ConfigMetrics:
    spellings = getattr(tokenizer_of(model.processor), "english_spelling_normalizer", None)
    scoring = with_chosen_metrics(config)
    metrics = ConfigMetrics(scoring, config.corpora("test")[UNNAMED], spellings)
    for name, own in config.corpora("validation").items():
        if name != UNNAMED:
            metrics.by_prefix[f"eval_{name}"] = metrics.for_corpus(own)
    return metrics
