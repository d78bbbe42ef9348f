"""The Llama layout: Llama, Mistral, Qwen2, Qwen3 and the SmolLMs."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, cast

from torch import Tensor

from .base import NotApplicable
from .layered import Attention, Function, Layer, LayeredAdapter, Sizes

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel


def _normed(project: Function, norm: Function | None, head_size: int) -> Function:
    """Qwen3 normalises each head's queries and keys."""
    if norm is None:
        return project
    return lambda hidden: norm(project(hidden).unflatten(-1, (-1, head_size))).flatten(-2)


def _layer(layer: "LlamaDecoderLayer") -> Layer:
    own = layer.self_attn
    query = _normed(own.q_proj, getattr(own, "q_norm", None), own.head_dim)
    key = _normed(own.k_proj, getattr(own, "k_norm", None), own.head_dim)
    # Some of SmolLM3's layers have no positions.
    rotates = bool(getattr(own, "use_rope", True))
    attention = Attention(layer.input_layernorm, query, key, own.v_proj, own.o_proj, own.scaling, rotates)
    return Layer(attention, None, layer.post_attention_layernorm, layer.mlp)


class Llama(LayeredAdapter):
    model_types = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
    model_classes = tuple(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3"))
    decoder_only = True
    prompt_tokens = 0

    @cached_property
    def decoder(self) -> "LlamaModel":
        return self.model.get_decoder()

    @property
    def window(self) -> int:
        """Up to this length, every layer attends to all earlier tokens."""
        config = self.model.config
        slides = getattr(config, "use_sliding_window", True) and getattr(config, "sliding_window", None)
        return slides or sys.maxsize

    def find_layers(self) -> list[Layer]:
        if self.decoder.rotary_emb.rope_type in ("dynamic", "longrope"):
            raise NotApplicable("its rotary embeddings change with the length")
        layers = self.decoder.layers[: self.model.config.num_hidden_layers]
        return [_layer(cast("LlamaDecoderLayer", layer)) for layer in layers]

    def find_sizes(self) -> Sizes:
        config, first = self.model.config, cast("LlamaDecoderLayer", self.decoder.layers[0])
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        return Sizes(heads, first.self_attn.head_dim, config.intermediate_size, key_heads)

    def rotation(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, (rows, tokens, head size)."""
        return self.decoder.rotary_emb(hidden, positions)

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens)

    def before_head(self, hidden: Tensor) -> Tensor:
        return self.decoder.norm(hidden)
