"""Tells from their tokens whether a collator has reordered its rows, as those that sort by length do."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..types import IGNORED, Inputs, Row

_COLUMNS = ("input_ids", "labels")
Marks = dict[str, list[bytes]]
"""For each column of token ids, each row's without padding."""


def _mark(ids: object, pad_token_id: int | None) -> bytes | None:
    if isinstance(ids, Tensor) and not ids.is_floating_point():
        ids = ids.cpu().numpy()
    if not isinstance(ids, np.ndarray) and not (isinstance(ids, list) and ids and type(ids[0]) is int):
        return None
    array = np.asarray(ids)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        return None
    return array[(array != IGNORED) & (array != pad_token_id)].astype(np.int64).tobytes()


def marks_of_rows(rows: list[Row], pad_token_id: int | None) -> Marks:
    """Taken before the collator runs, which may change the rows and their list in place."""
    if len(rows) < 2 or not all(isinstance(row, Mapping) for row in rows):
        return {}
    found = {name: [_mark(row.get(name), pad_token_id) for row in rows] for name in _COLUMNS}
    return {name: [mark or b"" for mark in marks] for name, marks in found.items() if None not in marks}


def order_in_batch(given: Marks, batch: Inputs, pad_token_id: int | None) -> list[int] | None:
    """Which given row each row of the batch is. ``None`` if they are in order, or their tokens were changed."""
    before = []
    after = []
    for name, marks in given.items():
        ids = batch.get(name)
        if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point():
            made = [_mark(row, pad_token_id) or b"" for row in ids.cpu().numpy()]
            if sorted(made) == sorted(marks):
                before.append(marks)
                after.append(made)
    if before == after:
        return None
    places: dict[tuple[bytes, ...], list[int]] = {}
    for place, key in enumerate(zip(*before, strict=True)):
        places.setdefault(key, []).append(place)
    order = [places[key].pop(0) for key in zip(*after, strict=True) if places.get(key)]
    return order if len(order) == len(before[0]) else None
