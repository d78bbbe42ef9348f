"""A config's training arguments, with the command line's own defaults."""

from collections.abc import Container

import transformers

from ..arguments import Seq2SeqTrainingArguments
from ..data.sets import UNNAMED
from ..errors import InputError
from ..evaluation.means import MEAN
from ..logs import set_up_logging, warn
from ..metrics.text import TextMetrics
from .job import JOB_KEYS
from .values import Values

_OWN_METRICS = ("loss", "perplexity", "gen_len", "gen_limit_ratio")


def with_defaults(values: Values, splits: Container[str], generation_limit: int) -> Values:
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


def make_arguments(values: Values, metrics: TextMetrics, sets: list[str], trains: bool) -> Seq2SeqTrainingArguments:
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
    lacking = "eval_strategy to steps or epoch" if validates else "validation_file"
    if keeps_best and not args.load_best_model_at_end and trains:
        raise InputError(f"load_best_model_at_end needs evaluations during training: set {lacking}.")
    if patience and trains and args.eval_strategy == "no":
        raise InputError(f"early_stopping_patience needs evaluations during training: set {lacking}.")
    if not values.get("teacher") and (idle := sorted({"distill_weight", "distill_temperature"} & {*values})):
        warn(f"{idle[0]} has no effect without a teacher.")
    set_up_logging(args.log_level)
    if not validates and (args.eval_strategy != "no" or args.eval_on_start):
        raise InputError("The config asks for evaluation, but has no validation_file.")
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
        raise InputError(
            f"metric_for_best_model is {options['metric_for_best_model']!r}; this run reports {', '.join(keys)}.{each}"
        )
