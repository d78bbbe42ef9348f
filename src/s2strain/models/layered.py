"""An adapter that knows a decoder's layers, so that the fast decoder can step through them itself.

Every weight is reached through the model's own modules, so LoRA and quantised layers work as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple

from torch import Tensor

from .base import ModelAdapter

Function = Callable[[Tensor], Tensor]


class Attention(NamedTuple):
    norm: Function
    query: Function
    key: Function
    value: Function
    output: Function
    scale: float
    rotates: bool = False


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward_norm: Function
    feed_forward: Function


class Sizes(NamedTuple):
    heads: int
    head_size: int
    feed_forward: int
    key_heads: int | None = None
    """If several heads share their keys and values."""


class LayeredAdapter(ModelAdapter, ABC):
    model_classes: ClassVar[tuple[str, ...]]
    """The classes of transformers' that are laid out as this adapter expects."""
    norm_first: ClassVar[bool] = True
    """Whether a block normalises its input, rather than the sum of its input and output."""

    @property
    def knows_layers(self) -> bool:
        upstream = (cls for cls in type(self.model).__mro__ if cls.__module__.startswith("transformers.models."))
        return next(upstream, object).__name__ in self.model_classes

    @cached_property
    def layers(self) -> list[Layer]:
        return self.find_layers()

    @cached_property
    def sizes(self) -> Sizes:
        return self.find_sizes()

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last layer's output."""
        logits = self.head(self.before_head(hidden))
        if (offset := self.logits_bias) is None:
            return logits
        return logits.add_(offset) if offset.dtype == logits.dtype else logits + offset

    @abstractmethod
    def find_layers(self) -> list[Layer]: ...

    @abstractmethod
    def find_sizes(self) -> Sizes: ...

    def position_table(self, length: int) -> Tensor | None:
        """Absolute position embeddings, (length, width)."""
        return None

    def distance_bias(self, length: int) -> Tensor | None:
        """What self-attention adds for a key that many positions back, (heads, length)."""
        return None

    @abstractmethod
    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        """The first layer's input, given a row of ``position_table``."""

    def after_block(self, hidden: Tensor) -> Tensor:
        return hidden

    @abstractmethod
    def before_head(self, hidden: Tensor) -> Tensor:
        """From the last layer's output to the input of the head."""
