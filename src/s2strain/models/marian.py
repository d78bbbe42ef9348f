"""Marian: BART with sinusoidal positions and no norm on the embeddings."""

from typing import ClassVar

from torch import Tensor

from .bart import Bart


class Marian(Bart):
    model_types: ClassVar[tuple[str, ...]] = ("marian",)
    model_classes: ClassVar[tuple[str, ...]] = ("MarianMTModel",)

    def position_table(self, length: int) -> Tensor:
        return self.decoder.embed_positions(None, position_ids=self._positions(length))

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens) * self.decoder.embed_scale + position
