"""Every private name that s2strain overrides, calls, reads or patches, and the check that each still exists.

A renamed hook raises no error by itself: our override is simply never called, and the results go quietly wrong.
A miss costs only the feature that needs the hook.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from importlib.metadata import version
from types import CodeType

from ..errors import MissingLibraryError

TESTED = {
    "transformers": "5.17 to 5.27",
    "accelerate": "1.16",
    "torch": "2.9 to 2.13",
    "datasets": "5.2",
    "sacrebleu": "2.6",
    "torch_xla": "2.9",
}


@dataclass(frozen=True)
class Hook:
    """
    Args:
        owner: ``module`` or ``module:Class``.
        parameters: The leading parameters of a function, in order, as far as we rely on them. ``None`` for an
            attribute, which the owner or its module's code must then name.
        overridden: Whether upstream's own code must call it.
    """

    owner: str
    name: str
    parameters: str | None = None
    overridden: bool = False


class Feature(Enum):
    """Each value is how a message names it."""

    TRAINER = "every trainer"
    SEARCH = "hyperparameter search"
    PUSHING = "pushing to the Hub"
    WANDB = "reporting to W&B"
    TENSORBOARD = "reporting to TensorBoard"
    DDP = "training on several ranks"
    FSDP = "FSDP"
    DEEPSPEED = "DeepSpeed"
    WHOLE_COPY = "gathering sharded weights"
    XLA = "XLA"
    COMPILE = "compiled models"
    SPLIT_STREAMS = "streams on several ranks"
    SACREBLEU = "BLEU and chrF"
    CASTING = "changing a model's dtype"
    # Fast paths, which fall back.
    FAST_DECODER = "the fast decoder"
    T5_ADAPTER = "T5's adapter"
    CUDA_GRAPHS = "CUDA graphs"
    SHARED_ENCODER = "sharing the encoder's output"
    LEAN_LOSS = "the lean loss"
    ARROW_LENGTHS = "reading lengths from Arrow"
    FUSED_SCALING = "scaling all gradients at once"


_TRAINER = "transformers.trainer:Trainer"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_GENERATION = "transformers.generation.utils:GenerationMixin"
_TRACKERS = "transformers.integrations.integration_utils"
_MODULE = "torch.nn.modules.module:Module"
_FORWARD_HOOKS = (Hook(_MODULE, "_forward_hooks"), Hook(_MODULE, "_forward_pre_hooks"))
_BACKWARD_HOOKS = (Hook(_MODULE, "_backward_hooks"), Hook(_MODULE, "_backward_pre_hooks"))


def _override(name: str, parameters: str = "") -> Hook:
    return Hook(_TRAINER, name, parameters, overridden=True)


_OF_EVERY_TRAINER = (
    # Overridden.
    _override("_build_accelerator_args"),
    _override("_move_model_to_device", "model device"),
    _override("_wrap_model", "model training dataloader"),
    _override("_get_dataloader", "dataset description batch_size sampler_fn is_training dataloader_key"),
    _override("_init_training_state", "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint"),
    _override("_prepare_for_training", "max_steps train_dataloader resume_from_checkpoint"),
    _override(
        "_run_epoch",
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
        "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    ),
    _override("_track_num_input_tokens", "inputs"),
    _override("_maybe_log_save_evaluate", "tr_loss grad_norm model trial"),
    _override("_finalize_training", "trial num_train_samples start_time"),
    _override("_get_num_items_in_batch", "batch_samples device"),
    _override("_evaluate", "trial ignore_keys_for_eval skip_scheduler"),
    _override("_determine_best_metric", "metrics trial"),
    _override("_save_checkpoint", "model trial"),
    _override("_load_optimizer_and_scheduler", "checkpoint"),
    _override("_load_rng_state", "checkpoint"),
    _override("_load_from_checkpoint", "resume_from_checkpoint model"),
    _override("_load_best_model"),
    _override("_issue_warnings_after_load", "load_result"),
    # Public, but as silent if upstream stopped calling them.
    _override("set_initial_training_values", "args dataloader"),
    _override("get_batch_samples", "epoch_iterator num_batches device"),
    _override("floating_point_ops", "inputs"),
    _override("store_flos"),
    _override("autocast_smart_context_manager"),
    # Patched for the length of a block, or asked whether a subclass overrides them.
    _override("_get_output_dir", "trial"),
    _override("_get_train_sampler"),
    _override("_get_eval_sampler"),
    _override("_prepare_inputs", "inputs"),
    Hook(_TRAINER, "current_gradient_accumulation_steps"),
    Hook("transformers.training_args:TrainingArguments", "_setup_devices"),
    Hook("transformers.modeling_utils", "should_save_on_this_rank"),
    Hook(_MODEL, "_keys_to_ignore_on_save"),
    # Called.
    Hook(_TRAINER, "_remove_unused_columns", "dataset description"),
    Hook(_TRAINER, "_get_collator_with_removed_columns", "data_collator description"),
    # Read or set.
    Hook(_TRAINER, "_train_batch_size"),
    Hook(_TRAINER, "_globalstep_last_logged"),
    Hook(_TRAINER, "_tr_loss"),
    Hook(_TRAINER, "_memory_tracker"),
    Hook("transformers.trainer_seq2seq", "_gen_kwargs"),
    Hook("accelerate.state:PartialState", "_shared_state"),
    Hook("accelerate.accelerator", "_original_forward"),
    Hook(_MODULE, "_modules"),
    Hook("torch:Tensor", "_version"),
)
HOOKS: dict[Feature, tuple[Hook, ...]] = {
    Feature.TRAINER: _OF_EVERY_TRAINER,
    Feature.SEARCH: (_override("_hp_search_setup", "trial"), _override("_report_to_hp_search", "trial step metrics")),
    Feature.PUSHING: (
        _override("_push_from_checkpoint", "checkpoint_folder"),
        Hook(_TRAINER, "_finish_current_push", ""),
    ),
    Feature.WANDB: (Hook(f"{_TRACKERS}:WandbCallback", "_wandb"), Hook(f"{_TRACKERS}:WandbCallback", "_initialized")),
    Feature.TENSORBOARD: (Hook(f"{_TRACKERS}:TensorBoardCallback", "_init_summary_writer", "args", overridden=True),),
    Feature.DDP: (Hook("accelerate.accelerator", "_is_accelerate_prepared"),),
    Feature.FSDP: (
        Hook("transformers.trainer", "load_fsdp_model"),
        Hook("transformers.trainer", "load_fsdp_optimizer"),
        Hook("accelerate.accelerator", "_models"),
        Hook("torch.distributed.fsdp.fully_sharded_data_parallel", "_fsdp_wrapped_module"),
    ),
    Feature.DEEPSPEED: (Hook("transformers.trainer", "deepspeed_load_checkpoint"),),
    Feature.WHOLE_COPY: (
        *_FORWARD_HOOKS,
        Hook(_MODULE, "_parameters"),
        Hook(_MODULE, "_buffers"),
        Hook(_MODULE, "_non_persistent_buffers_set"),
        Hook(_MODULE, "_compiled_call_impl"),
        Hook("torch.distributed.fsdp._fully_shard._fully_shard", "_is_fsdp_managed_module"),
        Hook("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "_checkpoint_wrapped_module"),
    ),
    Feature.XLA: (
        Hook("transformers.masking_utils", "is_tracing"),
        Hook(_MODEL, "_use_kernels"),
        Hook("torch_xla", "_XLAC"),
        Hook("torch_xla._internal.pjrt", "_xla_runtime_is_initialized"),
    ),
    Feature.COMPILE: (Hook("torch._dynamo.eval_frame:OptimizedModule", "_orig_mod"),),
    Feature.SPLIT_STREAMS: (Hook("datasets.iterable_dataset:IterableDataset", "_distributed"),),
    Feature.SACREBLEU: (
        Hook("sacrebleu.metrics.base:Metric", "_extract_corpus_statistics", "hypotheses references"),
        Hook("sacrebleu.metrics.base:Metric", "_compute_score_from_stats", "stats"),
    ),
    Feature.CASTING: (Hook(_MODEL, "_keep_in_fp32_modules"), Hook(_MODEL, "_keep_in_fp32_modules_strict")),
    Feature.FAST_DECODER: (
        *_FORWARD_HOOKS,
        Hook(_GENERATION, "_sample", "input_ids logits_processor stopping_criteria generation_config"),
        Hook(_GENERATION, "_beam_search", ""),
        Hook(_GENERATION, "_prepare_model_inputs", ""),
        Hook(_GENERATION, "_prefill", "input_ids generation_config model_kwargs"),
        Hook(_GENERATION, "_update_model_kwargs_for_generation", "outputs model_kwargs"),
    ),
    Feature.T5_ADAPTER: (Hook("transformers.models.t5.modeling_t5:T5Attention", "_relative_position_bucket"),),
    Feature.CUDA_GRAPHS: (Hook("accelerate.hooks", "_hf_hook"),),
    Feature.SHARED_ENCODER: (Hook(_MODULE, "_call_impl", ""),),
    Feature.LEAN_LOSS: (*_FORWARD_HOOKS, *_BACKWARD_HOOKS),
    Feature.ARROW_LENGTHS: (Hook("datasets.arrow_dataset:Dataset", "_indices"),),
    Feature.FUSED_SCALING: (Hook("torch", "_foreach_mul_"),),
}
# Nothing is lost where these do not exist, so no feature asks for them.
OPTIONAL_HOOKS = (
    Hook(_GENERATION, "_reorder_cache"),
    Hook("transformers.integrations.hub_kernels", "_kernels_device"),
    Hook("torch.ops.mkldnn", "_linear_pointwise"),
    Hook("kernels._internals.layer.layer", "_kernel_repo"),
    Hook("transformers:PreTrainedConfig", "_attn_implementation"),
    Hook("torch", "_C"),
    Hook("torch._C", "_cuda_endAllocateToPool"),
    Hook("torch._C", "_cuda_endAllocateCurrentStreamToPool"),
    Hook("torch._C", "_cuda_releasePool"),
)


def check_hooks() -> None:
    """Raise if an installed library lacks something that every trainer relies on."""
    require_hooks(Feature.TRAINER)


def require_hooks(feature: Feature) -> None:
    """Call where a feature starts that has no slower way."""
    missing = missing_hook(feature)
    if missing is not None:
        raise MissingLibraryError(f"For {feature.value}, {missing}.")


def missing_hook(feature: Feature) -> str | None:
    """Why the installed libraries cannot serve ``feature``, with the cure. Too slow to ask for each batch."""
    for hook in HOOKS[feature]:
        fault = _fault(hook)
        if fault is not None:
            path = f"{hook.owner.replace(':', '.')}.{hook.name}"
            library = path.partition(".")[0]
            return (
                f"s2strain relies on {path}, which {fault} in the installed {library} {version(library)}. It is "
                f"tested with {library} {TESTED[library]}: install such a version, or upgrade s2strain"
            )
    return None


def _fault(hook: Hook) -> str | None:
    module, _, class_name = hook.owner.partition(":")
    try:
        owner = import_module(module)
        if class_name:
            owner = getattr(owner, class_name)
    except (ImportError, AttributeError):
        return "does not exist"
    if not hasattr(owner, hook.name):
        set_at_run_time = hook.parameters is None and hook.name in _names_used_by(module)
        return None if set_at_run_time else "does not exist"
    if hook.parameters is None:
        return None
    if hook.overridden and hook.name not in _names_used_by(module):
        return "is never called"
    found = list(inspect.signature(getattr(owner, hook.name)).parameters.values())[1:]
    # A wrapper that passes everything on, as a tracker or a mock may install.
    if any(parameter.kind is inspect.Parameter.VAR_POSITIONAL for parameter in found):
        return None
    wanted = hook.parameters.split()
    names = [parameter.name for parameter in found]
    if names[: len(wanted)] != wanted:
        return f"takes ({', '.join(names)}) and not ({', '.join(wanted)})"
    return None


@cache
def _names_used_by(module: str) -> frozenset[str]:
    """The attributes and globals that a module's functions name, as installed and whatever has been patched since."""

    def names(code: CodeType) -> Iterator[str]:
        # Not those of a class's body, which names each method that it defines.
        if code.co_flags & inspect.CO_OPTIMIZED:
            yield from code.co_names
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names(inner)

    return frozenset(names(sys.modules[module].__spec__.loader.get_code(module)))  # type: ignore[union-attr]
