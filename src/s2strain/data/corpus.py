"""One corpus on its way from its settings to token ids, for a config and for ``prepare_data``."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from ..config.data import CorpusSettings, LengthSettings
from ..models.loading import set_languages
from ..models.wrappers import TextProcessor
from .formats.choice import Format, choose_format, longest_target, positions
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


def reference_length(lengths: LengthSettings, config: PreTrainedConfig) -> int | None:
    """As the user set it for validation and test, within the model's positions."""
    given = lengths.val_max_target_length or lengths.max_target_length
    return given and min(given, positions(config) - 1)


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
        length = lengths.max_target_length if trains else reference_length(lengths, model.config)
        options = TokenizerOptions(
            prefix=settings.prompt.prefix,
            max_source=lengths.max_source_length,
            max_target=length or longest_target(model.config),
            max_rows=settings.max_samples,
            keep_texts=not trains,
            keep_all=settings.split == "test",
            truncation=lengths.truncation,
            has_set_length=length is not None,
            row_rules=settings.row_rules,
        )
        row_format = choose_format(model.config, processor, model.generation_config, options, settings.prompt)
        return cls(settings, source, row_format)

    @cached_property
    def rows(self) -> "Tokenised":
        from .tokenised import load_tokenised

        return load_tokenised(self.source, self.format, self.settings.cache_dir)

    @property
    def has_length_limit(self) -> bool:
        return self.format.has_length_limit(self.rows.dataset)
