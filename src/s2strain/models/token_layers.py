"""PEFT's layers that train single tokens' rows beside an adapter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from .wrappers import base_model, is_sharded

_SAVES_EMBEDDINGS = "saves_embeddings"


def is_token_layer(module: nn.Module) -> bool:
    return type(module).__name__ == "TrainableTokensWrapper"


def plain_layer(module: nn.Module) -> nn.Module:
    return cast(nn.Module, module.original_module) if is_token_layer(module) else module


def token_layers(model: nn.Module) -> dict[str, nn.Module]:
    if "peft" not in sys.modules:
        return {}
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_token_layer(module)}


def note_new_rows(model: nn.Module) -> None:
    """For an adapter of ours whose base model has new rows: it has them all, or else is saved with the embeddings."""
    has_rows = is_token_layer(base_model(model).get_input_embeddings())
    vars(model)[_SAVES_EMBEDDINGS] = not has_rows


def saves_embeddings(model: nn.Module) -> bool | None:
    """``None`` leaves it to PEFT."""
    return vars(model).get(_SAVES_EMBEDDINGS)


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
