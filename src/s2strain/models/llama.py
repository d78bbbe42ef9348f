"""The Llama layout: Llama, Mistral, Qwen2, Qwen3 and the SmolLMs."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from .base import NotApplicable
from .layered import Attention, FeedForward, Layer, LayeredAdapter, Sizes, Stack, rate_in

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel


def _layer(layer: "LlamaDecoderLayer") -> Layer:
    own = layer.self_attn
    mlp = layer.mlp
    # Some of SmolLM3's layers have no positions, and Qwen3 normalises each head.
    rotates = bool(getattr(own, "use_rope", True))
    head_norms = tuple(getattr(own, name) for name in ("q_norm", "k_norm") if hasattr(own, name))
    parts = own.q_proj, own.k_proj, own.v_proj, own.o_proj
    rate = rate_in(own, "attention_dropout")
    return Layer(
        Attention(layer.input_layernorm, *parts, own.scaling, own.head_dim, rotates, head_norms, rate),
        None,
        FeedForward(layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj), mlp.act_fn, mlp.down_proj),
    )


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
        config = self.model.config
        if not getattr(config, "use_sliding_window", True):
            return sys.maxsize
        return getattr(config, "sliding_window", None) or sys.maxsize

    def find_layers(self) -> list[Layer]:
        return self.decoder_stack().layers

    def decoder_stack(self) -> Stack:
        if self.decoder.rotary_emb.rope_type in ("dynamic", "longrope"):
            raise NotApplicable("its rotary embeddings change with the length")
        blocks = list(self.decoder.layers)[: self.model.config.num_hidden_layers]
        layers = [_layer(cast("LlamaDecoderLayer", block)) for block in blocks]
        return Stack(self.decoder, blocks, layers, self.decoder.norm)

    def find_sizes(self) -> Sizes:
        config = self.model.config
        head_size = cast("LlamaDecoderLayer", self.decoder.layers[0]).self_attn.head_dim
        return Sizes(config.num_attention_heads, head_size, config.intermediate_size, config.num_key_value_heads)

    def rotations(self, length: int) -> Tensor:
        """For each position the cosines, and the sines with the signs that a head rolled by half needs.

        (length, 2, head size).
        """
        like = cast(Tensor, self.decoder.norm.weight)
        cos, sin = self.decoder.rotary_emb(like, torch.arange(length, device=like.device).unsqueeze(0))
        first, second = sin[0].chunk(2, -1)
        return torch.stack([cos[0], torch.cat([-first, second], -1)], 1)

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens)

    @property
    def final_norm(self) -> nn.Module:
        return self.decoder.norm
