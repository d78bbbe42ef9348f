"""A step through any model's own forward and cache, as ``generate`` would take it, but with rows that can leave."""

import copy
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, GenerationConfig

from ..models import NotApplicable
from ..models.base import Model
from ..types import Nested, Options
from ..upstream.internals import first_step, next_step
from .rows import Compaction
from .step_runner import BLOCK


def with_rows(value: Nested, rows: Tensor, size: int) -> Nested:
    """Some of the ``size`` rows of whatever ``generate`` carries from step to step. A cache is changed in place."""
    if isinstance(value, Tensor) and value.ndim and len(value) == size:
        return value.index_select(0, rows.to(value.device))
    if isinstance(value, Cache):
        value.reorder_cache(cast(torch.LongTensor, rows))
    elif isinstance(value, Mapping):
        value = copy.copy(value)
        for name in list(value):
            value[name] = with_rows(value[name], rows, size)
    elif type(value) in (tuple, list):
        return type(value)(with_rows(each, rows, size) for each in value)
    return value


def _is_by_row(value: Nested, size: int) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if type(value) in (tuple, list):
        return all(_is_by_row(each, size) for each in value)
    return not isinstance(value, Tensor) or not value.ndim or len(value) in (1, size)


def before_first_step(state: Options, rows: Tensor, size: int) -> dict[str, Nested]:
    """As ``with_rows``, for a state that may be needed again, and whose cache is still empty."""
    if not any(isinstance(value, Cache) for value in state.values()):
        raise NotApplicable("the model generates without one of transformers' caches")
    for name, value in state.items():
        # Patches of images come in one list for the batch, and their positions have an axis before the rows.
        if not _is_by_row(value, size) or (name == "position_ids" and getattr(value, "ndim", 0) > 2):
            raise NotApplicable(f"{name} does not have one entry for each row")
    whole = len(rows) == size and bool((rows == torch.arange(size, device=rows.device)).all())
    own = dict(state)
    for name, value in state.items():
        if isinstance(value, Cache):
            own[name] = copy.deepcopy(value)
        elif not whole:
            own[name] = with_rows(value, rows, size)
    return own


def beams_of(rows: np.ndarray, beams: int, device: torch.device) -> Tensor:
    return torch.from_numpy((rows[:, None] * beams + np.arange(beams)).ravel()).to(device)


class ForwardDecoder:
    """``prompts`` and ``state``, the rest of the forward's arguments, have one row for each beam."""

    # Dropping a row copies the whole cache.
    idle_share = 0.1

    def __init__(self, model: Model, config: GenerationConfig, prompts: Tensor, state: Options, beams: int) -> None:
        self._model = model
        self._config = config
        self._prompts = prompts
        self._beams = beams
        self._state = dict(state)
        self._size = len(prompts)
        mask = state.get("attention_mask")
        source = prompts if mask is None else mask
        self.held_tokens = len(prompts) // beams * source.shape[-1]

    def prepare(self, index: int) -> None:
        self._length = index + 1

    def step(self, history: Tensor, position: Tensor) -> Tensor:
        if self._length == self._prompts.shape[1]:
            logits, self._state = first_step(self._model, self._prompts, self._config, self._state)
        else:
            logits, self._state = next_step(self._model, history.flatten(0, 1)[:, : self._length], self._state)
        return logits.to(history.device).unflatten(0, (-1, self._beams))

    def growth(self, index: int) -> int | None:
        generated = index + 1 - self._prompts.shape[1]
        return generated + BLOCK if generated % BLOCK == 0 else None

    def follow(self, parents: Tensor) -> None:
        rows = (parents + torch.arange(0, self._size, self._beams, device=parents.device).unsqueeze(1)).flatten()
        for value in self._state.values():
            # A row's beams have the same source, so its keys and values can stay where they are.
            if isinstance(value, EncoderDecoderCache):
                value = value.self_attention_cache
            if isinstance(value, Cache):
                value.reorder_cache(cast(torch.LongTensor, rows))

    def compact(self, compaction: Compaction) -> None:
        rows = beams_of(compaction.kept, self._beams, self._prompts.device)
        self._state = with_rows(self._state, rows, self._size)
        self._size = len(rows)
