"""Whisper, whose ``generate`` takes a language and a task by name and leaves its prompt out of the result."""

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .bart import Bart
from .base import Language


class Whisper(Bart):
    model_types = ("whisper",)
    model_classes = ("WhisperForConditionalGeneration",)
    norm_first = True
    prompt_tokens = 0
    # Start of transcript, language, task and "no timestamps".
    hidden_prompt_tokens = 4
    encoder_ignores = ("attention_mask",)

    def position_table(self, length: int) -> Tensor:
        return self.decoder.embed_positions(None, position_ids=self._positions(length))

    def embed(self, tokens: Tensor, position: Tensor | None) -> Tensor:
        return self.decoder.embed_tokens(tokens) + position

    def language_in_labels(self, labels: list[int]) -> Language:
        return tuple(
            (option, name)
            for option, table in (("language", "lang_to_id"), ("task", "task_to_id"))
            for name, token in getattr(self.model.generation_config, table, {}).items()
            if token in labels[:3]
        )

    def language_named(self, name: str | int | list[str], tokenizer: PreTrainedTokenizerBase | None) -> Language:
        language, task = (name, None) if isinstance(name, str | int) else name
        return tuple((option, value) for option, value in (("language", language), ("task", task)) if value)
