"""T5, Flan-T5 and mT5."""

from typing import Any

import torch
from torch import Tensor

from ... import _compat
from .base import Attention, Family, Layer


def _attention(block: Any, attention: Any) -> Attention:
    return Attention(block.layer_norm, attention.q, attention.k, attention.v, attention.o, scale=1.0)


class T5(Family):
    model_classes = ("T5ForConditionalGeneration", "MT5ForConditionalGeneration")

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config
        self.heads, self.head_size, self.feed_forward_size = config.num_heads, config.d_kv, config.d_ff
        self.layers = [
            Layer(
                _attention(own, own.SelfAttention),
                _attention(cross, cross.EncDecAttention),
                dense.layer_norm,
                dense.DenseReluDense,
            )
            for own, cross, dense in (block.layer for block in self.decoder.block)
        ]
        self._output_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else None

    def distance_bias(self, length: int) -> Tensor:
        attention = self.decoder.block[0].layer[0].SelfAttention
        buckets = _compat.t5_distance_buckets(attention, torch.arange(length))
        return attention.relative_attention_bias(buckets.to(self.model.device)).T

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens)

    def settle(self, hidden: Tensor) -> Tensor:
        if hidden.dtype != torch.float16:
            return hidden
        # T5's activations overflow half precision; the model holds them just inside its range.
        edge = torch.finfo(torch.float16).max - 1000
        return hidden.clamp(-edge, edge)

    def finish(self, hidden: Tensor) -> Tensor:
        hidden = self.decoder.final_layer_norm(hidden)
        return hidden if self._output_scale is None else hidden * self._output_scale
