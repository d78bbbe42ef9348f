"""M2M100 and NLLB, whose positions are unbounded and are zero for the padding token."""

import torch
from torch import Tensor

from .bart import Bart


class M2M100(Bart):
    model_types = ("m2m_100",)
    model_classes = ("M2M100ForConditionalGeneration",)
    norm_first = True

    def position_table(self, length: int) -> Tensor:
        not_padding = torch.full((1, length), self.model.config.pad_token_id + 1, device=self.model.device)
        return self.decoder.embed_positions(not_padding)[0]

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens) + position * (tokens != self.model.config.pad_token_id).unsqueeze(-1)
