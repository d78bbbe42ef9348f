"""One step of an encoder-decoder's decoder. A row's beams are the queries of one attention call, and share its keys."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..models import Attention, LayeredAdapter
from .cache import BeamCache
from .rows import Compaction, real_widths


class Decoder(Protocol):
    """What the search drives. ``index`` is the place in ``history`` of the last token that is known."""

    held_tokens: int
    """Of sources or prompts, whose keys and values stay allocated while any row runs."""
    idle_share: float
    """Finished rows stay in the batch until they are this share of it, where dropping them is not cheap."""

    def step(self, history: Tensor, index: int, position: Tensor) -> Tensor:
        """Logits, (rows, beams, vocabulary), after ``history``, (rows, beams, length).

        ``position`` is ``index`` as a tensor of one element: a graph that uses only the tensor serves every step.
        """

    def growth(self, index: int) -> int | None:
        """If that step takes more memory, for how many generated tokens."""

    def follow(self, parents: Tensor) -> None:
        """Each beam now continues the beam of its row that ``parents`` names."""

    def compact(self, compaction: Compaction) -> None: ...


def split_heads(projected: Tensor, head_size: int) -> Tensor:
    """From (rows, tokens, width) to (rows, heads, tokens, head size)."""
    return projected.unflatten(2, (-1, head_size)).transpose(1, 2)


class CrossDecoder:
    """
    Args:
        encoded: The encoder's output, (rows, source, width).
        source_mask: True at its real positions; ``None`` if all are.
        prompts: Each row's first tokens, of which all but the last are read at once.
    """

    idle_share = 0.0

    def __init__(
        self,
        adapter: LayeredAdapter,
        encoded: Tensor,
        source_mask: Tensor | None,
        prompts: Tensor,
        beams: int,
        max_length: int,
        fixed_shapes: bool = False,
    ) -> None:
        self._adapter, self._beams = adapter, beams
        self._split = partial(split_heads, head_size=adapter.sizes.head_size)
        self._widths = None if source_mask is None or fixed_shapes else real_widths(source_mask)
        if source_mask is not None and self._widths is not None:
            encoded, source_mask = encoded[:, : self._widths.max()], source_mask[:, : self._widths.max()]
        self.held_tokens = encoded.shape[0] * encoded.shape[1]
        self._cross = [
            [self._split(project(encoded)).contiguous() for project in (attention.key, attention.value)]
            for attention in (layer.cross_attention for layer in adapter.layers)
            if attention is not None
        ]
        like = self._cross[0][0]
        self._zero, self._blocked = like.new_zeros(()), like.new_full((), torch.finfo(like.dtype).min)
        self._source_bias = None
        if source_mask is not None:
            self._source_bias = torch.where(source_mask, self._zero, self._blocked)[:, None, None, :]
        self._positions = adapter.position_table(max_length)
        self._distance_bias = adapter.distance_bias(max_length)
        self._cache = BeamCache(adapter, like, beams, max_length, fixed_shapes)
        for index in range(prompts.shape[1] - 1):
            self._read(prompts[:, index, None].expand(-1, beams), index, self._cache.steps[index : index + 1])

    def step(self, history: Tensor, index: int, position: Tensor) -> Tensor:
        return self._adapter.logits(self._read(history.index_select(2, position).squeeze(2), index, position))

    def growth(self, index: int) -> int | None:
        return self._cache.growth(index)

    def follow(self, parents: Tensor) -> None:
        self._cache.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        self._cache.compact(compaction)
        width = None
        if self._widths is not None and self._source_bias is not None:
            self._widths = self._widths[compaction.kept]
            width = self._widths.max()
            self._source_bias = compaction(self._source_bias)[..., :width]
        self._cross = [[compaction(tensor)[:, :, :width] for tensor in pair] for pair in self._cross]

    def _read(self, tokens: Tensor, index: int, position: Tensor) -> Tensor:
        adapter = self._adapter
        bias = self._self_bias(self._cache.begin_step(index, position), position)
        hidden = adapter.embed(tokens, None if self._positions is None else self._positions.index_select(0, position))
        for number, (layer, cross) in enumerate(zip(adapter.layers, self._cross, strict=True)):
            assert layer.cross_attention is not None
            attend_to_self = partial(self._attend_to_self, layer.self_attention, number, bias)
            attend_to_source = partial(self._attend, layer.cross_attention, cross, self._source_bias)
            hidden = self._block(hidden, layer.self_attention.norm, attend_to_self)
            hidden = self._block(hidden, layer.cross_attention.norm, attend_to_source)
            hidden = self._block(hidden, layer.feed_forward_norm, layer.feed_forward)
        return hidden

    def _block(self, hidden: Tensor, norm: Callable[[Tensor], Tensor], body: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = hidden + body(norm(hidden)) if self._adapter.norm_first else norm(hidden + body(hidden))
        return self._adapter.after_block(hidden)

    def _attend(self, attention: Attention, cache: list[Tensor], bias: Tensor | None, hidden: Tensor) -> Tensor:
        queries = self._split(attention.query(hidden).contiguous())
        mixed = scaled_dot_product_attention(queries, cache[0], cache[1], attn_mask=bias, scale=attention.scale)
        return attention.output(mixed.transpose(1, 2).flatten(2))

    def _attend_to_self(self, attention: Attention, layer: int, bias: Tensor | None, hidden: Tensor) -> Tensor:
        cache = self._cache.write(layer, self._split(attention.key(hidden)), self._split(attention.value(hidden)))
        return self._attend(attention, cache, bias, hidden)

    def _self_bias(self, ancestors: Tensor | None, position: Tensor) -> Tensor | None:
        bias = None
        if self._distance_bias is not None:
            distances = (position - self._cache.steps[: self._cache.length]).clamp(min=0)
            by_position = self._distance_bias.index_select(1, distances).to(self._zero.dtype)
            bias = by_position.unsqueeze(-1).expand(-1, -1, self._beams).reshape(1, self._adapter.sizes.heads, 1, -1)
        if ancestors is None:
            return bias
        return torch.where(ancestors, self._zero if bias is None else bias, self._blocked)
