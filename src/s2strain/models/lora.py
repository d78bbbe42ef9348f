"""LoRA adapters, with the rows of the tokens that must train beside them."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from ..config.model import ModelSettings
from ..errors import InputError, MissingLibraryError
from ..upstream.internals import gathered_for_editing
from .base import Model
from .kinds import Kind
from .token_layers import plain_layer, token_layers
from .token_rows import token_weights

try:
    import peft
except ImportError as error:
    raise MissingLibraryError("LoRA needs peft: pip install peft") from error


def new_adapter(model: Model, settings: ModelSettings, kind: Kind, tokens: Sequence[int]) -> nn.Module:
    assert settings.lora_r is not None
    config = peft.LoraConfig(
        task_type=kind.lora_task,
        target_modules=settings.lora_target_modules or "all-linear",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        lora_dropout=settings.lora_dropout,
    )
    return _with_tokens(model, config, tokens)


def load_adapter(model: Model, settings: ModelSettings, folder: Path, tokens: Sequence[int]) -> nn.Module:
    """It gains those of ``tokens`` that it lacks."""
    loaded = peft.PeftModel.from_pretrained(model, str(folder), is_trainable=True)
    config = loaded.active_peft_config
    rank = getattr(config, "r", None)
    if settings.lora_r not in (None, rank):
        raise InputError(f"lora_r is {settings.lora_r}, but the adapter in {folder} has rank {rank}. Drop that key.")
    own = _tokens_of(config)
    if own.issuperset(tokens) or not isinstance(config, peft.LoraConfig):
        return loaded
    trained = {name: weight for name, weight in loaded.state_dict().items() if _is_adapters(name)}
    with torch.no_grad():
        for layer in token_layers(loaded).values():
            cast(Tensor, plain_layer(layer).weight).copy_(cast(Tensor, layer.weight))
    widened = _with_tokens(cast(Model, loaded.unload()), copy.deepcopy(config), sorted({*own, *tokens}), kept=own)
    widened.load_state_dict(trained, strict=False)
    return widened


def _is_adapters(name: str) -> bool:
    return "lora_" in name or "modules_to_save" in name


def _tokens_of(config: peft.PeftConfig) -> set[int]:
    given = getattr(config, "trainable_token_indices", None) or []
    if isinstance(given, dict):
        return {token for tokens in given.values() for token in tokens}
    return set(given)


def _with_tokens(
    model: Model, config: peft.LoraConfig, tokens: Sequence[int], kept: frozenset[int] | set[int] = frozenset()
) -> nn.Module:
    """``kept`` are those of ``tokens`` that an adapter has trained already."""
    names = {id(module): name for name, module in model.named_modules()}
    layers = [names[id(model.get_input_embeddings())], names[id(model.get_output_embeddings())]]
    adapted = [*(config.modules_to_save or ()), *(config.target_modules or ())]
    is_adapted = [any(f".{layer}".endswith(f".{name}") for name in adapted) for layer in layers]
    config.trainable_token_indices = None
    weights = token_weights(model)
    if not tokens or all(is_adapted):
        return peft.get_peft_model(model, config)
    if len(weights) == 1 or model.config.tie_word_embeddings:
        layers = [] if any(is_adapted) else layers[:1]
        # PEFT believes Flan-T5's config, and gives both one row. A head needs its own scale more than embeddings do.
        fresh = [token for token in tokens if token not in kept]
        with gathered_for_editing(weights), torch.no_grad():
            weights[0][fresh] = weights[-1][fresh]
    else:
        layers = [layer for layer, is_whole in zip(layers, is_adapted, strict=True) if not is_whole]
    config.trainable_token_indices = {layer: list(tokens) for layer in layers} or None
    return peft.get_peft_model(model, config)
