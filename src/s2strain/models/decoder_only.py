"""Causal language models, whose labels lie over their ``input_ids``."""

from .base import ModelAdapter


class DecoderOnly(ModelAdapter):
    decoder_only = True
    prompt_tokens = 0
