"""What the decoder needs to know of a model family. Every weight is reached through the model's own modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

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


class Family(ABC):
    model_classes: ClassVar[tuple[str, ...]]
    norm_first: ClassVar[bool] = True
    """Whether a block normalises its input, rather than the sum of its input and output."""

    layers: list[Layer]
    heads: int
    head_size: int
    feed_forward_size: int

    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoder = model.get_decoder()

    def position_table(self, length: int) -> Tensor | None:
        """Absolute position embeddings, (length, width)."""
        return None

    def distance_bias(self, length: int) -> Tensor | None:
        """What self-attention adds for a key that many positions back, (heads, length)."""
        return None

    @abstractmethod
    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        """The first layer's input, given a row of ``position_table``."""

    def settle(self, hidden: Tensor) -> Tensor:
        """Applied after each block."""
        return hidden

    @abstractmethod
    def finish(self, hidden: Tensor) -> Tensor:
        """From the last layer's output to the input of ``lm_head``."""
