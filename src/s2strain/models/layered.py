"""An adapter that knows a model's layers, so that the fast decoder and packing can go through them themselves."""

import sys
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .base import ModelAdapter, NotApplicable


def rate_in(module: Module, name: str) -> float:
    """A rate of dropout, which is 0 unless the module is training."""
    if not module.training:
        return 0.0
    return getattr(module, name, None) or 0.0


class Attention(NamedTuple):
    norm: Module
    query: Module
    key: Module
    value: Module
    output: Module
    scale: float
    head_size: int
    rotates: bool = False
    head_norms: tuple[Module, ...] = ()
    """For each head's queries and keys."""
    weight_dropout: float = 0.0
    output_dropout: float = 0.0


class FeedForward(NamedTuple):
    norm: Module
    up: tuple[Module, ...]
    """If there are two, the first one's activation gates the second."""
    activation: Module
    down: Module
    down_type: torch.dtype | None = None
    """What ``down`` must be given, if that may not be the model's type."""
    inner_dropout: float = 0.0
    output_dropout: float = 0.0


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


class Stack(NamedTuple):
    """An encoder or a decoder. Its rates, like those of its layers, are 0 unless it is training.

    Args:
        blocks: The modules of its ``layers``.
        first_dropout, last_dropout: After the embeddings, and after ``final_norm``.
    """

    module: Module
    blocks: list[Module]
    layers: list[Layer]
    final_norm: Module | None
    first_dropout: float = 0.0
    last_dropout: float = 0.0
    layerdrop: float = 0.0


class Sizes(NamedTuple):
    heads: int
    head_size: int
    feed_forward: int
    key_heads: int
    """Fewer than ``heads`` if several share their keys and values."""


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

    @abstractmethod
    def find_layers(self) -> list[Layer]: ...

    @abstractmethod
    def find_sizes(self) -> Sizes: ...

    @abstractmethod
    def decoder_stack(self) -> Stack: ...

    def encoder_stack(self) -> Stack:
        raise NotApplicable("it has no encoder of a known layout")

    @property
    def window(self) -> int:
        """Up to this length, every layer attends to all earlier tokens."""
        return sys.maxsize

    def embed_packed(self, stack: Module, ids: Tensor, places: Tensor) -> Tensor:
        """The first layer's input, for the tokens at these ``places`` of the flattened ``ids``."""
        # Of the whole batch, since NEFTune scales its noise by the width.
        return stack.get_submodule("embed_tokens")(ids).flatten(0, 1).index_select(0, places)

    def relative_bias(self, stack: Module, length: int) -> Tensor | None:
        """What its self-attention adds to the scores, (1, heads, length, length)."""
        return None

    def rotations(self, length: int) -> Tensor | None:
        return None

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

    @property
    @abstractmethod
    def final_norm(self) -> Module | None: ...

    def before_head(self, normed: Tensor) -> Tensor:
        return normed
