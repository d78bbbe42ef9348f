"""What the trainer does by itself for rows from ``prepare_data``, as the command line does from a config."""

from pathlib import Path
from typing import cast

from torch import nn
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    PreTrainedTokenizerBase,
)

from ..arguments import Seq2SeqTrainingArguments
from ..batching.mixture import is_mixture
from ..checkpoints.records import InputRecord
from ..data.provenance import provenance_of
from ..data.sets import HOW_TO_ASK, agreed_keys
from ..formats.speech import LANGUAGE, SpeechCollator
from ..logs import LogOnce
from ..models.kinds import Kind
from ..models.loading import set_up_generation
from ..models.whisper_prompt import WhisperPrompt
from ..models.wrappers import base_model
from ..types import Collator, Options

_PADS_TOKENS = (DataCollatorForSeq2Seq, DataCollatorWithPadding)


def kind_of(*datasets: object) -> Kind | None:
    return next((Kind[part.kind] for dataset in datasets for part in provenance_of(dataset)), None)


def _corpora(train: object) -> dict[str, Options]:
    """The keys of each, with the parts of a concatenation numbered."""
    corpora: dict[str, Options] = {}
    for name, rows in (train if is_mixture(train) else {"train": train}).items():
        parts = [part.keys for part in provenance_of(rows)] or [{}]
        corpora |= {f"{name}-{number}" if parts[1:] else name: keys for number, keys in enumerate(parts, 1)}
    return corpora


def set_up_model(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, train: object, evaluation: object
) -> None:
    """Only the training rows say which language a Whisper is for, and only if they agree."""
    if (kind := kind_of(train, evaluation)) is not None and tokenizer is not None:
        set_up_generation(base_model(model), tokenizer, kind, agreed_keys(_corpora(train).values()))


def adapt_to_speech(args: Seq2SeqTrainingArguments, model: nn.Module) -> None:
    """The rows say where their sound is and in which language, in columns that the model does not take."""
    args.remove_unused_columns = False
    if WhisperPrompt.of(base_model(model).generation_config).languages:
        args.target_language_from = args.target_language_from or LANGUAGE


def check_collator(dataset: object, collator: Collator) -> None:
    kind = kind_of(dataset)
    if cast(object, collator) is SpeechCollator or (kind is Kind.SPEECH and type(collator) in _PADS_TOKENS):
        raise ValueError("Clips from prepare_data need data_collator=SpeechCollator(processor).")
    if kind is Kind.CHAT and isinstance(collator, DataCollatorForLanguageModeling):
        raise ValueError(
            "DataCollatorForLanguageModeling would replace the labels from prepare_data, and train on the prompts too. "
            "Drop data_collator."
        )


def warn_of_training_rows(dataset: object, log_once: LogOnce) -> None:
    if any(part[:2] == (Kind.CHAT.name, "train") for part in provenance_of(dataset)):
        log_once.warn(
            "These rows were prepared for training, so of a conversation with several answers the first is generated. "
            'To score the last, against its whole text, prepare them with split="validation".'
        )


def save_beside_model(folder: Path, train: object, processing_class: object, collator: Collator) -> None:
    """What ``Predictor`` needs besides the weights."""
    if isinstance(collator, SpeechCollator) and not hasattr(processing_class, "feature_extractor"):
        collator.processor.save_pretrained(folder)
    if train is None:
        return
    if not provenance_of(train):
        (folder / InputRecord.FILE_NAME).unlink(missing_ok=True)
        return
    corpora = _corpora(train)
    asking = {name: {key: own[key] for key in HOW_TO_ASK if key in own} for name, own in corpora.items()}
    InputRecord(agreed_keys(corpora.values()), asking if len(corpora) > 1 else None).write(folder)
