"""What the trainer does by itself for rows from ``prepare_data``, as a job does from a config."""

from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..arguments import Seq2SeqTrainingArguments
from ..batching.mixture import is_mixture
from ..config.model import ModelUsage
from ..data.formats.recognition import kind_of
from ..data.formats.speech import LANGUAGE, SpeechCollator
from ..data.provenance import provenance_of
from ..logs import LogOnce
from ..models import adapter_for
from ..models.kinds import Kind
from ..models.languages import code_for
from ..models.loading import set_up_generation
from ..models.token_rows import added_tokens
from ..models.whisper_prompt import WhisperPrompt, replace_prompt
from ..models.wrappers import base_model
from ..types import Collator


def usage_of_rows(train: object) -> ModelUsage:
    """How a model that is trained on these rows is to be used, as far as they all agree."""
    corpora: dict[str, ModelUsage] = {}
    named = train if is_mixture(train) else {"train": train}
    for name, rows in named.items():
        parts = [part.usage if part else ModelUsage() for part in provenance_of(rows)]
        if len(parts) == 1:
            corpora[name] = parts[0]
        else:
            corpora |= {f"{name}-{number}": part for number, part in enumerate(parts, 1)}
    first, *others = [own.known() for own in corpora.values()] or [{}]
    shared = {key: value for key, value in first.items() if all(own.get(key) == value for own in others)}
    if others and any(own.source_prefix is not None for own in corpora.values()):
        shared["corpora"] = {name: own.prompt for name, own in corpora.items()}
    return ModelUsage.of(shared)


def are_all_prepared(train: object) -> bool:
    return all(provenance_of(train)) and train is not None


def warn_of_frozen_tokens(model: nn.Module, log_once: LogOnce) -> None:
    """Of those that ``prepare_data`` has added. The script decides which weights train."""
    tokens = added_tokens(model)
    base = base_model(model)
    layers = (base.get_input_embeddings(), base.get_output_embeddings()) if tokens else ()
    if not all(any(weight.requires_grad for weight in layer.parameters()) for layer in layers):
        log_once.warn(
            f"The rows of the {len(tokens)} added token(s) are frozen, so the model can hardly learn them. With LoRA, "
            f"set trainable_token_indices=list(range({min(tokens)}, {max(tokens) + 1})) in its config."
        )


def set_up_model(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, train: object, evaluation: object
) -> None:
    """Only the training rows say which languages a model is for, and only if they agree."""
    kind = kind_of(train, evaluation)
    if kind is None or tokenizer is None:
        return
    usage = usage_of_rows(train)
    config = base_model(model).generation_config
    set_up_generation(base_model(model), tokenizer, kind, ModelUsage())
    if kind_of(train) is Kind.SPEECH:
        replace_prompt(config, usage.language, usage.task)
    if hasattr(tokenizer, "src_lang"):
        if usage.source_lang is not None:
            tokenizer.src_lang = code_for(tokenizer, "source_lang", usage.source_lang)
        if usage.target_lang is not None:
            tokenizer.tgt_lang = code_for(tokenizer, "target_lang", usage.target_lang)
            vars(config).update(adapter_for(model).language_named(usage.target_lang, tokenizer))


def adapt_to_evaluation(
    args: Seq2SeqTrainingArguments,
    dataset: object,
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase | None,
    log_once: LogOnce,
) -> None:
    for part in filter(None, provenance_of(dataset)):
        if (part.kind, part.split) == (Kind.CHAT.name, "train"):
            log_once.warn(
                "These rows were prepared for training, so of a conversation with several answers the first is "
                'generated. To score the last, against its whole text, prepare them with split="validation".'
            )
        language = part.usage.target_lang
        if hasattr(tokenizer, "src_lang") and language is not None:
            wanted = adapter_for(model).language_named(language, tokenizer)
            if any(getattr(base_model(model).generation_config, option) != token for option, token in wanted):
                args.target_language_from = args.target_language_from or "labels"


def compare_prefixes(train: object, evaluation: object, log_once: LogOnce) -> None:
    own = {part.usage.prefix for part in provenance_of(evaluation) if part}
    if not own or not log_once.is_new(f"prefixes {sorted(own)}"):
        return
    trained = {part.usage.prefix for part in provenance_of(train) if part}
    if trained and not own <= trained:
        log_once.warn(
            f"The evaluation rows have the source_prefix {min(own - trained)!r}, but the training rows have "
            f"{min(trained)!r}. Give each call of prepare_data the same."
        )


def adapt_to_speech(args: Seq2SeqTrainingArguments, model: nn.Module, collator: Collator, has_clips: bool) -> None:
    """The rows say where their sound is and in which language, in columns that the model does not take."""
    if not (has_clips or isinstance(collator, SpeechCollator)):
        return
    args.remove_unused_columns = False
    if isinstance(collator, SpeechCollator) and getattr(base_model(model).config, "apply_spec_augment", False):
        collator.attention_mask = True
    if WhisperPrompt.of(base_model(model).generation_config).languages:
        args.target_language_from = args.target_language_from or LANGUAGE


def save_processor(folder: Path, processing_class: object, collator: Collator) -> None:
    """``Predictor`` needs Whisper's feature extractor, also if the trainer was given the tokenizer alone."""
    if isinstance(collator, SpeechCollator) and not hasattr(processing_class, "feature_extractor"):
        collator.processor.save_pretrained(folder)
