"""Attention over packed tokens: each row sees itself alone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..models.layered import Attention
from .dropout import dropout
from .plan import AttentionPlan


@dataclass(frozen=True)
class PackedAttention:
    """
    Args:
        masks: What each group adds to its scores. ``None`` stands for a causal mask.
        rotations: For each token, as ``Llama.rotations`` has them.
    """

    plan: AttentionPlan
    masks: list[Tensor | None]
    rotations: Tensor | None = None

    @classmethod
    def of(
        cls, plan: AttentionPlan, is_causal: bool, like: Tensor, bias: Tensor | None, rotations: Tensor | None = None
    ) -> "PackedAttention":
        """``bias`` is (1, heads, length, length)."""
        masks: list[Tensor | None] = []
        real_keys = plan.real_keys.split([group.rows * group.keys for group in plan.groups])
        for group, real in zip(plan.groups, real_keys, strict=True):
            # Padding lies at a row's end, where a causal mask hides it too.
            if is_causal and bias is None:
                masks.append(None)
                continue
            if is_causal:
                mask = _causal_mask(group.keys, like)
            else:
                mask = torch.where(real.view(group.rows, 1, 1, group.keys), like.new_zeros(()), -torch.inf)
            masks.append(mask if bias is None else mask + bias[:, :, : group.queries, : group.keys])
        return cls(plan, masks, rotations)

    def __call__(self, layer: Attention, hidden: Tensor, memory: Tensor | None = None) -> Tensor:
        """Both are (tokens, width)."""
        plan = self.plan
        source = hidden if memory is None else memory
        query = layer.query(hidden).unflatten(-1, (-1, layer.head_size))
        key = layer.key(source).unflatten(-1, (-1, layer.head_size))
        value = layer.value(source).unflatten(-1, (-1, layer.head_size))
        if layer.head_norms:
            query = layer.head_norms[0](query)
            key = layer.head_norms[1](key)
        if layer.rotates and self.rotations is not None:
            query = _rotated(query, self.rotations)
            key = _rotated(key, self.rotations)
        query_counts = [group.rows * group.queries for group in plan.groups]
        key_counts = [group.rows * group.keys for group in plan.groups]
        queries = _parts(query.index_select(0, plan.query_slots), query_counts)
        keys = _parts(key.index_select(0, plan.key_slots), key_counts)
        values = _parts(value.index_select(0, plan.key_slots), key_counts)
        outputs = []
        for group, mask, *parts in zip(plan.groups, self.masks, queries, keys, values, strict=True):
            by_head = [part.unflatten(0, (group.rows, -1)).transpose(1, 2) for part in parts]
            outputs.append(_attend(layer, mask, *by_head).transpose(1, 2).reshape(group.rows * group.queries, -1))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return layer.output(joined.index_select(0, plan.real_queries))


def _parts(slots: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
    return (slots,) if len(counts) == 1 else slots.split(counts)


def _causal_mask(length: int, like: Tensor) -> Tensor:
    return like.new_full((length, length), -torch.inf).triu(1)


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    return heads * rotations[:, None, 0] + heads.roll(heads.shape[-1] // 2, -1) * rotations[:, None, 1]


def _attend(layer: Attention, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    sharing = query.shape[1] // key.shape[1]
    if sharing > 1:
        key = key.repeat_interleave(sharing, 1)
        value = value.repeat_interleave(sharing, 1)
    if query.device.type != "cpu" or not layer.weight_dropout:
        given = None if mask is None else mask.to(query.dtype)
        return nn.functional.scaled_dot_product_attention(
            query, key, value, given, layer.weight_dropout, is_causal=mask is None, scale=layer.scale
        )
    # A CPU has no fused kernel with dropout, and would take torch's slow draws.
    scores = (query if layer.scale == 1 else query * layer.scale) @ key.transpose(-1, -2)
    scores = scores + (_causal_mask(key.shape[2], scores) if mask is None else mask)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    return dropout(weights, layer.weight_dropout) @ value
