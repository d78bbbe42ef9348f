"""One corpus on its way from its settings to token ids, for a config and for ``prepare_data``."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from ..config.data import CorpusSettings, LengthSettings
from ..models.loading import set_languages
from ..models.wrappers import TextProcessor
from .formats.choice import Format, choose_format, positions
from .row_format import TokenizerOptions
from .sources import RowSource

if TYPE_CHECKING:
    from .tokenised import Tokenised


class ModelParts(NamedTuple):
    """All of a model that tokenising needs. Only Whisper needs ``generation_config``."""

    config: PreTrainedConfig
    processor: TextProcessor
    generation_config: GenerationConfig | None

    @property
    def has_language_codes(self) -> bool:
        return hasattr(self.processor, "src_lang")


def max_reference(lengths: LengthSettings, config: PreTrainedConfig) -> int:
    return min(lengths.val_max_target_length or lengths.max_target_length, positions(config) - 1)


@dataclass
class Corpus:
    settings: CorpusSettings
    source: RowSource
    format: Format

    @classmethod
    def of(cls, settings: CorpusSettings, source: RowSource, lengths: LengthSettings, model: ModelParts) -> "Corpus":
        processor = model.processor
        languages = settings.prompt.source_lang, settings.prompt.target_lang
        own = getattr(processor, "src_lang", None), getattr(processor, "tgt_lang", "")
        if model.has_language_codes and own != languages:
            processor = copy.deepcopy(processor)
            set_languages(processor, settings.prompt, f"{source.name}: the model")
        trains = settings.split == "train"
        options = TokenizerOptions(
            prefix=settings.prompt.prefix,
            max_source=lengths.max_source_length,
            max_target=lengths.max_target_length if trains else max_reference(lengths, model.config),
            max_rows=settings.max_samples,
            keep_texts=not trains,
            keep_all=settings.split == "test",
        )
        row_format = choose_format(model.config, processor, model.generation_config, options, settings.prompt)
        return cls(settings, source, row_format)

    @cached_property
    def rows(self) -> "Tokenised":
        from .tokenised import load_tokenised

        return load_tokenised(self.source, self.format, self.settings.cache_dir)
