"""What lies around a model, and whether a user has changed what it computes."""

from collections.abc import Callable
from functools import lru_cache
from typing import cast

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import FeatureExtractionMixin, ImageProcessingMixin, PreTrainedTokenizerBase, ProcessorMixin

from ..upstream.internals import forward_hooks, innermost_function, is_zero3_parameter, without_compile
from .base import Model

Processor = PreTrainedTokenizerBase | ProcessorMixin | FeatureExtractionMixin | ImageProcessingMixin
TextProcessor = PreTrainedTokenizerBase | ProcessorMixin
"""A tokenizer, or what holds one."""
# Their hooks and wrappers leave a model's arithmetic alone at evaluation, or live in the modules that we call.
_UPSTREAM = ("transformers.", "torch.", "peft.", "accelerate.", "deepspeed.", "s2strain.")
_THEIR_HELPERS = ("bitsandbytes.", "kernels.", "huggingface_hub.", "contextlib.", "typing_extensions.")


def unwrap(model: nn.Module) -> nn.Module:
    """The model without DDP, DataParallel or ``torch.compile`` around it."""
    return without_compile(extract_model_from_parallel(without_compile(model)))


def base_model(model: nn.Module) -> Model:
    """The transformers model inside any wrapper, PEFT's included. A plain module comes back as it is."""
    model = unwrap(model)
    return cast(Model, getattr(model, "get_base_model", lambda: model)())


def is_compiled(model: nn.Module) -> bool:
    return any(without_compile(each) is not each for each in (model, extract_model_from_parallel(model)))


def is_sharded(model: nn.Module) -> bool:
    """Whether each forward needs every rank, as under FSDP and ZeRO-3."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        return True
    return any(map(is_zero3_parameter, model.parameters()))


def learns_prompts(model: nn.Module) -> bool:
    """Whether a PEFT wrapper adds virtual tokens, which only its own ``forward`` knows about."""
    return bool(getattr(getattr(unwrap(model), "active_peft_config", None), "is_prompt_learning", False))


def _is_upstream(function: Callable[..., object]) -> bool:
    return (getattr(innermost_function(function), "__module__", None) or "").startswith(_UPSTREAM)


def is_overridden(module: nn.Module, method: str) -> bool:
    """Whether the user replaced a method, in a subclass or on the object."""
    return hasattr(module, method) and not _is_upstream(getattr(module, method))


def has_user_hooks(module: nn.Module) -> bool:
    return not all(_is_upstream(hook) for hook in forward_hooks(module))


def adds_to_loss(model: nn.Module) -> bool:
    """Whether PEFT's method has a ``forward`` of its own, as AdaLoRA has for its regulariser."""
    wrapper = unwrap(model)
    return hasattr(wrapper, "active_peft_config") and "forward" in vars(type(wrapper.base_model))


@lru_cache(maxsize=256)
def is_patched(function: Callable[..., object]) -> bool:
    """Whether it, or any decorator around it, was written outside the libraries, whatever name it has taken on."""
    home = getattr(function, "__globals__", {}).get("__name__", "contextlib")
    inner = getattr(function, "__wrapped__", None)
    return not f"{home}.".startswith((*_UPSTREAM, *_THEIR_HELPERS)) or (inner is not None and is_patched(inner))


def adapts_each_row(model: nn.Module) -> bool:
    """Whether PEFT hands its layers something for each row of the batch, so that none can leave it."""
    config = getattr(unwrap(model), "active_peft_config", None)
    is_activated_lora = bool(getattr(config, "alora_invocation_tokens", None))
    return is_activated_lora or getattr(config, "peft_type", "") in ("POLY", "XLORA")


def find_tokenizer(*owners: object) -> PreTrainedTokenizerBase | None:
    """The first tokenizer among tokenizers, processors and collators."""
    for owner in owners:
        owner = getattr(owner, "processor", owner)
        owner = getattr(owner, "tokenizer", owner)
        if hasattr(owner, "batch_decode"):
            return cast(PreTrainedTokenizerBase, owner)
    return None


def tokenizer_of(processor: TextProcessor) -> PreTrainedTokenizerBase:
    return cast(PreTrainedTokenizerBase, getattr(processor, "tokenizer", processor))
