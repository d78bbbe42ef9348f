"""Faults in a data set that can be named before any work is done."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import cast

import numpy as np
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from ..types import Collator, Row, Rows
from ..upstream.internals import arrow_row_numbers
from .lengths import is_stored, list_lengths


def check_data(dataset: Rows, name: str, collator: Collator, required: Sequence[str] = ()) -> None:
    """``required`` names columns besides the source. Only stored rows are looked at, as others are costly to build."""
    if isinstance(dataset, Sized) and len(dataset) == 0:
        raise ValueError(f"The {name} data set is empty. Check its file and any filter applied to it.")
    if is_stored(dataset):
        columns = dataset.column_names
    elif isinstance(dataset, list | tuple) and isinstance(dataset[0], Mapping):
        columns = list(dataset[0])
    else:
        return
    # Any other collator may make the columns itself.
    if type(collator) in (DataCollatorForSeq2Seq, DataCollatorWithPadding):
        for column in (cast(DataCollatorWithPadding, collator).tokenizer.model_input_names[0], *required):
            if column not in columns and not (column == "labels" and {"label", "label_ids"} & set(columns)):
                raise missing_column(column, name, columns)
    if "labels" in required and "labels" in columns and len(empty := _rows_without_labels(dataset)):
        raise ValueError(
            f"Row {empty[0]} of the {name} data set has no target tokens: its labels are empty (rows like it: "
            f"{len(empty)}). Filter such rows out, or end every target with the EOS token."
        )


def missing_column(column: str, name: str, columns: Sequence[str]) -> ValueError:
    return ValueError(
        f"The {name} data has no {column!r} column, only {', '.join(map(repr, columns))}. "
        "Tokenise it first: tokenizer(sources, text_target=targets) makes 'input_ids' and 'labels'."
    )


def _rows_without_labels(dataset: Rows) -> Sequence[int]:
    if not is_stored(dataset):
        labels = (row.get("labels") for row in cast(Iterable[Row], dataset))
        return [row for row, ids in enumerate(labels) if ids is None or (isinstance(ids, list) and not ids)]
    if (lengths := list_lengths(dataset, "labels")) is None:
        return []
    rows = arrow_row_numbers(dataset)
    return np.flatnonzero((lengths if rows is None else lengths[rows]) == 0).tolist()
