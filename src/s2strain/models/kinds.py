"""The kinds of model that can be used without a script."""

from enum import Enum

import transformers
from transformers import PreTrainedConfig

from ..errors import InputError
from .multimodal import is_multimodal


class Kind(Enum):
    """Each value names the class that loads it."""

    TEXT = "AutoModelForSeq2SeqLM"
    CHAT = "AutoModelForCausalLM"
    SPEECH = "AutoModelForSpeechSeq2Seq"

    @classmethod
    def of(cls, config: PreTrainedConfig, name: str) -> "Kind":
        if config.model_type == "whisper":
            return cls.SPEECH
        # A model with code of its own is in none of the lists.
        if not type(config).__module__.startswith("transformers."):
            return cls.TEXT if config.is_encoder_decoder else cls.CHAT
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder:
            return cls.TEXT
        if is_multimodal(config):
            return cls.CHAT
        # BERT is listed as a causal model too, and would see the answers that it is to predict.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (is_encoder or config.is_encoder_decoder):
            return cls.CHAT
        raise InputError(
            f"{name} is a {config.model_type} model; this takes text encoder-decoders, decoder-only models and Whisper."
        )

    @property
    def lora_task(self) -> str | None:
        """PEFT's wrapper for encoder-decoders passes ``input_ids``, which Whisper does not take."""
        return {Kind.TEXT: "SEQ_2_SEQ_LM", Kind.CHAT: "CAUSAL_LM"}.get(self)
