"""An adapter that knows a decoder's layers, so that the fast decoder can step through them itself."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .base import ModelAdapter


class Attention(NamedTuple):
    norm: Module
    query: Module
    key: Module
    value: Module
    output: Module
    scale: float
    rotates: bool = False
    head_norms: tuple[Module, ...] = ()
    """For each head's queries and keys."""


class FeedForward(NamedTuple):
    norm: Module
    up: tuple[Module, ...]
    """If there are two, the first one's activation gates the second."""
    activation: Module
    down: Module
    down_type: torch.dtype | None = None
    """What ``down`` must be given, if that may not be the model's type."""


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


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
