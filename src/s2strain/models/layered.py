"""An adapter that knows a decoder's layers, as the fast decoder and the lean loss need.

Every weight is reached through the model's own modules, so LoRA and quantised layers work as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple, cast

from torch import Tensor, nn

from .base import ModelAdapter

Function = Callable[[Tensor], Tensor]


class Attention(NamedTuple):
    norm: Function
    query: Function
    key: Function
    value: Function
    output: Function
    scale: float


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention
    feed_forward_norm: Function
    feed_forward: Function


class Sizes(NamedTuple):
    heads: int
    head_size: int
    feed_forward: int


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

    @property
    def head(self) -> nn.Linear:
        return cast(nn.Linear, self.model.lm_head)

    @property
    def logits_bias(self) -> Tensor | None:
        """What the model adds to the head's output."""
        return None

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
