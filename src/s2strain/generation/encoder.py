"""Run the encoder once for both generation and loss."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from ..batching.collate import count_rows
from ..logs import LogOnce
from ..models import ModelAdapter
from ..models.base import Model
from ..types import Options
from ..upstream.hooks import Feature, missing_hook
from ..upstream.patches import intercepting_calls, replacing_forward
from .forward import with_rows
from .rows import in_parts, real_widths

_WITHOUT_EFFECT = ("return_dict", "use_cache", "labels", "num_items_in_batch")


def encode(model: Model, ids: Tensor, mask: Tensor, batch_size: int, trim: bool) -> Tensor:
    """Up to ``batch_size`` rows at a time, each part only as wide as its longest row."""

    def run(rows: slice | Tensor, width: int) -> Tensor:
        part = {"input_ids": ids[rows, :width].contiguous(), "attention_mask": mask[rows, :width]}
        return model.get_encoder()(**part, return_dict=True).last_hidden_state

    if not trim:
        return run(slice(None), ids.shape[1])
    widths = real_widths(mask.bool())
    encoded = None
    for chosen in in_parts(np.arange(len(ids)), batch_size, ids.device, widths):
        rows = torch.from_numpy(chosen).to(ids.device)
        part = run(rows, int(widths[chosen].max()))
        if encoded is None:
            encoded = part.new_zeros(*ids.shape, part.shape[2])
        encoded[rows, : part.shape[1]] = part
    assert encoded is not None
    return encoded


def encoding_audio_by_row(model: Model) -> AbstractContextManager[None]:
    """On a CPU, one row of sound fills the products, and a batch's activations would fall out of the cache."""
    encoder = model.get_encoder()
    forward = encoder.forward

    def by_row(input_features: Tensor, *_: object, **__: object) -> BaseModelOutput:
        states = [forward(row, return_dict=True).last_hidden_state for row in input_features.split(1)]
        return BaseModelOutput(last_hidden_state=cast(torch.FloatTensor, torch.cat(states)))

    return replacing_forward(encoder, by_row)


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first is second


def _own_copy(output: ModelOutput) -> ModelOutput:
    """Beam search replaces the tensors in what it gets, and some decoders add to them in place."""
    output = copy.copy(output)
    for name in [name for name, value in output.items() if isinstance(value, Tensor)]:
        output[name] = output[name].clone()
    return output


class EncoderMemory:
    """While it is ``remembering``, an encoder's call with the inputs of the last one returns that one's result.

    Comparing the inputs makes this safe under any ``forward``, ``generate`` or ``compute_loss`` of the user's.
    """

    def __init__(self, adapter: ModelAdapter) -> None:
        self._adapter = adapter
        self._last: tuple[Options, ModelOutput] | None = None
        self._last_had_autocast = False
        self.rows: Tensor | None = None
        """Which rows of the last call the next ones may be for, if not all."""
        self.keeps = False
        """The last call stays the remembered one, whatever other inputs come."""

    def remembering(self, log_once: LogOnce) -> AbstractContextManager[None]:
        if not self._adapter.is_encoder_decoder:
            return nullcontext()
        missing = missing_hook(Feature.SHARED_ENCODER)
        if missing is not None:
            log_once.info(f"The encoder runs again for the loss: {missing}.")
            return nullcontext()
        encoder = self._adapter.model.get_encoder()
        names = list(inspect.signature(encoder.forward).parameters)

        def wrap(call: Callable[..., object]) -> Callable[..., object]:
            def run(*args: object, **kwargs: object) -> object:
                given = {**dict(zip(names, args, strict=False)), **kwargs}
                if encoder.training or given.get("return_dict") is False:
                    return call(*args, **kwargs)
                return self._result(given, lambda: call(*args, **kwargs))

            return run

        return intercepting_calls(encoder, wrap)

    def _result(self, given: Options, encode: Callable[[], object]) -> object:
        ignored = (*_WITHOUT_EFFECT, *self._adapter.encoder_ignores)
        key = {name: value for name, value in given.items() if name not in ignored}
        key = {name: value for name, value in key.items() if value is not None and value is not False}
        devices = {value.device.type for value in key.values() if isinstance(value, Tensor)}
        has_autocast = any(map(torch.is_autocast_enabled, devices))
        # Whisper detects the language under autocast, and then encodes without it.
        is_too_coarse = self._last_had_autocast and not has_autocast
        if self._last is not None and not is_too_coarse:
            known, output = self._last
            if self.rows is not None:
                known, output = with_rows(self._last, self.rows, count_rows(known))
            if key.keys() == known.keys() and all(_same(key[name], known[name]) for name in key):
                return _own_copy(output)
        fresh = encode()
        if isinstance(fresh, ModelOutput) and not self.keeps:
            self._last = key, _own_copy(fresh)
            self._last_had_autocast = has_autocast
        return fresh
