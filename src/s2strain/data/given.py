"""What a caller hands to a predictor, as examples without references."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from .columns import Columns
from .example import Example
from .messages import is_conversation

Input = str | Sequence[Mapping[str, object]] | Path | bytes | np.ndarray | Mapping[str, object] | Example
"""A text, a list of messages, or a row with columns; for speech, a path, a file's bytes, samples or an
audio cell; or a row already read."""


def as_python(cell: object) -> object:
    """pandas has NaN for an empty cell, and arrays for lists."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OU"):
        cell = cell.tolist()
    if isinstance(cell, float) and np.isnan(cell):
        return ""
    return cell


def _is_row(given: object) -> bool:
    """As opposed to a table's columns by name."""
    if not isinstance(given, Mapping):
        return False
    cells = list(map(as_python, given.values()))
    is_chat = any(is_conversation(cell) and bool({"role", "from"} & {*cell[0]}) for cell in cells)  # type: ignore[index]
    return is_chat or any(isinstance(cell, str) for cell in cells)


def is_one(given: object, takes_audio: bool) -> bool:
    # Iterating over one gives the names of its columns.
    if hasattr(given, "columns"):
        raise InputError(f"Expected inputs, but found a {type(given).__name__}. Pass its column of sources.")
    if takes_audio:
        is_samples = getattr(given, "ndim", 0) == 1 and np.asarray(given).dtype.kind in "fi"
        return is_samples or isinstance(given, str | Path | bytes | Mapping) or hasattr(given, "get_all_samples")
    if _is_row(given):
        return True
    if isinstance(given, Mapping):
        raise InputError("Expected a text or a list of texts, but found a mapping. Pass its column of sources.")
    given = as_python(given)
    return isinstance(given, str) or (is_conversation(given) and bool({"role", "from"} & {*given[0]}))  # type: ignore[index]


def _as_audio_row(given: object) -> Mapping[str, object]:
    """An audio cell may have a row's other columns among its keys."""
    if not isinstance(given, Mapping):
        return {"audio": given}
    is_cell = "array" in given or "bytes" in given
    return {**given, "audio": given} if is_cell else given


def as_examples(given: Iterable[object], columns: Columns) -> Iterator[Example]:
    for number, each in enumerate(map(as_python, given), 1):
        where = f"Row {number}"
        if isinstance(each, Example):
            yield each
        elif columns.audio is not None and each is not None:
            yield columns.example({name: as_python(cell) for name, cell in _as_audio_row(each).items()}, where)
        elif isinstance(each, str):
            yield Example(each, None)
        elif isinstance(each, list | tuple) and is_conversation(each):
            yield columns.example({"messages": each}, where)._replace(references=None)
        elif isinstance(each, Mapping):
            row = {name: as_python(cell) for name, cell in each.items()}
            yield columns.example(row, where)._replace(references=None, answer=None)
        else:
            raise InputError(
                f"{where}: expected {'a clip' if columns.audio else 'text'}, but found {type(each).__name__}."
            )
