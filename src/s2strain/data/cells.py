"""A row's cells by their columns' names, and as text."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..errors import InputError
from ..escaping import printable
from ..textfiles import MAX_ROW_CHARACTERS, check_decoded, too_large

_LISTED = 20


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The one name that is ``wanted`` but for letter case and spacing."""
    names = list(names)
    found = [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]
    if len(found) > 1:
        raise InputError(f"{where}: the columns {found} could each be {wanted!r}. Rename all but one.")
    return next(iter(found), None)


def find_all(names: Iterable[str], candidates: Iterable[str], where: str) -> list[str]:
    names = list(names)
    found = (find(names, candidate, where) for candidate in candidates)
    return [name for name in found if name is not None]


def find_first(names: Iterable[str], candidates: Iterable[str], where: str) -> str | None:
    names = list(names)
    found = (find(names, candidate, where) for candidate in candidates)
    return next((name for name in found if name is not None), None)


def is_among(name: str, candidates: Iterable[str]) -> bool:
    return _plain(name) in map(_plain, candidates)


def listed_columns(names: Sequence[str]) -> str:
    more = " ..." if len(names) > _LISTED else ""
    return printable(", ".join(name[:40] for name in names[:_LISTED]) + more)


def text_of(value: object, column: str, where: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        cure = "To train on it as it is written, store it as a string."
        if isinstance(value, dict) and all(str(key).isdigit() for key in value):
            cure = 'Each row must be an object of its own, as pandas writes them with orient="records".'
        raise InputError(f"{where}: {column!r} holds a {type(value).__name__}, not text. {cure}")
    text = str(value)
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    check_decoded(text, where)
    return text


def texts_of(value: object, column: str, where: str) -> list[str]:
    return [text_of(item, column, where) for item in (value if isinstance(value, list) else [value])]


def joined_text(value: object, column: str, where: str) -> str:
    """Of a cell that becomes a part of a source. A list has a line for each item."""
    if isinstance(value, float):
        return repr(value)
    return "\n".join(texts_of(value, column, where))
