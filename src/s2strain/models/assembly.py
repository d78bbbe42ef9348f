"""From loaded weights to the model that a run trains or a predictor uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError, checking_input
from . import adapter_for
from .base import Model
from .base_weights import Precision, load_base
from .kinds import Kind
from .languages import exact_token, is_multilingual, language_token
from .loading import ModelSpec, load_config_and_processor, set_up_generation
from .multimodal import freeze_other_parts, is_multimodal
from .token_layers import note_new_rows, token_layers
from .token_rows import NewRow, make_room, note_trained_tokens, thaw_token_weights, untrained, vocabulary_size
from .wrappers import TextProcessor, tokenizer_of


@dataclass(frozen=True)
class TokenPlan:
    """
    Args:
        new: How the rows of a run's new tokens start.
        trained: Their rows train, also where the embeddings do not.
        doubtful: Likewise, if pretraining has left them out.
    """

    new: Mapping[int, NewRow] = field(default_factory=dict)
    trained: Sequence[int] = ()
    doubtful: Sequence[int] = ()


def load_model(
    spec: ModelSpec,
    config: PreTrainedConfig,
    processor: TextProcessor,
    trained: Path | None = None,
    *,
    precision: Precision | None = None,
    tokens: TokenPlan | None = None,
) -> nn.Module:
    """``trained`` is a checkpoint or the saved model of a run with this ``spec``, whose weights or adapter to load."""
    tokens = tokens or TokenPlan()
    kind = Kind.of(config, spec.model_name_or_path)
    tokenizer = tokenizer_of(processor)
    base = load_base(spec, config, trained, len(tokenizer), precision or Precision())
    # PEFT would leave this file unread.
    if spec.lora_folder and (spec.lora_folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(spec.lora_folder)
    size = vocabulary_size(base)
    make_room(base, len(tokenizer), {} if trained else tokens.new)
    if spec.forced_bos_token is not None:
        base.generation_config.forced_bos_token_id = _first_token(tokenizer, spec.forced_bos_token)
    elif is_multilingual(tokenizer) and spec.target_lang is not None:
        vars(base.generation_config).update(adapter_for(base).language_named(spec.target_lang, tokenizer))
    set_up_generation(base, tokenizer, kind, spec)
    rows = set(tokens.trained)
    if spec.trains_a_part:
        rows |= untrained(base, tokens.doubtful)
    if rows:
        # An adapter must have all rows that its base model lacks.
        rows.update(range(size, len(tokenizer)))
    return _with_trained_part(base, spec, kind, spec.adapter_in(trained), sorted(rows))


def _first_token(tokenizer: PreTrainedTokenizerBase, name: str) -> int:
    found = exact_token(tokenizer, name)
    if found is None and is_multilingual(tokenizer):
        found = language_token(tokenizer, name)
    if found is None:
        raise InputError(f"forced_bos_token: the tokenizer has no token or language code {name!r}.")
    return found


def _with_trained_part(base: Model, spec: ModelSpec, kind: Kind, adapter: Path | None, rows: list[int]) -> nn.Module:
    model: nn.Module = base
    if is_multimodal(base.config) and spec.row_rules > 1:
        freeze_other_parts(base)
    if adapter or spec.lora_r is not None:
        from .lora import load_adapter, new_adapter

        with checking_input():
            model = load_adapter(base, spec, adapter, rows) if adapter else new_adapter(base, spec, kind, rows)
        if rows or token_layers(base):
            note_new_rows(model)
    deltas = [weight for layer in token_layers(base).values() for weight in layer.parameters() if weight.requires_grad]
    if spec.freeze_encoder:
        base.get_encoder().requires_grad_(False)
    if spec.freeze_embeds:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
    for weight in deltas:
        weight.requires_grad_(True)
    if model is base and rows:
        thaw_token_weights(base)
    note_trained_tokens(base, rows)
    return model


def teacher_parts(name: str, student: ModelSpec) -> tuple[ModelSpec, PreTrainedConfig, TextProcessor]:
    revision = student.model_revision if name == student.model_name_or_path else None
    shared = student.model_dump(include={"trust_remote_code", "cache_dir", "source_lang", "target_lang", "row_rules"})
    spec = ModelSpec.of({**shared, "model_name_or_path": name, "model_revision": revision})
    try:
        return spec, *load_config_and_processor(spec)
    except (ValueError, FileNotFoundError) as error:
        raise InputError(str(error).replace("model_name_or_path:", "teacher:")) from error


def load_teacher(name: str, student: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> nn.Module:
    """``tokenizer`` is the student's, whose ids the teacher will be given."""
    spec, config, own = teacher_parts(name, student)
    if tokenizer_of(own).get_vocab() != tokenizer.get_vocab():
        raise InputError(
            f"The teacher {name} has another vocabulary than the model. Distil from its predictions instead."
        )
    return load_model(spec, config, own)
