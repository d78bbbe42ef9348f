"""Marian: BART with sinusoidal positions and no norm on the embeddings."""

from typing import ClassVar, cast

from torch import Tensor, nn

from .bart import Bart
from .layered import LayeredAdapter


class Marian(Bart):
    model_types: ClassVar[tuple[str, ...]] = ("marian",)
    model_classes: ClassVar[tuple[str, ...]] = ("MarianMTModel",)

    def position_table(self, length: int) -> Tensor:
        return self.decoder.embed_positions(None, position_ids=self._positions(length))

    def embed_packed(self, stack: nn.Module, ids: Tensor, places: Tensor) -> Tensor:
        positions = stack.get_submodule("embed_positions")(None, position_ids=places % ids.shape[1])
        return LayeredAdapter.embed_packed(self, stack, ids, places) * cast(float, stack.embed_scale) + positions

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens) * self.decoder.embed_scale + position
