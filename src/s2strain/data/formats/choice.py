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
LONGEST_TARGET = 2048
"""Where a model's positions set no limit. Attention's memory grows with the square of the length."""
ANSWER_ROOM = 128
"""The positions that a chat's prompt leaves free, if answers have no set length."""


def positions(config: PreTrainedConfig) -> int:
    for own in (config, getattr(config, "text_config", None), getattr(config, "decoder", None)):
        found = getattr(own, "max_position_embeddings", None) or getattr(own, "max_target_positions", None)
        if found:
            return found
    return sys.maxsize


def longest_target(config: PreTrainedConfig) -> int:
    """That the model can write whole. One position is the start token's."""
    room = positions(config)
    return LONGEST_TARGET if room == sys.maxsize else room - 1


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
        return ChatFormat(tokenizer, _for_chat(options, room))
    options = replace(options, max_source=min(options.max_source, room), max_target=min(options.max_target, room))
    if kind is Kind.TEXT:
        return TextFormat(tokenizer, options, config)
    require_libraries()
    if options.prefix:
        raise InputError("source_prefix is for text. Whisper takes language and task.")
    prompt = WhisperPrompt.of(generation_config or GenerationConfig())
    return SpeechFormat(tokenizer, options, extractor_of(processor), prompt, settings.language, settings.task)


def _for_chat(options: TokenizerOptions, room: int) -> TokenizerOptions:
    if options.has_set_length:
        max_source, max_target = share_positions(options.max_source, options.max_target, room)
    else:
        max_source = share_positions(options.max_source, ANSWER_ROOM, room)[0]
        max_target = LONGEST_TARGET if room == sys.maxsize else room
    return replace(options, max_source=max_source, max_target=max_target, positions=room)
