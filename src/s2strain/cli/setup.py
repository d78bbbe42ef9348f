"""From a config's values to everything that a trainer needs, with all checks done before the weights load."""

import sys
from collections.abc import Container
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import transformers
from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..backends import choose_backend
from ..checkpoints.records import weights_checksum
from ..checkpoints.run_folder import RunFolder
from ..data.sources import DataSpec, Source, find_source
from ..data.tokenised import Tokenised, Tokenising, load_tokenised
from ..logs import keep_bars_out_of_logs, set_up_logging, warn
from ..metrics.text import DEFAULT_METRICS, TextMetrics
from ..models.loading import ModelSpec, load_config_and_tokenizer, load_teacher
from ..types import Options
from .job import JOB_KEYS, Job
from .values import Values

_SPLITS = {
    "train": ("do_train", "max_train_samples"),
    "validation": ("do_eval", "max_eval_samples"),
    "test": ("do_predict", "max_predict_samples"),
}
_OWN_METRICS = ("loss", "perplexity", "gen_len", "gen_limit_ratio")


def make_job(values: Values) -> Job:
    return Job(**{key: value for key, value in values.items() if key in JOB_KEYS})


@dataclass
class Setup:
    values: Values
    """The config with the command line's defaults filled in."""
    job: Job
    args: Seq2SeqTrainingArguments
    config: transformers.PreTrainedConfig
    tokenizer: transformers.PreTrainedTokenizerBase
    sources: dict[str, tuple[Source, Tokenising]]
    metrics: TextMetrics | None
    generation_limit: int
    """For a model and a ``generation_config`` that have none."""

    def __post_init__(self) -> None:
        self.backend = choose_backend(self.args, nullcontext)
        self.folder = RunFolder(self.args.output_dir, self.args, self.backend)

    @cached_property
    def splits(self) -> dict[str, Tokenised]:
        return {
            split: load_tokenised(source, self.tokenizer, how, self.job.cache_dir)
            for split, (source, how) in self.sources.items()
        }

    @property
    def keeps_best(self) -> bool:
        """As ``load_best_model_at_end``, also where this command only scores and so schedules no evaluation."""
        scores_only = "train" not in self.sources and self.values.get("load_best_model_at_end") is not False
        return self.args.load_best_model_at_end or scores_only

    @cached_property
    def base_checksum(self) -> int | None:
        return weights_checksum(Path(self.job.part(ModelSpec).base_name))

    def load_teacher(self) -> nn.Module | None:
        return load_teacher(self.job.teacher, self.job.part(ModelSpec), self.tokenizer) if self.job.teacher else None

    def checksum(self, split: str) -> int | None:
        return self.splits[split].checksum if split in self.splits else None

    def trainer_options(self) -> Options:
        data = {split: rows.dataset for split, rows in self.splits.items()}
        return {
            "args": self.args,
            "train_dataset": data.get("train"),
            "eval_dataset": data.get("validation"),
            "processing_class": self.tokenizer,
            "compute_metrics": self.metrics,
        }


def _with_defaults(values: Values, splits: Container[str], max_target: int) -> Values:
    own_order = values.get("group_by_length") or values.get("train_sampling_strategy", "random") != "random"
    defaults: Values = {"sortish_sampler": not own_order, "predict_with_generate": True, "logging_steps": 50}
    if "generation_config" not in values:
        # One more for the decoder's start token.
        defaults["generation_max_length"] = max_target + 1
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
    job = make_job(values if stand_in is None else {**values, "model_name_or_path": str(stand_in)})
    metrics = TextMetrics(
        job.metrics or DEFAULT_METRICS,
        target_lang=job.target_lang,
        use_stemmer=job.use_stemmer,
        confidence=job.confidence,
    )
    keep_bars_out_of_logs()
    wanted = [split for split, (switch, _) in _SPLITS.items() if values.get(switch) is not False]
    sources = {split: source for split in wanted if (source := find_source(job.part(DataSpec), split)) is not None}
    for split, (switch, _) in _SPLITS.items():
        if values.get(switch) and split not in sources:
            raise ValueError(f"{switch} is set, but there is no {split}_file.")
    if not sources:
        raise ValueError("The config names no data: set train_file, validation_file, test_file or dataset_name.")
    config, tokenizer = load_config_and_tokenizer(job.part(ModelSpec))
    room = getattr(config, "max_position_embeddings", None) or sys.maxsize
    max_reference = min(job.val_max_target_length or job.max_target_length, room - 1)
    values = _with_defaults(values, sources, max_reference)
    args = _arguments(values, metrics, "validation" in sources, "train" in sources)
    if args.load_best_model_at_end:
        values["load_best_model_at_end"] = True
    data = {}
    for split, source in sources.items():
        max_target = min(job.max_target_length, room) if split == "train" else max_reference
        max_rows = getattr(job, _SPLITS[split][1])
        how = Tokenising(
            job.source_prefix, min(job.max_source_length, room), max_target, max_rows, split != "train", split == "test"
        )
        data[split] = source, how
    if "test" in data and not args.predict_with_generate:
        raise ValueError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    return Setup(
        values, job, args, config, tokenizer, data, metrics if args.predict_with_generate else None, max_reference + 1
    )


def _arguments(values: Values, metrics: TextMetrics, validates: bool, trains: bool) -> Seq2SeqTrainingArguments:
    options = {key: value for key, value in values.items() if key not in JOB_KEYS}
    if isinstance(options.get("generation_config"), dict):
        options["generation_config"] = transformers.GenerationConfig(**options["generation_config"])
    keys = [*_OWN_METRICS, *metrics.keys] if options["predict_with_generate"] else list(_OWN_METRICS[:2])
    if (validates or not trains) and options["predict_with_generate"] and options.get("metric_for_best_model") is None:
        options["metric_for_best_model"] = metrics.main_key
    if (options.get("metric_for_best_model") or "loss").removeprefix("eval_") not in keys:
        raise ValueError(
            f"metric_for_best_model is {options['metric_for_best_model']!r}; this run reports {', '.join(keys)}."
        )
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
