"""How many bytes decoding needs, so that short rows can travel in larger batches than long ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..batching.lengths import Lengths
from ..models import LayeredAdapter, ModelAdapter
from .step_runner import BLOCK

TokenCount = TypeVar("TokenCount", int, np.ndarray)
# What one layer of an encoder or a prompt's pass holds at once for a token, in units of the model's width.
_ACTIVATIONS = 16
LEAST_ROOM = 2**26
"""Bytes that fused weights may always take: the smaller the batch, the more its launches count."""


@dataclass(frozen=True)
class Footprint:
    beams: int
    cached_token: int
    """Keys and values of one token in all layers."""
    logits: int
    """One position's scores over the vocabulary."""
    weights: int
    """What a step reads, however few rows it has."""
    source_token: int
    source_pair: int = 0
    """For attention's scores, where the whole batch's sources are read at once."""

    @classmethod
    def of(cls, adapter: LayeredAdapter, beams: int, item_size: int) -> "Footprint":
        sizes = adapter.sizes
        layers = len(adapter.layers)
        vocabulary = adapter.head.weight.shape[0]
        width = sizes.heads * sizes.head_size
        cached = 2 * layers * sizes.key_heads * sizes.head_size * item_size
        weights = layers * (6 * width * width + 2 * width * sizes.feed_forward) + width * vocabulary
        return cls(beams, cached, 4 * vocabulary, weights * item_size, cached)

    @classmethod
    def guessed(cls, adapter: ModelAdapter, beams: int, item_size: int) -> "Footprint | None":
        """For a model's own forward, from the names that most configs use."""
        config = adapter.model.config.get_text_config(decoder=True)
        names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        if not all(isinstance(getattr(config, name, None), int) for name in names):
            return None
        width, layers, heads, vocabulary = (getattr(config, name) for name in names)
        cached = 2 * layers * width * item_size
        weights = (12 * layers * width + vocabulary) * width * item_size
        return cls(beams, cached, 4 * vocabulary, weights, beams * (cached + _ACTIVATIONS * width * 4), 8 * heads)

    def row(self, source: int, generated: TokenCount) -> TokenCount:
        read = source * (self.source_token + source * self.source_pair)
        # Three sets of scores are alive at once: the logits, their log-softmax and a processor's copy.
        return read + self.beams * (generated * self.cached_token + 3 * self.logits)

    def budget(self, batch_size: int, samples: int, source: int, generated: int, labels: int) -> int:
        """What stock needs for a batch of the longest rows: for generating, or for the logits of the loss."""
        repeated = max(self.beams * self.cached_token - self.source_token, 0) * source
        return batch_size * max(samples * (self.row(source, generated) + repeated), labels * self.logits)

    def rows_in_batch(self, lengths: Lengths, expect: Callable[[Lengths], np.ndarray], budget: int) -> int:
        """How many rows, from long to short, to decode together. ``expect`` guesses their caches' lengths."""
        lengths = lengths[: max(budget // self.row(int(lengths.source[0]), BLOCK), 1)]
        source = lengths.source.astype(np.int64)
        generated = expect(lengths).astype(np.int64)
        needed = np.cumsum(self.row(int(source[0]), generated))
        # Once a step reads more padding than weights, a batch of their own is cheaper for the shorter rows.
        padding = np.cumsum(source[0] - source) * self.source_token
        return int(((needed <= budget) & (padding <= self.weights)).sum())


@dataclass(frozen=True)
class MemoryBudget:
    footprint: Footprint
    budget: int
    rows: int
    """This many rows are always allowed, as stock would hold them too."""

    def room(self, held_tokens: int, generated: int) -> int:
        """How many rows may go on to ``generated`` tokens."""
        spare = self.budget - held_tokens * self.footprint.source_token
        return max(spare // self.footprint.row(0, generated), self.rows)
