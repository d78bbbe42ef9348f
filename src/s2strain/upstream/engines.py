"""Patches without which upstream's use of FSDP and DeepSpeed fails or goes quietly wrong."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
import transformers.trainer
from accelerate.utils import FullyShardedDataParallelPlugin, broadcast_object_list, is_peft_model
from torch import Tensor, nn
from transformers import Trainer
from transformers.integrations.fsdp import update_fsdp_plugin_peft

from ..types import Nested
from .patches import Patch, shadow
from .threads import Function, shadow_in_thread


def _fsdp(trainer: Trainer) -> FullyShardedDataParallelPlugin | None:
    return trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None


def forward_dtype(trainer: Trainer) -> torch.dtype | None:
    """What FSDP casts the weights to as it gathers them."""
    return getattr(getattr(_fsdp(trainer), "mixed_precision_policy", None), "param_dtype", None)


def leave_outputs_unrounded(trainer: Trainer) -> None:
    """accelerate has FSDP2 cast the model's outputs to half precision, the loss among them."""
    if (fsdp := _fsdp(trainer)) and getattr(fsdp.mixed_precision_policy, "output_dtype", None):
        fsdp.mixed_precision_policy = replace(fsdp.mixed_precision_policy, output_dtype=None)


def sharding_embeddings_with_root(trainer: Trainer, model: nn.Module) -> Patch:
    """accelerate shards the input and output embeddings apart, though an encoder and a decoder use their weight too."""
    if _fsdp(trainer) is None or not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return nullcontext()
    return shadow(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None)


@contextmanager
def preparing_for_evaluation(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    """Around upstream's evaluation loop, so that an evaluation can come first and a training can follow it."""
    fsdp, first = _fsdp(trainer), not trainer.accelerator._models
    with ExitStack() as stack:
        stack.enter_context(sharding_embeddings_with_root(trainer, model))
        if first and fsdp and fsdp.fsdp_version == 1 and is_peft_model(model):
            update_fsdp_plugin_peft(model, trainer.accelerator)
        if trainer.is_deepspeed_enabled and trainer.deepspeed is None:
            stack.enter_context(_before_deepspeed_trains(trainer, model))
        yield


@contextmanager
def _before_deepspeed_trains(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    settings = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    if not settings.is_zero3():
        # Upstream refuses, but these stages shard nothing that evaluation needs. The engine would cast alike.
        if (dtype := settings.dtype()) != torch.float32 and not getattr(model, "is_quantized", False):
            model.to(dtype)
        with shadow(trainer, is_deepspeed_enabled=False):
            yield
        return
    # Upstream drops the optimizer from the config, and fills in a schedule of no steps.
    before = copy.deepcopy(settings.config)
    settings.config.pop("scheduler", None)
    try:
        yield
    finally:
        settings.config.update({key: before[key] for key in ("optimizer", "scheduler") if key in before})


def loading_adapters_under_fsdp1() -> Patch:
    """PEFT silently loads nothing: it is misled by the prefix in the weights' names, and by ranks that list none."""

    def wrap(load: Function) -> Function:
        def load_model(plugin: object, accelerator: object, model: nn.Module, *args: object, **own: object) -> object:
            named_parameters, state_dict = model.named_parameters, model.state_dict

            def plainly_named(*args: Nested, **options: Nested) -> Iterator[tuple[str, nn.Parameter]]:
                named = named_parameters(*args, **options)
                return ((name.removeprefix("_fsdp_wrapped_module."), weight) for name, weight in named)

            def with_all_names() -> Mapping[str, Tensor | None]:
                names = broadcast_object_list([list(held := state_dict())])[0]
                return held or dict.fromkeys(names)

            affected = getattr(plugin, "fsdp_version", 1) == 1 and is_peft_model(model)
            with (
                shadow(model, named_parameters=plainly_named, state_dict=with_all_names) if affected else nullcontext()
            ):
                return load(plugin, accelerator, model, *args, **own)

        return load_model

    return shadow_in_thread(transformers.trainer, "load_fsdp_model", wrap)


def scaling_backward(trainer: Trainer, factor: Callable[[], Tensor | float]) -> Patch:
    """DeepSpeed steps within ``backward``, which leaves no moment to scale the gradients."""
    backward = trainer.accelerator.backward
    return shadow(trainer.accelerator, backward=lambda loss, **options: backward(loss * factor(), **options))


def saving_whole_weights(trainer: Trainer, model: nn.Module, sharded: bool) -> Patch:
    """Upstream saves no model with ``SHARDED_STATE_DICT``, under ZeRO-3 by default, or before an engine has begun."""
    fsdp = _fsdp(trainer)
    if not (fsdp or trainer.is_deepspeed_enabled):
        return nullcontext()
    # An adapter's base may be quantised, or too large for one host.
    if sharded and is_peft_model(model) and fsdp:
        return shadow(fsdp, state_dict_type=type(fsdp.state_dict_type).FULL_STATE_DICT)
    if sharded and is_peft_model(model) and trainer.deepspeed is not None:
        return nullcontext()
    if sharded:
        from .whole_copy import whole_copy

        model = whole_copy(model, torch.device("cpu" if trainer.args.should_save else "meta"), None)
    return shadow(trainer, model=model, is_fsdp_enabled=False, is_deepspeed_enabled=False)
