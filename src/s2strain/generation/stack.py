"""A decoder's layers, for one batch. What attention sees is left to the caller, who holds the cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.layered import Attention, FeedForward, LayeredAdapter
from .fused import FusedLinear, TensorFunction, WeightBudget, fused_activation, fused_norm

Attend = Callable[[int, float, Tensor, Tensor], Tensor]
"""(layer, scale, queries, keys and values) -> the mixed values, all as (rows, heads, tokens, head size).

The keys' heads come first and the values' follow, so that one operator stores both. For the source there are none.
"""


class _Block(NamedTuple):
    norm: TensorFunction
    enter: FusedLinear
    leave: FusedLinear


class _Attention(NamedTuple):
    block: _Block
    scale: float
    rotates: bool
    head_norms: list[TensorFunction]

    @classmethod
    def of(cls, attention: Attention, to_source: bool, room: WeightBudget) -> "_Attention":
        projections = [attention.query]
        if not to_source:
            projections += [attention.key, attention.value]
        block = _Block(
            fused_norm(attention.norm), FusedLinear(projections, room), FusedLinear([attention.output], room)
        )
        return cls(block, attention.scale, attention.rotates, list(map(fused_norm, attention.head_norms)))


class _FeedForward(NamedTuple):
    block: _Block
    activation: TensorFunction
    gated: bool
    down_type: torch.dtype | None

    @classmethod
    def of(cls, layer: FeedForward, room: WeightBudget) -> "_FeedForward":
        block = _Block(fused_norm(layer.norm), FusedLinear(layer.up, room), FusedLinear([layer.down], room))
        return cls(block, fused_activation(layer.activation), len(layer.up) > 1, layer.down_type)


class DecoderStack:
    """Make it anew for each batch, under the autocast that it will run in: a subclass may change weights between them.

    Args:
        room: Bytes for fused weights. Layers that no longer fit use the model's own.
    """

    def __init__(self, adapter: LayeredAdapter, room: int) -> None:
        self.adapter = adapter
        spare = WeightBudget(room)
        self._layers = [
            (
                _Attention.of(own, False, spare),
                None if cross is None else _Attention.of(cross, True, spare),
                _FeedForward.of(feed_forward, spare),
            )
            for own, cross, feed_forward in adapter.layers
        ]
        self._head = FusedLinear([adapter.head], spare)
        self._logits_bias = adapter.logits_bias
        self.copied = room - spare.left
        self._final_norm = None if adapter.final_norm is None else fused_norm(adapter.final_norm)
        self._autocast = torch.is_autocast_enabled(adapter.model.device.type)
        self._heads = adapter.sizes.heads
        self._head_size = adapter.sizes.head_size

    def __call__(
        self, embedded: Tensor, attend: Attend, attend_to_source: Attend | None = None, rotation: Tensor | None = None
    ) -> Tensor:
        """From (rows, tokens, width), which is overwritten, to the last layer's output.

        ``rotation`` holds rows of the adapter's ``rotations``, (rows, tokens, 2, head size).
        """
        hidden = embedded.flatten(0, 1)
        tokens = embedded.shape[1]
        for number, (own, cross, feed_forward) in enumerate(self._layers):
            hidden = self._attention(own, number, hidden, tokens, attend, rotation)
            if cross is not None and attend_to_source is not None:
                hidden = self._attention(cross, number, hidden, tokens, attend_to_source, None)
            hidden = self._feed_forward(feed_forward, hidden)
        return hidden.view(embedded.shape)

    def before_head(self, hidden: Tensor) -> Tensor:
        if self._final_norm is not None:
            hidden = self._final_norm(hidden)
        return self.adapter.before_head(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(self.before_head(hidden.flatten(0, 1)))
        offset = self._logits_bias
        if offset is not None and offset.dtype == logits.dtype:
            logits.add_(offset)
        elif offset is not None:
            logits = logits + offset
        return logits.unflatten(0, hidden.shape[:2])

    def _enter(self, block: _Block, hidden: Tensor) -> Tensor:
        if self.adapter.norm_first:
            hidden = block.norm(hidden)
        return block.enter(hidden)

    def _leave(self, block: _Block, hidden: Tensor, inner: Tensor) -> Tensor:
        hidden = block.leave.add_to(hidden, inner)
        if not self.adapter.norm_first:
            hidden = block.norm(hidden)
        return self.adapter.after_block(hidden)

    def _attention(
        self, attention: _Attention, layer: int, hidden: Tensor, tokens: int, attend: Attend, rotation: Tensor | None
    ) -> Tensor:
        projected = self._enter(attention.block, hidden).contiguous()
        heads = projected.view(len(hidden) // tokens, tokens, -1, self._head_size)
        values_start = (self._heads + heads.shape[2]) // 2
        queries_and_keys = slice(self._heads), slice(self._heads, values_start)
        for side, norm in zip(queries_and_keys, attention.head_norms, strict=False):
            part = heads[:, :, side]
            part.copy_(norm(part))
        if attention.rotates and rotation is not None:
            turned = heads[:, :, :values_start]
            rolled = turned.roll(self._head_size // 2, -1)
            turned.mul_(rotation[:, :, :1]).addcmul_(rolled, rotation[:, :, 1:])
        heads = heads.transpose(1, 2)
        mixed = attend(layer, attention.scale, heads[:, : self._heads], heads[:, self._heads :])
        return self._leave(attention.block, hidden, mixed.transpose(1, 2).reshape(len(hidden), -1))

    def _feed_forward(self, layer: _FeedForward, hidden: Tensor) -> Tensor:
        inner = self._enter(layer.block, hidden)
        if layer.gated:
            gate, linear = inner.chunk(2, 1)
            inner = layer.activation(gate).mul_(linear)
        else:
            inner = layer.activation(inner)
        if layer.down_type is not None and not self._autocast:
            inner = inner.to(layer.down_type)
        return self._leave(layer.block, hidden, inner)
