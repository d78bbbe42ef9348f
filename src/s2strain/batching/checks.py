"""Faults in a data set that can be named before any work is done."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import permutations
from typing import cast

import numpy as np
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase

from ..data.formats.recognition import PADS_TOKENS, check_collator
from ..data.unknown import REPORTED, UnknownTokens
from ..errors import InputError
from ..logs import LogOnce
from ..types import Collator, Row, Rows
from .lengths import is_stored, list_lengths, reads_arrow_directly, shown_rows
from .targets import stored_rows, targets_of

_MODEL_COLUMNS = ("input_ids", "attention_mask", "decoder_input_ids", "labels")


def check_data(dataset: Rows, name: str, collator: Collator, required: Sequence[str] = ()) -> None:
    """``required`` names columns besides the source. Only stored rows are looked at, as others are costly to build."""
    if isinstance(dataset, Sized) and len(dataset) == 0:
        raise InputError(f"The {name} data set is empty. Check its file and any filter applied to it.")
    check_collator(dataset, collator)
    columns = _stored_columns(dataset)
    if columns is None:
        return
    # Any other collator may make the columns itself.
    if type(collator) in PADS_TOKENS:
        for column in (cast(DataCollatorWithPadding, collator).tokenizer.model_input_names[0], *required):
            if column not in columns and not (column == "labels" and {"label", "label_ids"} & set(columns)):
                raise missing_column(column, name, columns)
    if "labels" not in required or "labels" not in columns:
        return
    empty = _rows_without_labels(dataset)
    if empty:
        raise InputError(
            f"Row {empty[0]} of the {name} data set has no target tokens: its labels are empty (rows like it: "
            f"{len(empty)}). Filter such rows out, or end every target with the EOS token."
        )


def check_same_columns(corpora: Mapping[str, Rows]) -> None:
    """Rows of all corpora meet in one batch, and collators go by its first row."""
    known = {}
    for name, rows in corpora.items():
        columns = _stored_columns(rows)
        if columns:
            known[name] = set(columns).intersection(_MODEL_COLUMNS)
    for (one, own), (other, theirs) in permutations(known.items(), 2):
        lacking = sorted(own - theirs)
        if lacking:
            raise InputError(
                f"The corpus {one!r} has the column {lacking[0]!r}, and {other!r} lacks it. Add or drop it."
            )


def _stored_columns(dataset: Rows) -> list[str] | None:
    if is_stored(dataset):
        return dataset.column_names
    if isinstance(dataset, list | tuple) and isinstance(dataset[0], Mapping):
        return list(dataset[0])
    return None


def warn_of_unknown_labels(
    dataset: Rows, name: str, tokenizer: PreTrainedTokenizerBase | None, log_once: LogOnce
) -> None:
    """From a sample of the training rows, if they are stored."""
    if tokenizer is None or not log_once.is_new(f"unknown labels in {name}"):
        return
    if is_stored(dataset) and dataset in REPORTED:
        return
    targets = targets_of(stored_rows(dataset, sampled=True), decoder_only=False)
    rows = [[token for token in target.ids if token != tokenizer.pad_token_id] for target in targets]
    if not rows:
        return
    unknown = UnknownTokens()
    unknown.add(tokenizer, rows)
    warning = unknown.warning(f"The {name} data", "target")
    if warning:
        log_once.warn(warning)


def missing_column(column: str, name: str, columns: Sequence[str]) -> InputError:
    return InputError(
        f"The {name} data has no {column!r} column, only {', '.join(map(repr, columns))}. "
        "Tokenise it first: tokenizer(sources, text_target=targets) makes 'input_ids' and 'labels'."
    )


def _rows_without_labels(dataset: Rows) -> Sequence[int]:
    if not (is_stored(dataset) and reads_arrow_directly()):
        labels = (row.get("labels") for row in cast(Iterable[Row], dataset))
        return [row for row, ids in enumerate(labels) if ids is None or (isinstance(ids, list) and not ids)]
    lengths = list_lengths(dataset, "labels")
    if lengths is None:
        return []
    return np.flatnonzero(lengths[shown_rows(dataset)] == 0).tolist()
