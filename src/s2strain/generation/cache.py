"""Self-attention's keys and values for all beams of all rows.

A row's cache holds every beam's token at every position, and a mask shows each beam its own ancestors. So nothing
large is repeated for the beams or reordered after a step.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..models import LayeredAdapter
from .rows import Compaction
from .step_runner import StepRunner, aligned


class BeamCache:
    """
    Args:
        like: Has the cache's device and type.
        prompt: (rows, places) before the first position, true where they hold a prompt, which all beams see.
        length: The most positions that will be written.
    """

    def __init__(
        self, adapter: LayeredAdapter, like: Tensor, prompt: Tensor, beams: int, length: int, runner: StepRunner
    ) -> None:
        rows, self._prompt_places = prompt.shape
        self._beams = beams
        self._runner = runner
        self._limit = length
        self._first_places = self._prompt_places + torch.arange(beams, device=like.device)
        # CUDA's autocast takes `log` in float32, and each layer would cast such a mask at each step.
        self._own = torch.eye(beams, device=like.device).log().to(like.dtype)
        self._capacity = self._grown(0)
        self.length = self._capacity
        places = self._places_for(self._capacity)
        shape = (rows, 2 * adapter.sizes.key_heads, places, adapter.sizes.head_size)
        self.layers = [like.new_zeros(shape) for _ in adapter.layers]
        seen = pad(prompt.to(like.dtype), (0, aligned(places) - self._prompt_places))
        self._mask = seen.log().to(like.dtype).unsqueeze(1).repeat(1, beams, 1)

    def growth(self, index: int) -> int | None:
        """The capacity that the step at ``index`` will grow to, if it must grow."""
        return self._grown(self._capacity) if index == self._capacity else None

    def prepare(self, index: int) -> None:
        if index == self._capacity:
            self._capacity = self._grown(self._capacity)
            places = self._places_for(self._capacity)
            for number, old in enumerate(self.layers):
                self.layers[number] = pad(old, (0, 0, 0, places - old.shape[2]))
            self._mask = pad(self._mask, (0, aligned(places) - self._mask.shape[2]), value=-torch.inf)
        self.length = self._capacity if self._runner.fixed_shapes else index + 1

    def begin_step(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The places of this step's tokens, and what attention adds to hide others, (rows, 1, beams, places)."""
        places = self._first_places.add(position, alpha=self._beams)
        self._mask.index_copy_(2, places, self._own.expand(len(self._mask), -1, -1))
        return places, self._mask[:, None, :, : self._places_for(self.length)]

    def write(self, layer: int, places: Tensor, keys_and_values: Tensor) -> tuple[Tensor, ...]:
        """Returns the layer's keys and values so far."""
        stored = self.layers[layer].index_copy_(2, places, keys_and_values)
        return stored[:, :, : self._places_for(self.length)].chunk(2, 1)

    def follow(self, parents: Tensor) -> None:
        self._mask.copy_(self._mask.gather(1, parents.unsqueeze(-1).expand_as(self._mask)))

    def compact(self, compaction: Compaction) -> None:
        self.layers = [compaction(layer) for layer in self.layers]
        self._mask = compaction(self._mask)

    def _places_for(self, length: int) -> int:
        return self._prompt_places + length * self._beams

    def _grown(self, capacity: int) -> int:
        return min(self._runner.capacity_after(capacity), self._limit)
