"""A config's training arguments, with a job's own defaults."""

import math
from collections.abc import Container

import transformers

from ..arguments import Seq2SeqTrainingArguments
from ..config.checks import did_you_mean
from ..config.job import UNNAMED, JobConfig
from ..config.keys import Values
from ..errors import InputError, checking_input
from ..evaluation.means import MEAN
from ..generation.options import option_names
from ..logs import set_up_logging, warn
from ..metrics.scored import UNSEEN
from ..metrics.text import TextMetrics

JOB_DEFAULTS: Values = {"sortish_sampler": True, "predict_with_generate": True, "logging_steps": 50}
"""Where a job differs from a script, whatever its data is."""
_WITHOUT_GENERATION = ["loss", "perplexity"]
_RANGES: dict[str, tuple[int, float]] = {
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "dataloader_num_workers"), (0, math.inf)),
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), (1, math.inf)),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), (0, 1)),
    **dict.fromkeys(("seed", "data_seed"), (0, 2**32)),
    "gradient_accumulation_steps": (1, math.inf),
}
_OF_GENERATION = ["gen_len", "gen_limit_ratio", "gen_empty_ratio"]


def with_defaults(config: JobConfig, splits: Container[str], generation_limit: int | None) -> JobConfig:
    values = config.values
    own_order = values.get("group_by_length") or values.get("train_sampling_strategy", "random") != "random"
    defaults = dict(JOB_DEFAULTS)
    if own_order:
        defaults["sortish_sampler"] = False
    if "generation_config" not in values and generation_limit is not None:
        defaults["generation_max_length"] = generation_limit
    has_old_spelling = "evaluation_strategy" in values or "evaluate_during_training" in values
    if "validation" in splits and "train" in splits and not has_old_spelling:
        defaults["eval_strategy"] = "steps" if "eval_steps" in values else "epoch"
        if values.get("load_best_model_at_end"):
            defaults["save_strategy"] = values.get("eval_strategy", defaults["eval_strategy"])
    return config.updated({key: value for key, value in defaults.items() if key not in values})


def make_arguments(config: JobConfig, metrics: TextMetrics, sets: list[str], trains: bool) -> Seq2SeqTrainingArguments:
    """``sets`` are the names of the validation sets."""
    options = config.training_arguments
    patience = config.run.early_stopping_patience
    # Set afterwards: upstream asks that every evaluation be a step to save at, and our trainer saves each new best.
    keeps_best = options.pop("load_best_model_at_end", None)
    needs_metric = keeps_best or (sets and (keeps_best is None or patience))
    metric = _deciding_metric(options, metrics, sets, trains)
    options["metric_for_best_model"] = metric or ("loss" if needs_metric else None)
    _check_values(options)
    with checking_input(TypeError):
        if isinstance(options.get("generation_config"), dict):
            options["generation_config"] = transformers.GenerationConfig(**options["generation_config"])
        args = Seq2SeqTrainingArguments(**options)
    evaluates = args.eval_strategy != "no"
    # Sharded weights can be loaded again only from a whole checkpoint.
    reloadable = not (args.save_only_model and (args.fsdp or args.deepspeed))
    args.load_best_model_at_end = evaluates and (reloadable if keeps_best is None else keeps_best)
    if evaluates and keeps_best is None and not reloadable:
        warn("With save_only_model, FSDP and DeepSpeed cannot load the best checkpoint, so the last step is kept.")
    for key, value in (("load_best_model_at_end", keeps_best), ("early_stopping_patience", patience)):
        if value and trains and not evaluates:
            lacking = "eval_strategy to steps or epoch" if sets else "validation_file"
            raise InputError(f"{key} needs evaluations during training: set {lacking}.")
    for key in ("distill_temperature", "distill_weight"):
        if key in options and not config.model.teacher:
            warn(f"{key} has no effect without a teacher.")
    set_up_logging(args.log_level)
    if not sets and (evaluates or args.eval_on_start):
        raise InputError("The config asks for evaluation, but has no validation_file.")
    return args


def _check_values(options: Values) -> None:
    """Those that would otherwise fail deep inside another library, or pass without effect."""
    for key, (least, bound) in _RANGES.items():
        value = options.get(key)
        if value is not None and not least <= value < bound:
            below = "" if bound == math.inf else f" and below {bound:,}"
            raise InputError(f"{key} must be at least {least}{below}, but is {value}.")
    given = options.get("generation_config")
    for name in given if isinstance(given, dict) else ():
        # A model may have options of its own, so only a near miss is refused.
        near = "" if name in option_names() else did_you_mean(name, option_names(), likeness=0.85)
        if near:
            raise InputError(f"generation_config: unknown option {name!r}.{near}")


def _deciding_metric(options: Values, metrics: TextMetrics, sets: list[str], trains: bool) -> str | None:
    """With several sets, a metric without a set's name stands for its mean."""
    given = options.get("metric_for_best_model")
    keys = _WITHOUT_GENERATION
    if options["predict_with_generate"]:
        keys = [*keys, *_OF_GENERATION, *metrics.keys]
        if given is None and (sets or not trains):
            given = metrics.main_key
    metric = (given or "loss").removeprefix("eval_")
    named = [name for name in sets if name != UNNAMED]
    if metric in keys:
        return f"{MEAN}_{metric}" if named else given
    if named and metric in [f"{name}_{key}" for name in (MEAN, *named) for key in keys]:
        return given
    if options["predict_with_generate"] and metrics.has_other_keys:
        has_set = any(metric.startswith(f"{name}_") for name in (MEAN, *named))
        return given if has_set or not named else f"{MEAN}_{metric}"
    # A run that had sets may be scored on one file.
    if not trains and not named and metric.endswith(tuple(f"_{key}" for key in keys)):
        return given
    message = f"metric_for_best_model is {given!r}; this run reports {', '.join(keys)}."
    if metric.endswith(UNSEEN):
        message += " To choose on unseen rows, set filters: [leaked], so that no validation row is trained on."
    elif named:
        message += f" Put one of {', '.join((MEAN, *named))} before it, as in {named[0]}_{keys[-1]}."
    raise InputError(message)
