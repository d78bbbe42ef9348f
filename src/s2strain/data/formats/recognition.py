"""Which kind of rows ``prepare_data`` made, and whether a collator suits them."""

from typing import cast

from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    default_data_collator,
)

from ...errors import InputError
from ...models.kinds import Kind
from ...types import Collator
from ..provenance import provenance_of
from .speech import SpeechCollator

PADS_TOKENS = (DataCollatorForSeq2Seq, DataCollatorWithPadding)


def kind_of(*datasets: object) -> Kind | None:
    return next((Kind[part.kind] for dataset in datasets for part in provenance_of(dataset) if part), None)


def has_clips(*datasets: object) -> bool:
    return kind_of(*datasets) is Kind.SPEECH


def check_collator(dataset: object, collator: Collator) -> None:
    for_tokens = collator is default_data_collator or type(collator) in PADS_TOKENS
    if cast(object, collator) is SpeechCollator or (for_tokens and has_clips(dataset)):
        raise InputError("Clips from prepare_data need data_collator=SpeechCollator(processor).")
    if kind_of(dataset) is Kind.CHAT and isinstance(collator, DataCollatorForLanguageModeling):
        raise InputError(
            "DataCollatorForLanguageModeling would replace the labels from prepare_data, and train on the prompts too. "
            "Drop data_collator."
        )
