"""M2M100 and NLLB, whose positions are unbounded and are zero for the padding token."""

import torch
from torch import Tensor, nn

from .bart import Bart
from .layered import LayeredAdapter


class M2M100(Bart):
    model_types = ("m2m_100",)
    model_classes = ("M2M100ForConditionalGeneration",)
    norm_first = True

    def position_table(self, length: int) -> Tensor:
        not_padding = torch.full((1, length), self.model.config.pad_token_id + 1, device=self.model.device)
        return self.decoder.embed_positions(not_padding)[0]

    def embed_packed(self, stack: nn.Module, ids: Tensor, places: Tensor) -> Tensor:
        positions = stack.get_submodule("embed_positions")(ids).flatten(0, 1).index_select(0, places)
        return LayeredAdapter.embed_packed(self, stack, ids, places) + positions

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens) + position * (tokens != self.model.config.pad_token_id).unsqueeze(-1)
