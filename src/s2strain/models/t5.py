"""T5, Flan-T5 and mT5."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, cast

import torch
from torch import Tensor, nn

from ..upstream.hooks import Feature
from ..upstream.internals import t5_distance_buckets
from .eligibility import check_hooks_exist
from .layered import Attention, FeedForward, Layer, LayeredAdapter, Sizes, Stack, rate_in

if TYPE_CHECKING:
    from transformers.models.t5 import modeling_t5 as t5

    Block = tuple[t5.T5LayerSelfAttention, t5.T5LayerCrossAttention, t5.T5LayerFF]


def _rate(dropout: nn.Dropout) -> float:
    return rate_in(dropout, "p")


def _attention(layer: "t5.T5LayerSelfAttention | t5.T5LayerCrossAttention", own: "t5.T5Attention") -> Attention:
    rates = {"weight_dropout": rate_in(own, "dropout"), "output_dropout": _rate(layer.dropout)}
    return Attention(layer.layer_norm, own.q, own.k, own.v, own.o, 1.0, own.key_value_proj_dim, False, (), **rates)


def _layer(block: nn.Module) -> Layer:
    own, *cross, dense = cast("Block", tuple(cast(nn.ModuleList, block.layer)))
    crossing = _attention(cross[0], cross[0].EncDecAttention) if cross else None
    return Layer(_attention(own, own.SelfAttention), crossing, _feed_forward(dense))


def _stack(module: "t5.T5Stack") -> Stack:
    check_hooks_exist(Feature.T5_ADAPTER)
    blocks = list(module.block)
    rate = _rate(module.dropout)
    return Stack(module, blocks, list(map(_layer, blocks)), module.final_layer_norm, rate, rate)


def _feed_forward(layer: "t5.T5LayerFF") -> FeedForward:
    dense = layer.DenseReluDense
    up = tuple(getattr(dense, name) for name in ("wi", "wi_0", "wi_1") if hasattr(dense, name))
    # In a float16 model the last layer stays in float32, or it would overflow.
    kept = getattr(dense.wo.weight, "dtype", None) == torch.float32
    dtype = torch.float32 if kept else None
    return FeedForward(layer.layer_norm, up, dense.act, dense.wo, dtype, _rate(dense.dropout), _rate(layer.dropout))


def _first_attention(stack: nn.Module) -> "t5.T5Attention":
    """It has the bias that all layers add."""
    return cast("t5.T5Attention", stack.get_submodule("block.0.layer.0.SelfAttention"))


class T5(LayeredAdapter):
    model_types = ("t5", "mt5", "umt5", "longt5")
    model_classes = ("T5ForConditionalGeneration", "MT5ForConditionalGeneration")
    overflows_in_fp16 = True
    depth_keys: ClassVar[dict[str, str]] = {"encoder": "num_layers", "decoder": "num_decoder_layers"}

    @cached_property
    def decoder(self) -> "t5.T5Stack":
        return self.model.get_decoder()

    def find_layers(self) -> list[Layer]:
        return self.decoder_stack().layers

    def decoder_stack(self) -> Stack:
        return _stack(self.decoder)

    def encoder_stack(self) -> Stack:
        return _stack(self.model.get_encoder())

    def relative_bias(self, stack: nn.Module, length: int) -> Tensor:
        return _first_attention(stack).compute_bias(length, length)

    def find_sizes(self) -> Sizes:
        config = self.model.config
        return Sizes(config.num_heads, config.d_kv, config.d_ff, key_heads=config.num_heads)

    def distance_bias(self, length: int) -> Tensor:
        attention = _first_attention(self.decoder)
        buckets = t5_distance_buckets(attention, torch.arange(length))
        return attention.relative_attention_bias(buckets.to(self.model.device)).T

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens)

    def after_block(self, hidden: Tensor) -> Tensor:
        if hidden.dtype != torch.float16:
            return hidden
        # T5's activations overflow half precision; the model holds them just inside its range.
        edge = torch.finfo(torch.float16).max - 1000
        return hidden.clamp(-edge, edge)

    @property
    def final_norm(self) -> nn.Module:
        return self.decoder.final_layer_norm

    def before_head(self, normed: Tensor) -> Tensor:
        config = self.model.config
        if getattr(config, "scale_decoder_outputs", False):
            return normed * config.d_model**-0.5
        return normed
