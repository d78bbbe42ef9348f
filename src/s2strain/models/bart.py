"""BART, and the layer layout that its relatives share."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, cast

import torch
from torch import Tensor, nn

from .layered import Attention, FeedForward, Layer, LayeredAdapter, Sizes, Stack, rate_in

if TYPE_CHECKING:
    from transformers.models.bart.modeling_bart import BartAttention, BartDecoder, BartDecoderLayer


def _attention(norm: nn.Module, own: "BartAttention", output_dropout: float) -> Attention:
    parts = own.q_proj, own.k_proj, own.v_proj, own.out_proj
    return Attention(norm, *parts, own.scaling, own.head_dim, False, (), rate_in(own, "dropout"), output_dropout)


def _layer(layer: "BartDecoderLayer") -> Layer:
    rate = rate_in(layer, "dropout")
    inner_rate = rate_in(layer, "activation_dropout")
    cross = None
    if hasattr(layer, "encoder_attn"):
        cross = _attention(layer.encoder_attn_layer_norm, layer.encoder_attn, rate)
    return Layer(
        _attention(layer.self_attn_layer_norm, layer.self_attn, rate),
        cross,
        FeedForward(layer.final_layer_norm, (layer.fc1,), layer.activation_fn, layer.fc2, None, inner_rate, rate),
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
        return self.decoder_stack().layers

    def decoder_stack(self) -> Stack:
        return self._stack(self.decoder)

    def encoder_stack(self) -> Stack:
        return self._stack(self.model.get_encoder())

    def _stack(self, module: "BartDecoder") -> Stack:
        blocks = list(module.layers)
        layers = [_layer(cast("BartDecoderLayer", block)) for block in blocks]
        norm = module.get_submodule("layer_norm") if self.norm_first else None
        return Stack(module, blocks, layers, norm, rate_in(module, "dropout"), 0, rate_in(module, "layerdrop"))

    def embed_packed(self, stack: nn.Module, ids: Tensor, places: Tensor) -> Tensor:
        # Positions count any padding at the left, as the model's own do.
        positions = stack.get_submodule("embed_positions")(None, position_ids=places % ids.shape[1])[0]
        return stack.get_submodule("layernorm_embedding")(super().embed_packed(stack, ids, places) + positions)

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
