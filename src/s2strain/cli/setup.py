"""From a config's values to everything that a trainer needs, with all checks done before the weights load."""

from collections.abc import Container
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import transformers
from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..backends import choose_backend
from ..batching.mixture import check_weight_names
from ..checkpoints.records import weights_checksum
from ..checkpoints.run_folder import RunFolder
from ..data.sets import UNNAMED, left_open, sets_of, ways_to_ask, with_shared_keys, with_some_languages
from ..evaluation.means import MEAN
from ..formats.choice import positions
from ..formats.speech import LANGUAGE, SpeechCollator, SpeechFormat
from ..logs import keep_bars_out_of_logs, set_up_logging, warn
from ..metrics.from_config import ConfigMetrics
from ..metrics.text import TextMetrics
from ..models.kinds import Kind
from ..models.loading import ModelSpec, load_config_and_processor, load_generation_config, load_teacher
from ..models.wrappers import TextProcessor, tokenizer_of
from ..options import spec_from
from ..types import Options
from .corpora import Corpus, checksum_of, datasets_of, find_sources, max_reference
from .job import JOB_KEYS, Job
from .values import Values

_OWN_METRICS = ("loss", "perplexity", "gen_len", "gen_limit_ratio")


def make_job(values: Values) -> Job:
    return Job(**{key: value for key, value in values.items() if key in JOB_KEYS})


def model_spec(job: Job) -> ModelSpec:
    keys = vars(job)
    return spec_from(ModelSpec, with_some_languages(ways_to_ask(keys) or ways_to_ask(keys, "validation"), keys))


@dataclass
class Setup:
    values: Values
    """The config with the command line's defaults filled in."""
    job: Job
    args: Seq2SeqTrainingArguments
    config: transformers.PreTrainedConfig
    processor: TextProcessor
    sources: dict[str, dict[str, Corpus]]
    """By split, and by the names of its sets."""
    metrics: TextMetrics | None
    generation_limit: int
    """For a model and a ``generation_config`` that have none."""

    def __post_init__(self) -> None:
        self.backend = choose_backend(self.args, nullcontext)
        self.folder = RunFolder(self.args.output_dir, self.args, self.backend)
        self.spec, self.tokenizer = model_spec(self.job), tokenizer_of(self.processor)
        self.kind = Kind.of(self.config, self.job.model_name_or_path)

    def read_data(self) -> None:
        """All of it, so that a bad row ends the job before any work is spent."""
        for corpora in self.sources.values():
            datasets_of(corpora)

    @property
    def keeps_best(self) -> bool:
        """As ``load_best_model_at_end``, also where this command only scores and so schedules no evaluation."""
        scores_only = "train" not in self.sources and self.values.get("load_best_model_at_end") is not False
        return self.args.load_best_model_at_end or scores_only

    @cached_property
    def base_checksum(self) -> int | None:
        return weights_checksum(Path(self.spec.base_name))

    @cached_property
    def teacher_checksum(self) -> int | None:
        return weights_checksum(Path(self.job.teacher)) if self.job.teacher else None

    def load_teacher(self) -> nn.Module | None:
        return load_teacher(self.job.teacher, self.spec, self.tokenizer) if self.job.teacher else None

    def checksum(self, split: str) -> int | None:
        return checksum_of(self.sources.get(split, {}))

    def trainer_options(self) -> Options:
        any_format = next(corpus.format for corpora in self.sources.values() for corpus in corpora.values())
        return {
            "args": self.args,
            "train_dataset": datasets_of(self.sources.get("train", {})),
            "eval_dataset": datasets_of(self.sources.get("validation", {})),
            "data_collator": SpeechCollator(any_format.extractor) if isinstance(any_format, SpeechFormat) else None,
            "processing_class": self.processor,
            "compute_metrics": self.metrics,
        }


def _with_defaults(values: Values, splits: Container[str], generation_limit: int) -> Values:
    own_order = values.get("group_by_length") or values.get("train_sampling_strategy", "random") != "random"
    defaults: Values = {"sortish_sampler": not own_order, "predict_with_generate": True, "logging_steps": 50}
    if "generation_config" not in values:
        defaults["generation_max_length"] = generation_limit
    if (
        "validation" in splits
        and "train" in splits
        and not {"evaluation_strategy", "evaluate_during_training"} & set(values)
    ):
        defaults["eval_strategy"] = "steps" if "eval_steps" in values else "epoch"
    if values.get("load_best_model_at_end") and "eval_strategy" in defaults:
        defaults["save_strategy"] = values.get("eval_strategy", defaults["eval_strategy"])
    return {**values, **{key: value for key, value in defaults.items() if key not in values}}


def prepare(values: Values, stand_in: Path | None = None) -> Setup:
    """Reads no rows yet, and changes no file. ``stand_in`` is loaded in place of ``model_name_or_path``."""
    values, elsewhere = dict(with_shared_keys(values)), {"model_name_or_path": str(stand_in)} if stand_in else {}
    spec = model_spec(make_job({**values, **elsewhere}))
    keep_bars_out_of_logs()
    config, processor = load_config_and_processor(spec)
    kind = Kind.of(config, spec.model_name_or_path)
    if kind is Kind.SPEECH:
        values = {"max_target_length": positions(config), **values, "metrics": values.get("metrics") or ["wer", "cer"]}
    job = make_job({**values, **elsewhere})
    keys = {**values, **vars(job)}
    found = find_sources(keys, kind is Kind.SPEECH)
    _check_mixture(values, found, hasattr(processor, "src_lang"))
    model = config, processor, load_generation_config(spec) if kind is Kind.SPEECH else None
    sources = {
        split: {name: Corpus.of(split, source, own, model) for name, (source, own) in corpora.items()}
        for split, corpora in found.items()
    }
    spellings = getattr(tokenizer_of(processor), "english_spelling_normalizer", None)
    metrics, scored = ConfigMetrics(keys, spellings), sources.get("validation", {})
    metrics.by_prefix = {f"eval_{name}": ConfigMetrics(own.keys, spellings) for name, own in scored.items() if name}
    # An encoder-decoder's limit counts its start token.
    limit = max_reference(keys, config) + (kind is not Kind.CHAT)
    values = _with_defaults(values, sources, limit)
    args = _arguments(values, metrics, list(scored), "train" in sources)
    if args.load_best_model_at_end:
        values["load_best_model_at_end"] = True
    if "test" in sources and not args.predict_with_generate:
        raise ValueError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    if any(corpus.names_languages for corpora in sources.values() for corpus in corpora.values()):
        args.target_language_from = args.target_language_from or LANGUAGE
    # The collator needs the columns that say where the sound is.
    args.remove_unused_columns = args.remove_unused_columns and kind is not Kind.SPEECH
    return Setup(values, job, args, config, processor, sources, metrics if args.predict_with_generate else None, limit)


def _check_mixture(values: Values, splits: Container[str], has_language_codes: bool) -> None:
    weights, corpora = values.get("dataset_weights"), ways_to_ask(values)
    if "train" in splits and not corpora and (weights is not None or values.get("sampling_temperature") is not None):
        raise ValueError("dataset_weights and sampling_temperature need several corpora: name them in train_sets.")
    if corpora and isinstance(weights, dict):
        check_weight_names(weights, list(corpora))
    keys = left_open(corpora, values, has_language_codes)
    for split in ("validation", "test"):
        if keys and split in splits and not values.get(f"{split}_sets"):
            raise ValueError(f"The training sets differ in {keys[0]}. Set it beside them too, for the {split} data.")
    for name, own in sets_of(values, "validation").items() if "validation" in splits and corpora else ():
        if name not in (corpora or ()) and (keys := left_open(corpora, own, has_language_codes)):
            raise ValueError(f"validation_sets: {name} needs its {keys[0]}, since the training sets differ in it.")


def _arguments(values: Values, metrics: TextMetrics, sets: list[str], trains: bool) -> Seq2SeqTrainingArguments:
    """``sets`` are the names of the validation sets."""
    validates = bool(sets)
    options = {key: value for key, value in values.items() if key not in JOB_KEYS}
    if isinstance(options.get("generation_config"), dict):
        options["generation_config"] = transformers.GenerationConfig(**options["generation_config"])
    keys = [*_OWN_METRICS, *metrics.keys] if options["predict_with_generate"] else list(_OWN_METRICS[:2])
    if (validates or not trains) and options["predict_with_generate"] and options.get("metric_for_best_model") is None:
        options["metric_for_best_model"] = metrics.main_key
    _check_metric(options, keys, [name for name in sets if name != UNNAMED], trains)
    # Set afterwards: upstream asks that every evaluation be a step to save at, and our trainer saves each new best.
    keeps_best = options.pop("load_best_model_at_end", None)
    patience = values.get("early_stopping_patience")
    if keeps_best or (validates and (keeps_best is None or patience)):
        options["metric_for_best_model"] = options.get("metric_for_best_model") or "loss"
    args = Seq2SeqTrainingArguments(**options)
    # Sharded weights can be loaded again only from a whole checkpoint.
    reloadable = not (args.save_only_model and (args.fsdp or args.deepspeed))
    args.load_best_model_at_end = args.eval_strategy != "no" and (reloadable if keeps_best is None else keeps_best)
    if args.eval_strategy != "no" and keeps_best is None and not reloadable:
        warn("With save_only_model, FSDP and DeepSpeed cannot load the best checkpoint, so the last step is kept.")
    if keeps_best and not args.load_best_model_at_end and trains:
        raise ValueError("load_best_model_at_end needs evaluations during training: set validation_file.")
    if patience and trains and args.eval_strategy == "no":
        raise ValueError("early_stopping_patience needs evaluations during training: set validation_file.")
    if not values.get("teacher") and (idle := sorted({"distill_weight", "distill_temperature"} & {*values})):
        warn(f"{idle[0]} has no effect without a teacher.")
    set_up_logging(args.log_level)
    if not validates and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("The config asks for evaluation, but has no validation_file.")
    return args


def _check_metric(options: Values, keys: list[str], sets: list[str], trains: bool) -> None:
    """With several sets, a metric without a set's name stands for its mean."""
    metric = (options.get("metric_for_best_model") or "loss").removeprefix("eval_")
    if sets and metric in keys:
        options["metric_for_best_model"] = f"{MEAN}_{metric}"
    elif metric not in ([f"{name}_{key}" for name in (MEAN, *sets) for key in keys] if sets else keys):
        # A run that had sets may be scored on one file.
        if not trains and not sets and metric.endswith(tuple(f"_{key}" for key in keys)):
            return
        each = f" Put one of {', '.join((MEAN, *sets))} before it, as in {sets[0]}_{keys[-1]}." if sets else ""
        raise ValueError(
            f"metric_for_best_model is {options['metric_for_best_model']!r}; this run reports {', '.join(keys)}.{each}"
        )
