"""Weights that transformers saves under other names, or in other shapes, than a model has them in memory.

That is so for most multimodal models and mixtures of experts. ``from_pretrained`` converts them back, but the trainer
loads a checkpoint by name, and so would leave them as they were.
"""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..upstream import patches


def load_renamed(model: nn.Module, folder: Path, missing: list[str]) -> list[str]:
    """Loads those of the ``missing`` weights that ``folder`` has in another form, and returns them."""
    known = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    plain = next(known, type(model))
    if not (isinstance(model, PreTrainedModel) and issubclass(plain, PreTrainedModel)):
        return []
    own = model.state_dict()
    types = {own[name].dtype for name in missing if own[name].is_floating_point()}
    dtype = types.pop() if len(types) == 1 else torch.float32
    with torch.random.fork_rng([]), patches.without_progress_bars():
        loaded = plain.from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype=dtype, output_loading_info=True
        )
    twin, report = cast(tuple[nn.Module, dict[str, Collection[str]]], loaded)
    stored = twin.state_dict()
    found = [name for name in missing if name in stored and name not in report["missing_keys"]]
    model.load_state_dict({name: stored[name] for name in found}, strict=False)
    return found
