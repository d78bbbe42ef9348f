"""What the trainer does by itself for rows from ``prepare_data``, as the command line does from a config."""

from pathlib import Path

from torch import nn
from transformers import (
    PreTrainedTokenizerBase,
)

from ..arguments import Seq2SeqTrainingArguments
from ..batching.mixture import is_mixture
from ..data.formats.recognition import kind_of
from ..data.formats.speech import LANGUAGE, SpeechCollator
from ..data.provenance import provenance_of
from ..data.sets import HOW_TO_ASK, agreed_keys
from ..logs import LogOnce, warn
from ..models import adapter_for
from ..models.kinds import Kind
from ..models.loading import set_up_generation
from ..models.whisper_prompt import WhisperPrompt, replace_prompt
from ..models.wrappers import base_model
from ..runs.records import InputRecord
from ..types import Collator, Options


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
    """Only the training rows say which languages a model is for, and only if they agree."""
    if (kind := kind_of(train, evaluation)) is None or tokenizer is None:
        return
    keys, config = agreed_keys(_corpora(train).values()), base_model(model).generation_config
    set_up_generation(base_model(model), tokenizer, kind, {})
    if kind_of(train) is Kind.SPEECH:
        replace_prompt(config, keys.get("language"), keys.get("task"))
    if hasattr(tokenizer, "src_lang"):
        if "source_lang" in keys:
            tokenizer.src_lang = keys["source_lang"]
        if "target_lang" in keys:
            tokenizer.tgt_lang = keys["target_lang"]
            vars(config).update(adapter_for(model).language_named(keys["target_lang"], tokenizer))


def adapt_to_evaluation(
    args: Seq2SeqTrainingArguments,
    dataset: object,
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase | None,
    log_once: LogOnce,
) -> None:
    for kind, split, keys in provenance_of(dataset):
        if (kind, split) == (Kind.CHAT.name, "train"):
            log_once.warn(
                "These rows were prepared for training, so of a conversation with several answers the first is "
                'generated. To score the last, against its whole text, prepare them with split="validation".'
            )
        if hasattr(tokenizer, "src_lang") and "target_lang" in keys:
            wanted = adapter_for(model).language_named(keys["target_lang"], tokenizer)
            if any(getattr(base_model(model).generation_config, option) != token for option, token in wanted):
                args.target_language_from = args.target_language_from or "labels"


def warn_of_other_inputs(checkpoint: str | None, train: object) -> None:
    if checkpoint is None or not provenance_of(train) or (record := InputRecord.read(Path(checkpoint))) is None:
        return
    keys = agreed_keys(_corpora(train).values())
    for key in (key for key in HOW_TO_ASK if keys.get(key) != record.keys.get(key)):
        warn(
            f"{checkpoint} was trained with {key} {record.keys.get(key)!r}, and these rows have {keys.get(key)!r}. "
            "Whatever this run saves records the new one, even if its weights are from before the change."
        )


def adapt_to_speech(args: Seq2SeqTrainingArguments, model: nn.Module, collator: Collator, has_clips: bool) -> None:
    """The rows say where their sound is and in which language, in columns that the model does not take."""
    if not (has_clips or isinstance(collator, SpeechCollator)):
        return
    args.remove_unused_columns = False
    if WhisperPrompt.of(base_model(model).generation_config).languages:
        args.target_language_from = args.target_language_from or LANGUAGE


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
