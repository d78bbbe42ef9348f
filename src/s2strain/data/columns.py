"""Find the source and the target among a row's columns."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .text import MAX_ROW_CHARACTERS, check_decoded, too_large


class Pair(NamedTuple):
    source: str
    references: list[str] | None
    """``None`` where the data has no targets."""


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The one name that is ``wanted`` but for letter case and spacing."""
    names = list(names)
    found = [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]
    if len(found) > 1:
        raise ValueError(f"{where}: the columns {found} could each be {wanted!r}. Rename all but one.")
    return found[0] if found else None


@dataclass(frozen=True)
class Columns:
    source: str | None = None
    target: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    target_required: bool = True

    def _candidates(self, side: str) -> list[str]:
        if (named := getattr(self, side)) is not None:
            return [named]
        language = getattr(self, f"{side}_lang")
        # mBART's en_XX is en in most data sets.
        return [side, *([language, language.split("_")[0]] if language else [])]

    def locate(self, names: Iterable[str], side: str, where: str) -> str | None:
        names = list(names)
        return next((found for name in self._candidates(side) if (found := find(names, name, where)) is not None), None)

    def needed(self, names: list[str], where: str) -> list[str]:
        """The columns to load, as others may hold images or sound. All of them, where ``pair`` must look further."""
        source, target = (self.locate(names, side, where) for side in ("source", "target"))
        if source is None or (target is None and self.target_required):
            return names
        return [name for name in names if name in (source, target)]

    def missing(self, names: Iterable[str], side: str, where: str, key: str = "column") -> ValueError:
        names, wanted = [name[:40] for name in names], self._candidates(side)[0]
        near = difflib.get_close_matches(wanted, names, n=1)
        return ValueError(
            f"{where}: no column {wanted!r} among {names[:20]}. "
            + (f"Did you mean {side}_{key}: {near[0]}?" if near else f"Name the right one with {side}_{key}.")
        )

    def pair(self, row: object, where: str) -> Pair:
        if not isinstance(row, Mapping):
            raise ValueError(f"{where}: expected an object with named fields, but found {str(row)[:40]!r}.")
        key, source = "column", self.locate(row, "source", where)
        if source is None and isinstance(inner := row.get(find(row, "translation", where)), Mapping):
            row, key, source = inner, "lang", self.locate(inner, "source", where)
        if source is None:
            raise self.missing(row, "source", where, key)
        if (target := self.locate(row, "target", where)) is None:
            if self.target_required:
                raise self.missing(row, "target", where, key)
            return Pair(_text(row[source], source, where), None)
        targets = row[target] if isinstance(row[target], list) else [row[target]]
        return Pair(_text(row[source], source, where), [_text(each, target, where) for each in targets])


def _text(value: object, column: str, where: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if not isinstance(value, str | int):
        raise ValueError(f"{where}: {column!r} holds a {type(value).__name__}, not text.")
    if len(text := str(value)) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    check_decoded(text, where)
    return text
