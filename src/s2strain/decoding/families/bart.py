"""BART, and the layer layout that its relatives share."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .base import Attention, Family, Layer


def _attention(norm: Any, attention: Any) -> Attention:
    return Attention(norm, attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj, attention.scaling)


def _layer(layer: Any) -> Layer:
    return Layer(
        _attention(layer.self_attn_layer_norm, layer.self_attn),
        _attention(layer.encoder_attn_layer_norm, layer.encoder_attn),
        layer.final_layer_norm,
        lambda hidden: layer.fc2(layer.activation_fn(layer.fc1(hidden))),
    )


class Bart(Family):
    model_classes: ClassVar[tuple[str, ...]] = ("BartForConditionalGeneration",)
    norm_first = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config
        self.heads, self.feed_forward_size = config.decoder_attention_heads, config.decoder_ffn_dim
        self.head_size = config.d_model // self.heads
        self.layers = [_layer(layer) for layer in self.decoder.layers]

    def _positions(self, length: int) -> Tensor:
        return torch.arange(min(length, self.model.config.max_position_embeddings), device=self.model.device)

    def position_table(self, length: int) -> Tensor:
        return self.decoder.embed_positions(None, position_ids=self._positions(length))[0]

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.layernorm_embedding(self.decoder.embed_tokens(tokens) + position)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.decoder.layer_norm(hidden) if self.norm_first else hidden
