"""BART, and the layer layout that its relatives share."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, cast

import torch
from torch import Tensor, nn

from .layered import Attention, FeedForward, Layer, LayeredAdapter, Sizes

if TYPE_CHECKING:
    from transformers.models.bart.modeling_bart import BartAttention, BartDecoder, BartDecoderLayer


def _attention(norm: nn.Module, attention: "BartAttention") -> Attention:
    return Attention(norm, attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj, attention.scaling)


def _layer(layer: "BartDecoderLayer") -> Layer:
    return Layer(
        _attention(layer.self_attn_layer_norm, layer.self_attn),
        _attention(layer.encoder_attn_layer_norm, layer.encoder_attn),
        FeedForward(layer.final_layer_norm, (layer.fc1,), layer.activation_fn, layer.fc2),
    )


class Bart(LayeredAdapter):
    model_types: ClassVar[tuple[str, ...]] = ("bart",)
    model_classes: ClassVar[tuple[str, ...]] = ("BartForConditionalGeneration",)
    norm_first = False
    depth_keys: ClassVar[dict[str, str]] = {"encoder": "encoder_layers", "decoder": "decoder_layers"}

    @cached_property
    def decoder(self) -> "BartDecoder":
        return self.model.get_decoder()

    def find_layers(self) -> list[Layer]:
        return [_layer(cast("BartDecoderLayer", layer)) for layer in self.decoder.layers]

    def find_sizes(self) -> Sizes:
        config = self.model.config
        heads = config.decoder_attention_heads
        return Sizes(heads, config.d_model // heads, config.decoder_ffn_dim, key_heads=heads)

    def _positions(self, length: int) -> Tensor:
        return torch.arange(min(length, self.position_limit or length), device=self.model.device)

    def position_table(self, length: int) -> Tensor:
        return self.decoder.embed_positions(None, position_ids=self._positions(length))[0]

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.layernorm_embedding(self.decoder.embed_tokens(tokens) + position)

    @property
    def final_norm(self) -> nn.Module | None:
        return self.decoder.get_submodule("layer_norm") if self.norm_first else None
