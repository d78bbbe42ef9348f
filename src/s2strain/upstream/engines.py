"""Patches without which upstream's use of FSDP and DeepSpeed fails or goes quietly wrong."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.integrations.fsdp import update_fsdp_plugin_peft

from .hooks import Feature, require_hooks
from .patches import Patch, shadow


def require_engine_hooks(trainer: Trainer) -> None:
    if trainer.is_fsdp_enabled:
        require_hooks(Feature.FSDP)
    if trainer.is_deepspeed_enabled:
        require_hooks(Feature.DEEPSPEED)


def fsdp_of(trainer: Trainer) -> FullyShardedDataParallelPlugin | None:
    return trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None


def forward_dtype(trainer: Trainer) -> torch.dtype | None:
    """What FSDP casts the weights to as it gathers them."""
    return getattr(getattr(fsdp_of(trainer), "mixed_precision_policy", None), "param_dtype", None)


def leave_outputs_unrounded(trainer: Trainer) -> None:
    """accelerate has FSDP2 cast the model's outputs to half precision, the loss among them."""
    fsdp = fsdp_of(trainer)
    if fsdp and getattr(fsdp.mixed_precision_policy, "output_dtype", None):
        fsdp.mixed_precision_policy = replace(fsdp.mixed_precision_policy, output_dtype=None)


def sharding_embeddings_with_root(trainer: Trainer, model: nn.Module) -> Patch:
    """accelerate shards the input and output embeddings apart, though an encoder and a decoder use their weight too."""
    if fsdp_of(trainer) is None or not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return nullcontext()
    return shadow(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None)


@contextmanager
def preparing_for_evaluation(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    """Around upstream's evaluation loop, so that an evaluation can come first and a training can follow it."""
    fsdp = fsdp_of(trainer)
    with ExitStack() as stack:
        stack.enter_context(sharding_embeddings_with_root(trainer, model))
        if fsdp and fsdp.fsdp_version == 1 and is_peft_model(model) and not trainer.accelerator._models:
            update_fsdp_plugin_peft(model, trainer.accelerator)
        if trainer.is_deepspeed_enabled and trainer.deepspeed is None:
            stack.enter_context(_before_deepspeed_trains(trainer, model))
        yield


@contextmanager
def _before_deepspeed_trains(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    settings = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    if not settings.is_zero3():
        # Upstream refuses, but these stages shard nothing that evaluation needs. The engine would cast alike.
        dtype = settings.dtype()
        if dtype != torch.float32 and not getattr(model, "is_quantized", False):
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


@contextmanager
def recomputing_exactly(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    """FSDP's own activation checkpointing runs a block again with other dropout, and with T5's cache already full."""
    if not getattr(fsdp_of(trainer), "activation_checkpointing", False):
        yield
        return
    with ExitStack() as stack:
        for module in model.modules():
            recompute = vars(module).get("checkpoint_fn")
            if isinstance(recompute, partial):
                stack.enter_context(shadow(module, checkpoint_fn=partial(recompute, preserve_rng_state=True)))
            if isinstance(module, PreTrainedModel) and getattr(module.config, "use_cache", False):
                stack.enter_context(shadow(module.config, use_cache=False))
        yield


def scaling_backward(trainer: Trainer, factor: Callable[[], Tensor | float]) -> Patch:
    """DeepSpeed steps within ``backward``, which leaves no moment to scale the gradients."""
    backward = trainer.accelerator.backward
    return shadow(trainer.accelerator, backward=lambda loss, **options: backward(loss * factor(), **options))
