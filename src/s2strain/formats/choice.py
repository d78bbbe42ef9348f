"""The format for a kind of model, within the model's positions."""

import sys
from dataclasses import replace

from transformers import GenerationConfig, PreTrainedConfig

from ..data.audio import require_libraries
from ..data.row_format import Tokenising
from ..models.kinds import Kind
from ..models.whisper_prompt import WhisperPrompt
from ..models.wrappers import TextProcessor, tokenizer_of
from ..types import Options
from .chat import ChatFormat, share_positions
from .speech import SpeechFormat, extractor_of
from .text import TextFormat

Format = TextFormat | ChatFormat | SpeechFormat


def positions(config: PreTrainedConfig) -> int:
    return (
        getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None) or sys.maxsize
    )


def choose_format(
    config: PreTrainedConfig,
    processor: TextProcessor,
    generation_config: GenerationConfig | None,
    how: Tokenising,
    keys: Options,
) -> Format:
    """``generation_config`` is needed for Whisper, whose language and task are among the config's ``keys``."""
    kind, room, tokenizer = Kind.of(config, "This"), positions(config), tokenizer_of(processor)
    if kind is Kind.CHAT:
        max_source, max_target = share_positions(how.max_source, how.max_target, room)
        return ChatFormat(tokenizer, replace(how, max_source=max_source, max_target=max_target))
    how = replace(how, max_source=min(how.max_source, room), max_target=min(how.max_target, room))
    if kind is Kind.TEXT:
        return TextFormat(tokenizer, how)
    require_libraries()
    if how.prefix:
        raise ValueError("source_prefix is for text. Whisper takes language and task.")
    prompt = WhisperPrompt.of(generation_config or GenerationConfig())
    return SpeechFormat(tokenizer, how, extractor_of(processor), prompt, keys.get("language"), keys.get("task"))
