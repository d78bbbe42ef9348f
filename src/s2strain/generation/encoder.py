"""Run the encoder once for both generation and loss."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..models import ModelAdapter
from ..models.base import Model
from ..types import Options
from ..upstream.patches import intercepting_calls
from .rows import real_widths

_WITHOUT_EFFECT = ("return_dict", "use_cache", "labels", "num_items_in_batch")


def encode(model: Model, ids: Tensor, mask: Tensor, batch_size: int, trim: bool) -> Tensor:
    """``batch_size`` rows at a time, each part only as wide as its longest row."""

    def run(rows: slice, width: int) -> Tensor:
        part = {"input_ids": ids[rows, :width].contiguous(), "attention_mask": mask[rows, :width]}
        return model.get_encoder()(**part, return_dict=True).last_hidden_state

    if not trim:
        return run(slice(None), ids.shape[1])
    widths, encoded = real_widths(mask.bool()), None
    for start in range(0, len(ids), batch_size):
        rows = slice(start, start + batch_size)
        part = run(rows, int(widths[rows].max()))
        encoded = part.new_zeros(*ids.shape, part.shape[2]) if encoded is None else encoded
        encoded[rows, : part.shape[1]] = part
    assert encoded is not None
    return encoded


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first is second


def remembering_encoder(adapter: ModelAdapter) -> AbstractContextManager[None]:
    """Within the block, a call of the encoder with the same inputs as the last one returns its result again.

    Comparing the inputs makes this safe under any ``forward``, ``generate`` or ``compute_loss`` of the user's.
    """
    if not adapter.is_encoder_decoder:
        return nullcontext()
    encoder = adapter.model.get_encoder()
    names = list(inspect.signature(encoder.forward).parameters)
    ignored = (*_WITHOUT_EFFECT, *adapter.encoder_ignores)
    last: list[tuple[Options, ModelOutput]] = []

    def remembering(call: Callable[..., object]) -> Callable[..., object]:
        def run(*args: object, **kwargs: object) -> object:
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            key = {name: value for name, value in given.items() if name not in ignored}
            key = {name: value for name, value in key.items() if value is not None and value is not False}
            if encoder.training or given.get("return_dict") is False:
                return call(*args, **kwargs)
            if not (
                last and key.keys() == last[0][0].keys() and all(_same(key[name], last[0][0][name]) for name in key)
            ):
                output = call(*args, **kwargs)
                if not isinstance(output, ModelOutput):
                    return output
                last[:] = [(key, output)]
            # Beam search replaces the tensors in what it gets.
            return copy.copy(last[0][1])

        return run

    return intercepting_calls(encoder, remembering)
