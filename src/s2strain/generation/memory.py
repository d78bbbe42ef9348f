"""How many bytes decoding needs, so that short rows can travel in larger batches than long ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..batching.lengths import Lengths
from ..models import LayeredAdapter
from .decoder import BLOCK


@dataclass(frozen=True)
class Footprint:
    beams: int
    cached_token: int
    """Keys and values of one token in all layers."""
    logits: int
    """One position's scores over the vocabulary."""
    weights: int
    """What a step reads, however few rows it has."""

    @classmethod
    def of(cls, adapter: LayeredAdapter, beams: int, item_size: int) -> "Footprint":
        width, vocabulary = adapter.sizes.heads * adapter.sizes.head_size, adapter.head.weight.shape[0]
        layer_weights = 6 * width * width + 2 * width * adapter.sizes.feed_forward
        return cls(
            beams=beams,
            cached_token=2 * len(adapter.layers) * width * item_size,
            logits=4 * vocabulary,
            weights=(len(adapter.layers) * layer_weights + width * vocabulary) * item_size,
        )

    def row(self, source: int, generated: int) -> int:
        # Three sets of scores are alive at once: the logits, their log-softmax and a processor's copy.
        return (source + self.beams * generated) * self.cached_token + 3 * self.beams * self.logits

    def budget(self, batch_size: int, source: int, generated: int, labels: int) -> int:
        """What stock needs for a batch of the longest rows: for generating, or for the logits of the loss."""
        generating = self.row(self.beams * source, generated)
        return batch_size * max(generating, labels * self.logits)

    def rows_in_batch(self, lengths: Lengths, expect: Callable[[Lengths], np.ndarray], budget: int) -> int:
        """How many rows, from long to short, to decode together. ``expect`` guesses their outputs' lengths."""
        lengths = lengths[: max(budget // self.row(int(lengths.source[0]), BLOCK), 1)]
        source, generated = lengths.source.astype(np.int64), expect(lengths).astype(np.int64)
        needed = np.cumsum(self.row(source[0], np.maximum(generated, BLOCK)))  # type: ignore[arg-type]
        # Once a step reads more padding than weights, a batch of their own is cheaper for the shorter rows.
        padding = np.cumsum(source[0] - source) * self.cached_token
        return int(((needed <= budget) & (padding <= self.weights)).sum())
