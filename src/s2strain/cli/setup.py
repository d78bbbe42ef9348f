"""From a config's values to everything that a trainer needs, with all checks done before the weights load."""

import sys
from dataclasses import dataclass
from typing import Any

import transformers

from ..arguments import Seq2SeqTrainingArguments
from ..metrics import TextMetrics
from ..reporting.logger import current_rank, set_up_logging
from .data.sources import find_source
from .data.tokenised import Tokenising, load_tokenised
from .job import JOB_KEYS, Job
from .model import load_config_and_tokenizer

_SPLITS = {
    "train": ("do_train", "max_train_samples"),
    "validation": ("do_eval", "max_eval_samples"),
    "test": ("do_predict", "max_predict_samples"),
}
_OWN_METRICS = ("loss", "perplexity", "gen_len", "gen_limit_ratio")


def make_job(values: dict[str, Any]) -> Job:
    return Job(**{key: value for key, value in values.items() if key in JOB_KEYS})


@dataclass
class Setup:
    values: dict[str, Any]
    """The config with the command line's defaults filled in."""
    job: Job
    args: Any
    config: Any
    tokenizer: Any
    data: dict[str, Any]
    metrics: TextMetrics | None

    def trainer_options(self) -> dict[str, Any]:
        return {
            "args": self.args,
            "train_dataset": self.data.get("train"),
            "eval_dataset": self.data.get("validation"),
            "processing_class": self.tokenizer,
            "compute_metrics": self.metrics,
        }


def _with_defaults(values: dict[str, Any], splits: Any, max_target: int) -> dict[str, Any]:
    own_order = values.get("group_by_length") or values.get("train_sampling_strategy", "random") != "random"
    defaults: dict[str, Any] = {"sortish_sampler": not own_order, "predict_with_generate": True, "logging_steps": 50}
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


def prepare(values: dict[str, Any]) -> Setup:
    job = make_job(values)
    metrics = TextMetrics(job.metrics or ["bleu", "chrf"], target_lang=job.target_lang, use_stemmer=job.use_stemmer)
    if not sys.stderr.isatty() or current_rank() != 0:
        transformers.logging.disable_progress_bar()
    wanted = [split for split, (switch, _) in _SPLITS.items() if values.get(switch) is not False]
    sources = {split: source for split in wanted if (source := find_source(job, split)) is not None}
    for split, (switch, _) in _SPLITS.items():
        if values.get(switch) and split not in sources:
            raise ValueError(f"{switch} is set, but there is no {split}_file.")
    if not sources:
        raise ValueError("The config names no data: set train_file, validation_file, test_file or dataset_name.")
    config, tokenizer = load_config_and_tokenizer(job)
    room = getattr(config, "max_position_embeddings", None) or sys.maxsize
    max_reference = min(job.val_max_target_length or job.max_target_length, room - 1)
    values = _with_defaults(values, sources, max_reference)
    args = _arguments(values, metrics, "validation" in sources)
    data = {}
    for split, source in sources.items():
        max_target = min(job.max_target_length, room) if split == "train" else max_reference
        max_rows = getattr(job, _SPLITS[split][1])
        how = Tokenising(
            job.source_prefix, min(job.max_source_length, room), max_target, max_rows, split != "train", split == "test"
        )
        data[split] = load_tokenised(source, tokenizer, how, job.cache_dir)
    if "test" in data and not args.predict_with_generate:
        raise ValueError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    return Setup(values, job, args, config, tokenizer, data, metrics if args.predict_with_generate else None)


def _arguments(values: dict[str, Any], metrics: TextMetrics, validates: bool) -> Any:
    options = {key: value for key, value in values.items() if key not in JOB_KEYS}
    if isinstance(options.get("generation_config"), dict):
        options["generation_config"] = transformers.GenerationConfig(**options["generation_config"])
    keys = [*_OWN_METRICS, *metrics.keys] if options["predict_with_generate"] else list(_OWN_METRICS[:2])
    if validates and options["predict_with_generate"] and options.get("metric_for_best_model") is None:
        options["metric_for_best_model"] = metrics.main_key
    if (options.get("metric_for_best_model") or "loss").removeprefix("eval_") not in keys:
        raise ValueError(
            f"metric_for_best_model is {options['metric_for_best_model']!r}; this run reports {', '.join(keys)}."
        )
    args = Seq2SeqTrainingArguments(**options)
    set_up_logging(args.log_level)
    if not validates and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("The config asks for evaluation, but has no validation_file.")
    return args
