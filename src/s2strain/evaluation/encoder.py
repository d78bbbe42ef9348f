"""Run the encoder once for both generation and loss."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .. import _compat
from ..decoding.rows import real_widths
from .settings import is_whisper

_WITHOUT_EFFECT = ("return_dict", "use_cache", "labels", "num_items_in_batch")


def encode(model: Any, ids: Tensor, mask: Tensor, batch_size: int, trim: bool) -> Tensor:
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


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first is second


def remembering_encoder(model: Any) -> AbstractContextManager[None]:
    """Within the block, a call of the encoder with the same inputs as the last one returns its result again.

    Comparing the inputs makes this safe under any ``forward``, ``generate`` or ``compute_loss`` of the user's.
    """
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return nullcontext()
    encoder = model.get_encoder()
    names = list(inspect.signature(encoder.forward).parameters)
    ignored = (*_WITHOUT_EFFECT, *(["attention_mask"] if is_whisper(model) else []))
    last: list[tuple[dict[str, Any], ModelOutput]] = []

    def remembering(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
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

    return _compat.intercept_call(encoder, remembering)
