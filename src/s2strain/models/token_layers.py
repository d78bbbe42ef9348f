"""PEFT's layers that train single tokens' rows beside an adapter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from .wrappers import base_model, is_sharded

_HAS_ALL = "has_all_new_rows"


def is_token_layer(module: nn.Module) -> bool:
    return type(module).__name__ == "TrainableTokensWrapper"


def plain_layer(module: nn.Module) -> nn.Module:
    return cast(nn.Module, module.original_module) if is_token_layer(module) else module


def token_layers(model: nn.Module) -> dict[str, nn.Module]:
    if "peft" not in sys.modules:
        return {}
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_token_layer(module)}


def note_all_new_rows(model: nn.Module) -> None:
    """Says that this adapter has every row that its base model lacks. A script's may not."""
    vars(model)[_HAS_ALL] = True


def has_all_new_rows(model: nn.Module) -> bool:
    return _HAS_ALL in vars(model)


@contextmanager
def without_token_layers(model: nn.Module) -> Iterator[None]:
    """Within the block their rows are in the plain weights. The layers copy the whole matrix at every call."""
    base = base_model(model)
    layers = token_layers(base)
    if not layers or is_sharded(model):
        yield
        return
    weights = {id(plain_layer(layer).weight): layer for layer in layers.values()}
    plain = [(cast(Tensor, plain_layer(layer).weight), layer) for layer in weights.values()]
    originals = [weight.data for weight, _ in plain]
    try:
        with torch.no_grad():
            for weight, layer in plain:
                weight.data = cast(Tensor, layer.weight).detach()
        for name, layer in layers.items():
            base.set_submodule(name, plain_layer(layer))
        yield
    finally:
        for (weight, _), original in zip(plain, originals, strict=True):
            weight.data = original
        for name, layer in layers.items():
            base.set_submodule(name, layer)
