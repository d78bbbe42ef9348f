"""Saving and loading a model's weights as users expect."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase, TrainingArguments

from ..files import copy_permissions, replace_file
from ..upstream import patches
from . import adapter_for
from .base import Model
from .multimodal import save_processor_files
from .token_layers import saves_embeddings
from .wrappers import TextProcessor, tokenizer_of, unwrap


@contextmanager
def ready_to_save(
    model: nn.Module, generation_config: GenerationConfig | None, folder: Path, args: TrainingArguments
) -> Iterator[None]:
    """Within the block the model is as it should be loaded again: with its cache on, and ``generation_config``."""
    adapter = adapter_for(model)
    with ExitStack() as stack:
        stack.enter_context(patches.without_progress_bars())
        stack.enter_context(patches.saving_every_weight(adapter.model))
        if args.save_on_each_node:
            stack.enter_context(patches.saving_on_this_rank(adapter.model))
        if adapter.can_generate:
            stack.enter_context(patches.with_cache_enabled(adapter.model))
        with_embeddings = saves_embeddings(unwrap(model))
        if with_embeddings is not None:
            stack.enter_context(patches.saving_embeddings(unwrap(model), with_embeddings))
        if generation_config is not None:
            stack.enter_context(patches.with_generation_config(adapter.model, generation_config))
            # PEFT saves none with an adapter.
            if args.should_save and hasattr(adapter.model, "peft_config"):
                generation_config.save_pretrained(folder)
        if args.should_save:
            save_processor_files(adapter.model, folder)
        yield


def save_plain(model: Model, processor: TextProcessor, folder: Path) -> None:
    with patches.without_progress_bars(), patches.with_cache_enabled(model), patches.saving_every_weight(model):
        model.save_pretrained(folder)
    # safetensors leaves its files readable by their owner alone.
    for path in folder.glob("*.safetensors"):
        copy_permissions(folder / "config.json", path)
    tokenizer = tokenizer_of(processor)
    if tokenizer.is_fast:
        # Otherwise the last call's would be saved with it.
        tokenizer.backend_tokenizer.no_truncation()
    processor.save_pretrained(folder)
    save_processor_files(model, folder)
    save_spellings(tokenizer, folder)


def save_spellings(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Whisper's tokenizer loads the table for its English normaliser, and does not save it."""
    spellings = getattr(tokenizer, "english_spelling_normalizer", None)
    if spellings:
        replace_file(folder / "normalizer.json", [json.dumps(spellings)])


def without_tied_keys(model: nn.Module, missing: list[str]) -> list[str]:
    """A tied weight is stored under one of its names, and loading reports the others as missing."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(weight) for name, weight in weights.items() if name not in missing}
    return [name for name in missing if id(weights.get(name)) not in loaded]
