"""The format for a kind of model, within the model's positions."""

import sys
from dataclasses import replace

from transformers import GenerationConfig, PreTrainedConfig

from ...config.data import PromptSettings
from ...errors import InputError
from ...models.kinds import Kind
from ...models.whisper_prompt import WhisperPrompt
from ...models.wrappers import TextProcessor, tokenizer_of
from ..audio import require_libraries
from ..row_format import TokenizerOptions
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
    options: TokenizerOptions,
    settings: PromptSettings,
) -> Format:
    """``generation_config`` is needed for Whisper."""
    kind = Kind.of(config, "This")
    room = positions(config)
    tokenizer = tokenizer_of(processor)
    if kind is Kind.CHAT:
        max_source, max_target = share_positions(options.max_source, options.max_target, room)
        return ChatFormat(tokenizer, replace(options, max_source=max_source, max_target=max_target))
    options = replace(options, max_source=min(options.max_source, room), max_target=min(options.max_target, room))
    if kind is Kind.TEXT:
        return TextFormat(tokenizer, options)
    require_libraries()
    if options.prefix:
        raise InputError("source_prefix is for text. Whisper takes language and task.")
    prompt = WhisperPrompt.of(generation_config or GenerationConfig())
    return SpeechFormat(tokenizer, options, extractor_of(processor), prompt, settings.language, settings.task)
