"""Causal language models, whose labels lie over their ``input_ids``."""

from ..types import Inputs
from .base import ModelAdapter


class DecoderOnly(ModelAdapter):
    decoder_only = True
    prompt_tokens = 0

    def for_loss(self, inputs: Inputs) -> Inputs:
        """GPT-2 and its relatives learn absolute positions, and would count padding at the left."""
        inputs = super().for_loss(inputs)
        mask = inputs.get("attention_mask")
        if not hasattr(self.model.base_model, "wpe") or "position_ids" in inputs or mask is None or mask.ndim != 2:
            return inputs
        return {**inputs, "position_ids": (mask.bool().cumsum(1) - 1).clamp(min=0)}
