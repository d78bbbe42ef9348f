"""Questions about a model that several packages ask."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from . import _compat

# Their hooks and wrappers leave a model's arithmetic alone at evaluation, or live in the modules that we call.
_UPSTREAM = ("transformers.", "torch.", "peft.", "accelerate.")


def unwrap(model: Any) -> Any:
    """The model without DDP, DataParallel or ``torch.compile`` around it."""
    return _compat.without_compile(extract_model_from_parallel(_compat.without_compile(model)))


def base_model(model: Any) -> Any:
    """The transformers model inside any wrapper, PEFT's included."""
    model = unwrap(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def can_generate(model: Any) -> bool:
    model = base_model(model)
    return hasattr(model, "can_generate") and model.can_generate()


def is_decoder_only(model: Any) -> bool:
    return can_generate(model) and not base_model(model).config.is_encoder_decoder


def is_sharded(model: nn.Module) -> bool:
    """Whether each forward needs every rank, as under FSDP and ZeRO-3."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()) or any(
        _compat.is_zero3_parameter(parameter) for parameter in model.parameters()
    )


def learns_prompts(model: Any) -> bool:
    """Whether a PEFT wrapper adds virtual tokens, which only its own ``forward`` knows about."""
    return bool(getattr(getattr(unwrap(model), "active_peft_config", None), "is_prompt_learning", False))


def _is_upstream(function: Any) -> bool:
    return (getattr(_compat.innermost_function(function), "__module__", None) or "").startswith(_UPSTREAM)


def is_overridden(module: Any, method: str) -> bool:
    """Whether the user replaced a method, in a subclass or on the object."""
    return hasattr(module, method) and not _is_upstream(getattr(module, method))


def has_user_hooks(module: nn.Module) -> bool:
    return not all(_is_upstream(hook) for hook in _compat.forward_hooks(module))


def position_limit(model: Any) -> int | None:
    """The longest sequence that the decoder has position embeddings for."""
    config = base_model(model).config
    config = getattr(config, "decoder", None) or config
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)


def pad_token_id(model: Any, tokenizer: Any) -> int | None:
    model = base_model(model)
    owners = (tokenizer, getattr(model, "generation_config", None), getattr(model, "config", None))
    for name in ("pad_token_id", "eos_token_id"):
        for owner in owners:
            if (token := getattr(owner, name, None)) is not None:
                return token[0] if isinstance(token, list) else token
    return None


def in_precision_of(model: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Audio and image features come as float32, which a model in half precision rejects."""
    features = [name for name in ("input_features", "input_values", "pixel_values") if inputs.get(name) is not None]
    if not features or (dtype := getattr(base_model(model), "dtype", None)) is None:
        return inputs
    return {**inputs, **{name: inputs[name].to(dtype) for name in features}}


def find_tokenizer(*owners: Any) -> Any:
    """The first tokenizer among tokenizers, processors and collators, or ``None``."""
    for owner in owners:
        owner = getattr(owner, "processor", owner)
        owner = getattr(owner, "tokenizer", owner)
        if hasattr(owner, "batch_decode"):
            return owner
    return None
