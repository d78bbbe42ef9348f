"""What a caller hands to a predictor, as examples without references."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from .audio import Clip, file_name
from .columns import Example
from .messages import is_conversation, read_messages, split_answer
from .tools import read_tools

Input = str | Sequence[Mapping[str, object]] | Path | bytes | np.ndarray | Mapping[str, object] | Example
"""A text, a list of messages, or a mapping of "messages" and "tools"; for speech, a path, a file's bytes, samples or an
audio cell; or a row already read."""


def as_python(cell: object) -> object:
    """pandas has NaN for an empty cell, and arrays for lists."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OU"):
        cell = cell.tolist()
    if isinstance(cell, float) and np.isnan(cell):
        return ""
    return cell


def _is_chat_row(given: object) -> bool:
    return isinstance(given, Mapping) and is_conversation(as_python(given.get("messages")))


def is_one(given: object, takes_audio: bool) -> bool:
    # Iterating over one gives the names of its columns.
    if hasattr(given, "columns"):
        raise InputError(f"Expected inputs, but found a {type(given).__name__}. Pass its column of sources.")
    if takes_audio:
        is_samples = getattr(given, "ndim", 0) == 1 and np.asarray(given).dtype.kind == "f"
        return is_samples or isinstance(given, str | Path | bytes | Mapping) or hasattr(given, "get_all_samples")
    if _is_chat_row(given):
        return True
    if isinstance(given, Mapping):
        raise InputError("Expected a text or a list of texts, but found a mapping. Pass its column of sources.")
    given = as_python(given)
    return isinstance(given, str) or (is_conversation(given) and bool({"role", "from"} & {*given[0]}))  # type: ignore[index]


def _chat(messages: Sequence[object], tools: object, where: str) -> Example:
    turns, _ = split_answer(read_messages(messages, where), needs_answer=False)
    return Example.of_chat(turns, None, read_tools(tools, where), where)._replace(references=None)


def as_examples(given: Iterable[object], rate: int | None) -> Iterator[Example]:
    """``rate`` is that of bare samples, and ``None`` for a model of text."""
    for number, each in enumerate(map(as_python, given), 1):
        where = f"Row {number}"
        if isinstance(each, Example):
            yield each
        elif isinstance(each, str) and (rate is None or not each.strip()):
            yield Example(each, None)
        elif rate is not None:
            yield Example(file_name(each, default=where), None, clip=Clip.of(each, where, (), rate))
        elif isinstance(each, list | tuple) and is_conversation(each):
            yield _chat(each, None, where)
        elif isinstance(each, Mapping) and _is_chat_row(each):
            yield _chat(each["messages"], each.get("tools"), where)
        else:
            raise InputError(f"{where}: expected text, but found {type(each).__name__}.")
