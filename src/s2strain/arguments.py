"""The added options, and their validation."""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import transformers
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.utils import is_torch_xla_available

from .backends import enable_spmd
from .backends.launch import end_job_if_rank_fails
from .config.checks import check_count, check_mixing
from .config.keys import Effect, Key, Trait
from .errors import InputError
from .logs import warn
from .metrics.direction import lower_is_better
from .old_spellings import translate_old_spellings

T = TypeVar("T")


class OptionHelp(str):
    """``HfArgumentParser`` passes all of a field's metadata to argparse, so the declaration travels with the help."""

    key: Key


def _option(default: T, effect: Effect, description: str, traits: Trait = Trait.NONE) -> T:
    text = OptionHelp(description)
    text.key = Key(description, effect, traits)
    return field(default=default, metadata={"help": text})


class _Secret(str):
    """Pickles as ``None``. Upstream pickles the arguments into every checkpoint, and uploads them with the model."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return type(None), ()

    def __copy__(self) -> "_Secret":
        return self

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


def hide_token(args: transformers.TrainingArguments) -> None:
    if isinstance(args.hub_token, str):
        args.hub_token = _Secret(args.hub_token)


@dataclass
class Seq2SeqTrainingArguments(transformers.Seq2SeqTrainingArguments):
    """``transformers.Seq2SeqTrainingArguments`` with the same defaults, and more options.

    It also makes ``sortish_sampler`` work, accepts the spellings of older tutorials with a warning, and under
    ``torchrun`` without an accelerator forms one job over gloo. ``HfArgumentParser`` turns each option into a flag.

    Raises:
        ValueError: An option is out of range, or contradicts another.
    """

    if TYPE_CHECKING:
        # Never ``None`` once the arguments are made.
        output_dir: str = ""

    greater_is_better: bool | None = _option(
        None,
        Effect.SELECTION,
        "Whether metric_for_best_model should rise. Default: yes, except for losses, perplexity and error rates.",
        Trait.OF_SCORING,
    )
    max_tokens_per_batch: int | None = _option(
        None,
        Effect.BATCHES,
        "Cap on padded source plus padded target tokens in one device's batch. Implies sortish_sampler.",
        Trait.ON_CARD,
    )
    sortish_buffer_size: int = _option(
        10_000, Effect.BATCHES, "Rows of a streamed data set that are held and sorted at a time."
    )
    weigh_steps_by_tokens: bool = _option(
        True,
        Effect.TUNING,
        "With sortish batches, scale each step's gradient by its target tokens over those of the average step.",
    )
    dataset_weights: dict[str, float] | str | None = _option(  # noqa: RUF009
        None,
        Effect.BATCHES,
        "For a dict of corpora as train_dataset: each one's share of the rows, by its name. As a flag, JSON.",
        Trait.ON_CARD,
    )
    sampling_temperature: float | None = _option(
        None,
        Effect.BATCHES,
        "Instead of dataset_weights: shares go by rows to the power of 1 / this. Default: 1, by their sizes.",
        Trait.ON_CARD,
    )
    lean_loss: bool = _option(
        True, Effect.HARMLESS, "Compute the loss in chunks at real label positions, where the model allows it."
    )
    pack_batches: bool = _option(
        True,
        Effect.HARMLESS,
        "Compute on a batch's real tokens alone, where the model allows it. Only dropout's draws differ from stock's.",
    )
    distill_weight: float = _option(
        0.5, Effect.TUNING, "With a teacher, the share of the loss that is the divergence from it.", Trait.ON_CARD
    )
    distill_temperature: float = _option(
        2.0,
        Effect.TUNING,
        "With a teacher, divides its logits and the model's before they are compared.",
        Trait.ON_CARD,
    )
    fast_decoding: bool = _option(
        True, Effect.HARMLESS, "Generate with the fast decoder where it applies. False calls model.generate."
    )
    cuda_graphs: bool = _option(
        True, Effect.HARMLESS, "On CUDA, the fast decoder captures its step as a graph and replays it."
    )
    gather_for_eval: bool | None = _option(
        None,
        Effect.HARMLESS,
        "Evaluate sharded weights through a whole copy on each rank. Default: if it fits in memory.",
    )
    target_language_from: str | None = _option(
        None,
        Effect.SCORING,
        "Where each row's target language is when generating: 'labels', or the name of a column.",
        Trait.DECIDES_SCORES,
    )
    eval_subset_size: int | None = _option(
        None,
        Effect.SCORING,
        "Rows in the fixed subset that is scored during training. evaluate() scores all rows.",
        Trait.DECIDES_SCORES,
    )
    save_predictions: bool = _option(
        False, Effect.HARMLESS, "Write each evaluation's texts to output_dir/predictions as JSON Lines."
    )
    log_samples: int = _option(0, Effect.HARMLESS, "Rows whose texts go to W&B and TensorBoard at each evaluation.")
    metric_digits: int = _option(
        5, Effect.HARMLESS, "Significant digits on the console and in the files that people read."
    )
    xla_buckets: int = _option(4, Effect.BATCHES, "How many batch shapes XLA compiles for, at most.")
    xla_spmd: bool = _option(
        False, Effect.BATCHES, "Drive all XLA devices from this one process, with SPMD data parallelism."
    )

    evaluation_strategy: str | None = _option(None, Effect.HARMLESS, "Old spelling of eval_strategy.")
    evaluate_during_training: bool = _option(False, Effect.HARMLESS, "Old spelling of eval_strategy='steps'.")
    group_by_length: bool = _option(False, Effect.BATCHES, "Old spelling of train_sampling_strategy='group_by_length'.")
    warmup_ratio: float | None = _option(None, Effect.TUNING, "Old spelling of warmup_steps below 1.")
    label_smoothing: float | None = _option(None, Effect.TUNING, "Old spelling of label_smoothing_factor.")
    overwrite_output_dir: bool = _option(
        False, Effect.HARMLESS, "No longer needed: a used output_dir is never refused."
    )

    def __post_init__(self) -> None:
        translate_old_spellings(self)
        if self.greater_is_better is None and lower_is_better(self.metric_for_best_model or ""):
            self.greater_is_better = False
        if self.xla_spmd:
            enable_spmd()
        if _launched_without_accelerator():
            # Otherwise accelerate forms no process group, and each process trains alone as rank 0.
            self.use_cpu = True
        super().__post_init__()
        end_job_if_rank_fails(self.world_size)
        complete_arguments(self)


def _launched_without_accelerator() -> bool:
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    return launched and not torch.accelerator.is_available() and not is_torch_xla_available()


def complete_arguments(given: transformers.TrainingArguments) -> Seq2SeqTrainingArguments:
    """Give any ``TrainingArguments`` the options that it lacks, then check them. Returns the same object."""
    args = cast(Seq2SeqTrainingArguments, given)
    for option in fields(Seq2SeqTrainingArguments):
        if not hasattr(args, option.name):
            setattr(args, option.name, option.default)
    _validate(args)
    hide_token(args)
    if args.max_tokens_per_batch is not None:
        args.sortish_sampler = True
    if args.deepspeed_plugin is not None:
        # Where its config is silent, DeepSpeed would use defaults of its own and ignore these.
        config = args.deepspeed_plugin.deepspeed_config
        config.setdefault("gradient_clipping", args.max_grad_norm)
        config.setdefault("train_micro_batch_size_per_gpu", args.per_device_train_batch_size)
        config["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    if args.run_name is None:
        args.run_name = args.output_dir
    if args.greater_is_better and lower_is_better(args.metric_for_best_model or ""):
        warn(f"Lower is better for {args.metric_for_best_model}, so greater_is_better is now False.")
        args.greater_is_better = False
    return args


_AT_LEAST_ONE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "generation_max_length",
    "generation_num_beams",
    "max_tokens_per_batch",
    "sortish_buffer_size",
    "eval_subset_size",
    "metric_digits",
    "xla_buckets",
)


def _validate(args: Seq2SeqTrainingArguments) -> None:
    for name in _AT_LEAST_ONE:
        if getattr(args, name) is not None:
            check_count(name, getattr(args, name))
    check_count("log_samples", args.log_samples, least=0)
    if not 0 <= args.label_smoothing_factor < 1:
        raise InputError(
            f"label_smoothing_factor must be at least 0 and below 1, but is {args.label_smoothing_factor}."
        )
    if isinstance(args.dataset_weights, str):
        with suppress(ValueError):
            args.dataset_weights = json.loads(args.dataset_weights)
    check_mixing(args.dataset_weights, args.sampling_temperature)
    if not 0 <= args.distill_weight <= 1:
        raise InputError(f"distill_weight must be between 0 and 1, but is {args.distill_weight}.")
    if not 0 < args.distill_temperature < math.inf:
        raise InputError(f"distill_temperature must be above 0, but is {args.distill_temperature}.")
    if args.save_predictions and (args.prediction_loss_only or not args.predict_with_generate):
        raise InputError(
            "save_predictions writes generated text: set predict_with_generate=True and prediction_loss_only=False."
        )
    if args.sortish_sampler or args.max_tokens_per_batch is not None:
        if args.train_sampling_strategy != "random":
            raise InputError(
                f"sortish_sampler and train_sampling_strategy={args.train_sampling_strategy!r} both choose the "
                "batches. Drop one of them (max_tokens_per_batch implies sortish_sampler)."
            )
        if cast(AcceleratorConfig, args.accelerator_config).split_batches:
            raise InputError("sortish_sampler plans whole batches for each device: turn split_batches off.")
