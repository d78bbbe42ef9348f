"""One decoder step for all beams of all rows.

The beams of a row are the queries of one attention call. They share the row's cross-attention keys and values, and
its self-attention cache too: that holds every beam's token at every position, and a mask shows each beam its own
ancestors. So nothing large is repeated for the beams or reordered after a step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..models import Attention, LayeredAdapter
from .rows import Compaction

BLOCK = 16


class Decoder:
    """
    Args:
        encoded: The encoder's output, (rows, source, width).
        source_mask: True at its real positions.
        fixed_shapes: Attend over the whole length at every step, so that all steps are one graph.
    """

    def __init__(
        self,
        adapter: LayeredAdapter,
        encoded: Tensor,
        source_mask: Tensor,
        beams: int,
        max_length: int,
        fixed_shapes: bool,
    ) -> None:
        self._adapter, self._beams, self._max_length, self._fixed_shapes = adapter, beams, max_length, fixed_shapes
        self._cross = [
            [self._split(project(encoded)).contiguous() for project in (attention.key, attention.value)]
            for attention in (layer.cross_attention for layer in adapter.layers)
        ]
        like = self._cross[0][0]
        self._zero, self._blocked = like.new_zeros(()), like.new_full((), torch.finfo(like.dtype).min)
        self._source_bias = torch.where(source_mask, self._zero, self._blocked)[:, None, None, :]
        self._positions = adapter.position_table(max_length)
        self._distance_bias = adapter.distance_bias(max_length)
        self._slots = torch.arange(beams, device=like.device)
        self._steps = torch.arange(max_length, device=like.device)
        # For each beam and position, which beam's place in the cache holds its ancestor.
        self._lineage = torch.full((len(encoded), beams, max_length), -1, device=like.device)
        self.capacity = max_length if fixed_shapes else 0
        shape = (len(encoded), adapter.sizes.heads, self.capacity * beams, adapter.sizes.head_size)
        self._own = [[like.new_zeros(shape), like.new_zeros(shape)] for _ in adapter.layers]

    def next_capacity(self) -> int:
        # Growing by a share keeps the copying linear in the length.
        return min(self.capacity + max(BLOCK, self.capacity // 4), self._max_length)

    def grow(self) -> None:
        self.capacity = self.next_capacity()
        for pair in self._own:
            for side, old in enumerate(pair):
                pair[side] = old.new_empty(*old.shape[:2], self.capacity * self._beams, old.shape[3])
                pair[side][:, :, : old.shape[2]] = old

    def step(self, tokens: Tensor, index: int, position: Tensor) -> Tensor:
        """Logits, (rows, beams, vocabulary), after ``tokens``, (rows, beams).

        ``position`` is ``index`` as a tensor of one element: a graph that uses only the tensor serves every step.
        """
        adapter = self._adapter
        length = self._max_length if self._fixed_shapes else index + 1
        bias = self._self_bias(length, position)
        places = position * self._beams + self._slots
        hidden = adapter.embed(tokens, None if self._positions is None else self._positions.index_select(0, position))
        for layer, own, cross in zip(adapter.layers, self._own, self._cross, strict=True):
            attend_to_self = partial(self._attend_to_self, layer.self_attention, own, places, length, bias)
            attend_to_source = partial(self._attend, layer.cross_attention, cross, self._source_bias)
            hidden = self._block(hidden, layer.self_attention.norm, attend_to_self)
            hidden = self._block(hidden, layer.cross_attention.norm, attend_to_source)
            hidden = self._block(hidden, layer.feed_forward_norm, layer.feed_forward)
        logits = adapter.head(adapter.before_head(hidden))
        if (offset := adapter.logits_bias) is None:
            return logits
        return logits.add_(offset) if offset.dtype == logits.dtype else logits + offset

    def follow(self, parents: Tensor) -> None:
        """Each beam now continues the beam of its row that ``parents`` names."""
        self._lineage = self._lineage.gather(1, parents.unsqueeze(-1).expand_as(self._lineage))

    def compact(self, compaction: Compaction, source_width: int) -> None:
        self._own = [[compaction(tensor) for tensor in pair] for pair in self._own]
        self._cross = [[compaction(tensor)[:, :, :source_width] for tensor in pair] for pair in self._cross]
        self._source_bias = compaction(self._source_bias)[..., :source_width]
        self._lineage = compaction(self._lineage)

    def _block(self, hidden: Tensor, norm: Callable[[Tensor], Tensor], body: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = hidden + body(norm(hidden)) if self._adapter.norm_first else norm(hidden + body(hidden))
        return self._adapter.after_block(hidden)

    def _split(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], self._adapter.sizes.heads, -1).transpose(1, 2)

    def _attend(self, attention: Attention, cache: list[Tensor], bias: Tensor | None, hidden: Tensor) -> Tensor:
        queries = self._split(attention.query(hidden).contiguous())
        mixed = scaled_dot_product_attention(queries, cache[0], cache[1], attn_mask=bias, scale=attention.scale)
        return attention.output(mixed.transpose(1, 2).flatten(2))

    def _attend_to_self(
        self,
        attention: Attention,
        cache: list[Tensor],
        places: Tensor,
        length: int,
        bias: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        cache[0].index_copy_(2, places, self._split(attention.key(hidden)))
        cache[1].index_copy_(2, places, self._split(attention.value(hidden)))
        filled = cache if self._fixed_shapes else [tensor[:, :, : length * self._beams] for tensor in cache]
        return self._attend(attention, filled, bias, hidden)

    def _self_bias(self, length: int, position: Tensor) -> Tensor | None:
        bias = None
        if self._distance_bias is not None:
            distances = (position - self._steps[:length]).clamp(min=0)
            by_position = self._distance_bias.index_select(1, distances).to(self._zero.dtype)
            bias = by_position.unsqueeze(-1).expand(-1, -1, self._beams).reshape(1, self._adapter.sizes.heads, 1, -1)
        if self._beams == 1 and not self._fixed_shapes:
            return bias
        self._lineage = torch.where(self._steps == position, self._slots.unsqueeze(-1), self._lineage)
        ancestors = (self._lineage[:, :, :length, None] == self._slots).flatten(2).unsqueeze(1)
        return torch.where(ancestors, self._zero if bias is None else bias, self._blocked)
