"""Every private name that s2strain overrides, calls, reads or patches, and the check that each still exists.

A renamed hook raises no error by itself: our override is simply never called, and the results go quietly wrong.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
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


_TRAINER = "transformers.trainer:Trainer"


def _override(name: str, parameters: str = "") -> Hook:
    return Hook(_TRAINER, name, parameters, overridden=True)


HOOKS = (
    # Overridden.
    _override("_build_accelerator_args"),
    _override("_move_model_to_device", "model device"),
    _override("_get_dataloader", "dataset description batch_size sampler_fn is_training dataloader_key"),
    _override("_hp_search_setup", "trial"),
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
    _override("_report_to_hp_search", "trial step metrics"),
    _override("_save_checkpoint", "model trial"),
    _override("_load_optimizer_and_scheduler", "checkpoint"),
    _override("_load_rng_state", "checkpoint"),
    _override("_issue_warnings_after_load", "load_result"),
    Hook("transformers.integrations.integration_utils:TensorBoardCallback", "_init_summary_writer", "args", True),
    # Public, but as silent if upstream stopped calling them.
    _override("set_initial_training_values", "args dataloader"),
    _override("get_batch_samples", "epoch_iterator num_batches device"),
    _override("floating_point_ops", "inputs"),
    _override("store_flos"),
    _override("autocast_smart_context_manager"),
    # Patched for the length of a block, or asked whether a subclass overrides them.
    _override("_get_output_dir", "trial"),
    _override("_push_from_checkpoint", "checkpoint_folder"),
    _override("_get_train_sampler"),
    _override("_get_eval_sampler"),
    _override("_prepare_inputs", "inputs"),
    Hook(_TRAINER, "current_gradient_accumulation_steps"),
    Hook("transformers.training_args:TrainingArguments", "_setup_devices"),
    Hook("transformers.trainer", "load_fsdp_model"),
    Hook("transformers.trainer", "load_fsdp_optimizer"),
    Hook("transformers.trainer", "deepspeed_load_checkpoint"),
    Hook("transformers.masking_utils", "is_tracing"),
    Hook("transformers.modeling_utils", "should_save_on_this_rank"),
    Hook("torch.nn.modules.module:Module", "_call_impl", ""),
    # Called.
    Hook(_TRAINER, "_remove_unused_columns", "dataset description"),
    Hook(_TRAINER, "_get_collator_with_removed_columns", "data_collator description"),
    Hook(_TRAINER, "_wrap_model", "model training"),
    Hook(_TRAINER, "_finish_current_push", ""),
    Hook("torch", "_foreach_mul_"),
    # Read or set.
    Hook(_TRAINER, "_train_batch_size"),
    Hook(_TRAINER, "_globalstep_last_logged"),
    Hook(_TRAINER, "_tr_loss"),
    Hook(_TRAINER, "_memory_tracker"),
    Hook("transformers.trainer_seq2seq", "_gen_kwargs"),
    Hook("transformers.integrations.integration_utils:WandbCallback", "_wandb"),
    Hook("transformers.integrations.integration_utils:WandbCallback", "_initialized"),
    Hook("transformers.generation.utils:GenerationMixin", "_sample"),
    Hook("transformers.generation.utils:GenerationMixin", "_beam_search"),
    Hook("transformers.generation.utils:GenerationMixin", "_prepare_model_inputs"),
    Hook("transformers.generation.utils:GenerationMixin", "_prefill", "input_ids generation_config model_kwargs"),
    Hook(
        "transformers.generation.utils:GenerationMixin", "_update_model_kwargs_for_generation", "outputs model_kwargs"
    ),
    Hook("transformers.modeling_utils:PreTrainedModel", "_keep_in_fp32_modules"),
    Hook("transformers.modeling_utils:PreTrainedModel", "_keep_in_fp32_modules_strict"),
    Hook("accelerate.accelerator", "_is_accelerate_prepared"),
    Hook("accelerate.accelerator", "_models"),
    Hook("accelerate.state:PartialState", "_shared_state"),
    Hook("torch.nn.modules.module:Module", "_forward_hooks"),
    Hook("torch.nn.modules.module:Module", "_forward_pre_hooks"),
    Hook("torch.nn.modules.module:Module", "_modules"),
    Hook("torch.nn.modules.module:Module", "_parameters"),
    Hook("torch.nn.modules.module:Module", "_buffers"),
    Hook("torch.nn.modules.module:Module", "_non_persistent_buffers_set"),
    Hook("torch.nn.modules.module:Module", "_compiled_call_impl"),
)
# Checked only where the user's program has imported them.
HOOKS_IF_IMPORTED = (
    Hook("datasets.arrow_dataset:Dataset", "_indices"),
    Hook("datasets.iterable_dataset:IterableDataset", "_distributed"),
    Hook("sacrebleu.metrics.base:Metric", "_extract_corpus_statistics", "hypotheses references"),
    Hook("sacrebleu.metrics.base:Metric", "_compute_score_from_stats", "stats"),
    Hook("torch._dynamo.eval_frame:OptimizedModule", "_orig_mod"),
    Hook("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "_checkpoint_wrapped_module"),
    Hook("torch_xla", "_XLAC"),
    Hook("torch_xla._internal.pjrt", "_xla_runtime_is_initialized"),
    Hook("transformers.models.t5.modeling_t5:T5Attention", "_relative_position_bucket"),
)


def check_hooks() -> None:
    """Raise if an installed library lacks something that s2strain relies on."""
    for hook in (*HOOKS, *(hook for hook in HOOKS_IF_IMPORTED if hook.owner.partition(":")[0] in sys.modules)):
        if (fault := _fault(hook)) is not None:
            library = hook.owner.partition(":")[0].partition(".")[0]
            raise MissingLibraryError(
                f"s2strain relies on {hook.owner.replace(':', '.')}.{hook.name}, which {fault} in the installed "
                f"{library} {version(library)}. It is tested with {library} {TESTED[library]}: install such a "
                "version, or upgrade s2strain."
            )


def _fault(hook: Hook) -> str | None:
    module, _, class_name = hook.owner.partition(":")
    try:
        owner = getattr(import_module(module), class_name) if class_name else import_module(module)
    except (ImportError, AttributeError):
        return "does not exist"
    if hook.parameters is None:
        return None if hasattr(owner, hook.name) or hook.name in _names_used_by(module) else "does not exist"
    if not hasattr(owner, hook.name):
        return "does not exist"
    if hook.overridden and hook.name not in _names_used_by(module):
        return "is never called"
    found = list(inspect.signature(getattr(owner, hook.name)).parameters.values())[1:]
    # A wrapper that passes everything on, as a tracker or a mock may install.
    if any(parameter.kind is inspect.Parameter.VAR_POSITIONAL for parameter in found):
        return None
    wanted = hook.parameters.split()
    names = [parameter.name for parameter in found]
    return None if names[: len(wanted)] == wanted else f"takes ({', '.join(names)}) and not ({', '.join(wanted)})"


@cache
def _names_used_by(module: str) -> frozenset[str]:
    """The attributes and globals that a module's functions name, as installed and whatever has been patched since."""

    def functions(code: CodeType) -> Iterator[CodeType]:
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                # A class's body names each method that it defines.
                yield from [inner] if inner.co_flags & inspect.CO_OPTIMIZED else []
                yield from functions(inner)

    code = sys.modules[module].__spec__.loader.get_code(module)  # type: ignore[union-attr]
    return frozenset(name for function in functions(code) for name in function.co_names)
