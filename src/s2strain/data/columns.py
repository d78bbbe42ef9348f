"""Find the source and the target among a row's columns."""

import difflib
import json
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, Remarks, check_decoded, too_large
from ..types import Row
from .audio import Clip
from .messages import Message, ends_with_answer, is_conversation, last_question, read_messages, split_answer

_SPEECH_COLUMNS = {
    "source": ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "source"),
    "target": ("transcript", "transcription", "sentence", "text", "target"),
}
_CHAT_COLUMNS = ("messages", "conversations")


class Example(NamedTuple):
    source: str
    references: list[str] | None
    """``None`` where the data has no targets."""
    turns: list[Message] | None = None
    """Of a conversation, all before the answer. ``source`` is then its last question."""
    clip: Clip | None = None
    """Of speech. ``source`` is then its file's name, as written."""
    where: str = ""
    """For either, the row."""


Examples = Iterator[Example | None]
"""``None`` stands for an empty row."""


def checksums(pairs: Iterable[Example]) -> dict[str, int]:
    """Of the texts alone, whatever file they came from and whatever model reads them."""
    sources = references = 0
    for pair in pairs:
        sources = zlib.crc32(json.dumps(pair.source).encode(), sources)
        texts = [text for text in pair.references or () if text.strip()]
        references = zlib.crc32(json.dumps(texts).encode(), references)
    return {"sources": sources, "references": references}


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The one name that is ``wanted`` but for letter case and spacing."""
    names = list(names)
    found = [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]
    if len(found) > 1:
        raise InputError(f"{where}: the columns {found} could each be {wanted!r}. Rename all but one.")
    return found[0] if found else None


@dataclass(frozen=True)
class AudioColumns:
    """``folders`` are where relative paths may begin. ``named`` and ``usual`` give columns for language and task."""

    folders: tuple[Path, ...]
    named: dict[str, str]
    usual: tuple[str, ...]

    def find(self, names: Iterable[str], where: str) -> dict[str, str]:
        found = {key: find(names, self.named.get(key, key), where) for key in (*self.named, *self.usual)}
        if lacking := next((key for key in self.named if found[key] is None), None):
            raise InputError(f"{where}: no column {self.named[lacking]!r}. Name the right one with {lacking}_column.")
        return {key: name for key, name in found.items() if name is not None}


@dataclass(frozen=True)
class Columns:
    source: str | None = None
    target: str | list[str] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    split: str = "validation"
    audio: AudioColumns | None = None
    """Set if the sources are sound."""
    usual_source: str | None = field(default=None, repr=False)
    """Is tried first, unless ``source`` is set."""
    sources_only: bool = field(default=False, repr=False)
    remarks: Remarks = field(default_factory=dict, repr=False, compare=False)
    headers: list[list[str]] = field(default_factory=list, repr=False, compare=False)
    """The first rows that were dropped from shards whose columns go by number."""

    @property
    def target_required(self) -> bool:
        return self.split != "test"

    def _named(self, side: str) -> list[str]:
        named = getattr(self, side)
        return [] if named is None else [named] if isinstance(named, str) else named

    def _candidates(self, side: str) -> list[str]:
        language = getattr(self, f"{side}_lang")
        # mBART's en_XX is en in most data sets.
        usual = [self.usual_source] if side == "source" and self.usual_source else []
        spoken = _SPEECH_COLUMNS[side] if self.audio else ()
        return self._named(side)[:1] or [
            *usual,
            *(spoken or [side]),
            *([language, language.split("_")[0]] if language else []),
        ]

    @property
    def numbers(self) -> list[int] | None:
        """The places of the source and the targets, if all that are named are numbers."""
        named = [*self._named("source"), *self._named("target")]
        numbered = self.source is not None and all(re.fullmatch("[0-9]{1,4}", name) for name in named)
        return [int(name) for name in named] if numbered else None

    def locate(self, names: Iterable[str], side: str, where: str) -> str | None:
        names = list(names)
        return next((found for name in self._candidates(side) if (found := find(names, name, where)) is not None), None)

    def beside(self, file: str) -> "Columns":
        """For the rows of this file, in whose folder their audio is looked for first."""
        if self.audio is None or self.audio.folders:
            return self
        return replace(self, audio=replace(self.audio, folders=(Path(file).parent, Path())))

    def needed(self, names: list[str], where: str) -> list[str]:
        """The columns to load, as others may hold images or sound. All of them, where ``pair`` must look further."""
        if self.locate(names, "source", where) is None or (self.source is None and {*_CHAT_COLUMNS} & {*names}):
            return names
        # A conversation holds its own answer.
        if self.source and self.target_required and self.locate(names, "target", where) is None:
            return names
        chosen = [*self.choose(names, where), *(self.audio.find(names, where).values() if self.audio else ())]
        return [name for name in names if name in chosen]

    def missing(self, names: Iterable[str], side: str, where: str, key: str = "column", wanted: str = "") -> str:
        names, wanted = [name[:40] for name in names], wanted or self._candidates(side)[-1 if key == "lang" else 0]
        if {"role", "content"} <= {*names}:
            return f'{where}: each conversation must be one row, of the form {{"messages": [...]}}.'
        near = difflib.get_close_matches(wanted, names, n=1)
        option = f"{_SPEECH_COLUMNS[side][0] if self.audio else side}_{key}"
        return f"{where}: no column {wanted!r} among {names[:20]}. " + (
            f"Did you mean {option}: {near[0]}?" if near else f"Name the right one with {option}."
        )

    def choose(self, names: Iterable[str], where: str, key: str = "column") -> list[str]:
        """The source's name, then the targets'."""
        names = list(names)
        if (source := self.locate(names, "source", where)) is None:
            raise InputError(self.missing(names, "source", where, key))
        if self.sources_only:
            return [source]
        if (target := self.locate(names, "target", where)) is None:
            if self.target_required:
                raise InputError(self.missing(names, "target", where, key))
            # A test set may have no references, so this is no error.
            if "target" not in self.remarks and (self.target or self.target_lang or _near_target(tuple(names))):
                self.remarks["target"] = f"{self.missing(names, 'target', where, key)} Without it there are no scores."
            return [source]
        chosen = [source, target]
        for wanted in self._named("target")[1:]:
            if (found := find(names, wanted, where)) is not None:
                chosen.append(found)
            # Training needs only the first of several.
            elif self.split != "train":
                raise InputError(self.missing(names, "target", where, key, wanted))
        return chosen

    def pair(self, row: object, where: str) -> Example:
        if not isinstance(row, Mapping):
            raise InputError(f"{where}: expected an object with named fields, but found {reprlib.repr(row)[:40]}.")
        if (name := self._conversation_in(row, where)) is not None:
            return self._conversation(row, name, where)
        key, nested = "column", self.locate(row, "source", where) is None
        if nested and isinstance(inner := row.get(find(row, "translation", where)), Mapping):
            row, key = inner, "lang"
        source, *targets = self.choose(row, where, key)
        references = _texts(row, targets, where) if targets else None
        given = (
            row[source]
            if self.audio and not isinstance(row[source], str | int | None)
            else _text(row[source], source, where)
        )
        return self.of(given, references, where, row)

    def of(self, source: object, references: list[str] | None, where: str, row: Row | None = None) -> Example:
        """From a row's cells, once they have been found."""
        if self.audio is None or (isinstance(source, str) and not source.strip()):
            return Example(str(source), references)
        spoken = self.audio.find(row or (), where)
        cells = {key: _text((row or {})[name], name, where).strip() or None for key, name in spoken.items()}
        clip = replace(
            Clip.of(source, where, self.audio.folders), language=cells.get("language"), task=cells.get("task")
        )
        name = source.get("path") if isinstance(source, Mapping) else source
        return Example(
            str(name) if isinstance(name, str | Path) else where.rpartition(", ")[2], references, clip=clip, where=where
        )

    def _conversation_in(self, row: Row, where: str) -> str | None:
        source = self.locate(row, "source", where)
        if source is not None and is_conversation(row[source]):
            return source
        # In many data sets of chats, "source" says where a row came from.
        if self.audio or self.source or (source and self.locate(row, "target", where)):
            return None
        names = (find(row, usual, where) for usual in _CHAT_COLUMNS)
        if (name := next(filter(None, names), None)) is not None and not isinstance(row[name], list | None):
            raise InputError(f"{where}: {name!r} must be a list of messages, each with its role and content.")
        return name

    def _conversation(self, row: Row, name: str, where: str) -> Example:
        turns, target = read_messages(row[name] or (), where), self.locate(row, "target", where)
        system = _text(row.get(find(row, "system", where) or ""), "system", where)
        if system.strip() and turns and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        if target is None or self.sources_only or ends_with_answer(turns):
            turns, references = split_answer(turns, self.target_required)
        elif is_conversation(row[target]):
            references = [read_messages(row[target], where)[-1]["content"]]
        else:
            references = _texts(row, [target], where)
        # In test data, conversations with an answer and without one may alternate.
        return Example(last_question(turns), references or [], turns, where=where)


def _texts(row: Row, names: list[str], where: str) -> list[str]:
    lists = ((name, row[name] if isinstance(row[name], list) else [row[name]]) for name in names)
    return [_text(each, name, where) for name, values in lists for each in values]


@lru_cache(maxsize=64)
def _near_target(names: tuple[str, ...]) -> bool:
    return any(difflib.get_close_matches(usual, names, n=1) for usual in ("target", "reference", "tgt"))


def _text(value: object, column: str, where: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if not isinstance(value, str | int):
        raise InputError(
            f"{where}: {column!r} holds a {type(value).__name__}, not text. Each row must be an object of its own, "
            'as pandas writes them with orient="records".'
        )
    if len(text := str(value)) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    check_decoded(text, where)
    return text
