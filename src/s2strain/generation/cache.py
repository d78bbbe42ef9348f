"""Self-attention's keys and values for all beams of all rows.

A row's cache holds every beam's token at every position, and a mask shows each beam its own ancestors. So nothing
large is repeated for the beams or reordered after a step.
"""

import torch
from torch import Tensor

from ..models import LayeredAdapter
from .rows import Compaction

BLOCK = 16


def next_capacity(capacity: int, max_length: int) -> int:
    # Growing by a share keeps the copying linear in the length.
    return min(capacity + max(BLOCK, capacity // 4), max_length)


class BeamCache:
    """
    Args:
        like: Has the cache's device and type, and one row for each of its rows.
        fixed_shapes: Attend over the whole length at every step, so that all steps are one graph.
        shared: Places before the first position, for a prompt that all of a row's beams see.
    """

    def __init__(
        self, adapter: LayeredAdapter, like: Tensor, beams: int, max_length: int, fixed_shapes: bool, shared: int = 0
    ) -> None:
        self._beams, self._max_length, self._fixed_shapes, self._shared = beams, max_length, fixed_shapes, shared
        self._slots = torch.arange(beams, device=like.device)
        self.steps = torch.arange(max_length, device=like.device)
        # For each beam and position, which beam's place in the cache holds its ancestor.
        self._lineage = torch.full((len(like), beams, max_length), -1, device=like.device)
        self.capacity = max_length if fixed_shapes else next_capacity(0, max_length)
        sizes = adapter.sizes
        shape = (len(like), sizes.key_heads or sizes.heads, shared + self.capacity * beams, sizes.head_size)
        self.layers = [[like.new_zeros(shape), like.new_zeros(shape)] for _ in adapter.layers]

    def growth(self, index: int) -> int | None:
        """The capacity that the step at ``index`` will grow to, if it must grow."""
        return next_capacity(self.capacity, self._max_length) if index == self.capacity else None

    def begin_step(self, index: int, position: Tensor) -> Tensor | None:
        """Which places each beam may see, (rows, 1, beams, places) without the shared ones; ``None`` for all."""
        if (capacity := self.growth(index)) is not None:
            self._grow(capacity)
        self.length = self._max_length if self._fixed_shapes else index + 1
        self._places = position * self._beams + (self._slots + self._shared if self._shared else self._slots)
        if self._beams == 1 and not self._fixed_shapes:
            return None
        self._lineage = torch.where(self.steps == position, self._slots.unsqueeze(-1), self._lineage)
        return (self._lineage[:, :, : self.length, None] == self._slots).flatten(2).unsqueeze(1)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Add this step's, (rows, heads, beams, head size). Returns the layer's keys and values so far."""
        pair = self.layers[layer]
        pair[0].index_copy_(2, self._places, keys)
        pair[1].index_copy_(2, self._places, values)
        return pair if self._fixed_shapes else [each[:, :, : self._shared + self.length * self._beams] for each in pair]

    def follow(self, parents: Tensor) -> None:
        self._lineage = self._lineage.gather(1, parents.unsqueeze(-1).expand_as(self._lineage))

    def compact(self, compaction: Compaction) -> None:
        self.layers = [[compaction(tensor) for tensor in pair] for pair in self.layers]
        self._lineage = compaction(self._lineage)

    def _grow(self, capacity: int) -> None:
        self.capacity = capacity
        for pair in self.layers:
            for side, old in enumerate(pair):
                pair[side] = old.new_empty(*old.shape[:2], self._shared + capacity * self._beams, old.shape[3])
                pair[side][:, :, : old.shape[2]] = old
