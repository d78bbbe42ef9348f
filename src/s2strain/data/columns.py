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

from ..config.choices import ROW_RULES
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, Remarks, check_decoded, too_large
from ..types import Message, Options, Row
from .audio import Clip, file_name
from .messages import (
    ends_with_answer,
    is_conversation,
    is_plain,
    last_question,
    read_messages,
    split_answer,
    text_of_answer,
)
from .tools import read_tools

_SPEECH_COLUMNS = {
    "source": ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "source"),
    "target": ("transcript", "transcription", "sentence", "text", "target"),
}
_CHAT_COLUMNS = ("messages", "conversations")
_TOOL_COLUMNS = ("tools", "functions")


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
    answer: Message | None = None
    """If it is more than its text, which is the reference."""
    tools: list[Options] | None = None

    @classmethod
    def of_chat(cls, turns: list[Message], answer: Message | None, tools: list[Options], where: str) -> "Example":
        # In test data, conversations with an answer and without one may alternate.
        references = [] if answer is None else [text_of_answer(answer)]
        whole = None if answer is None or is_plain(answer) else answer
        return cls(last_question(turns), references, turns, None, where, whole, tools or None)


Examples = Iterator[Example | None]
"""``None`` stands for an empty row."""


def checksums(examples: Iterable[Example]) -> dict[str, int]:
    """Of the texts alone, whatever file they came from and whatever model reads them."""
    sources = 0
    references = 0
    for example in examples:
        sources = zlib.crc32(json.dumps(example.source).encode(), sources)
        texts = [text for text in example.references or () if text.strip()]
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
    return next(iter(found), None)


def _find_first(names: list[str], candidates: Iterable[str], where: str) -> str | None:
    for candidate in candidates:
        found = find(names, candidate, where)
        if found is not None:
            return found
    return None


@dataclass(frozen=True)
class AudioColumns:
    """``folders`` are where relative paths may begin. ``named`` and ``usual`` give columns for language and task."""

    folders: tuple[Path, ...]
    named: dict[str, str]
    usual: tuple[str, ...]

    def find(self, names: Iterable[str], where: str) -> dict[str, str]:
        found = {key: find(names, self.named.get(key, key), where) for key in (*self.named, *self.usual)}
        for key, name in self.named.items():
            if found[key] is None:
                raise InputError(f"{where}: no column {name!r}. Name the right one with {key}_column.")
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
    row_rules: int = ROW_RULES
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
        if isinstance(named, str):
            return [named]
        return named or []

    def _candidates(self, side: str) -> list[str]:
        named = self._named(side)
        if named:
            return named[:1]
        candidates = []
        if side == "source" and self.usual_source:
            candidates.append(self.usual_source)
        candidates += _SPEECH_COLUMNS[side] if self.audio else [side]
        language = getattr(self, f"{side}_lang")
        if language:
            # mBART's en_XX is en in most data sets.
            candidates += [language, language.split("_")[0]]
        return candidates

    @property
    def numbers(self) -> list[int] | None:
        """The places of the source and the targets, if all that are named are numbers."""
        named = [*self._named("source"), *self._named("target")]
        if self.source is None or not all(re.fullmatch("[0-9]{1,4}", name) for name in named):
            return None
        return [int(name) for name in named]

    def locate(self, names: Iterable[str], side: str, where: str) -> str | None:
        return _find_first(list(names), self._candidates(side), where)

    def beside(self, file: str) -> "Columns":
        """For the rows of this file, in whose folder their audio is looked for first."""
        if self.audio is None or self.audio.folders:
            return self
        return replace(self, audio=replace(self.audio, folders=(Path(file).parent, Path())))

    def needed(self, names: list[str], where: str) -> list[str]:
        """The columns to load, as others may hold images or sound. All of them, where ``example`` must look further."""
        if self.locate(names, "source", where) is None or (self.source is None and {*_CHAT_COLUMNS} & {*names}):
            return names
        # A conversation holds its own answer.
        if self.source and self.target_required and self.locate(names, "target", where) is None:
            return names
        chosen = self.choose(names, where)
        if self.audio:
            chosen += self.audio.find(names, where).values()
        return [name for name in names if name in chosen]

    def missing(self, names: Iterable[str], side: str, where: str, key: str = "column", wanted: str = "") -> str:
        names = [name[:40] for name in names]
        wanted = wanted or self._candidates(side)[-1 if key == "lang" else 0]
        if {"role", "content"} <= {*names}:
            return f'{where}: each conversation must be one row, of the form {{"messages": [...]}}.'
        option = f"{_SPEECH_COLUMNS[side][0] if self.audio else side}_{key}"
        near = difflib.get_close_matches(wanted, names, n=1)
        cure = f"Name the right one with {option}."
        if near:
            cure = f"Did you mean {option}: {near[0]}?"
        return f"{where}: no column {wanted!r} among {names[:20]}. {cure}"

    def choose(self, names: Iterable[str], where: str, key: str = "column") -> list[str]:
        """The source's name, then the targets'."""
        names = list(names)
        source = self.locate(names, "source", where)
        if source is None:
            raise InputError(self.missing(names, "source", where, key))
        if self.sources_only:
            return [source]
        target = self.locate(names, "target", where)
        if target is None:
            if self.target_required:
                raise InputError(self.missing(names, "target", where, key))
            # A test set may have no references, so this is no error.
            if "target" not in self.remarks and (self.target or self.target_lang or _near_target(tuple(names))):
                self.remarks["target"] = f"{self.missing(names, 'target', where, key)} Without it there are no scores."
            return [source]
        chosen = [source, target]
        for wanted in self._named("target")[1:]:
            found = find(names, wanted, where)
            if found is not None:
                chosen.append(found)
            # Training needs only the first of several.
            elif self.split != "train":
                raise InputError(self.missing(names, "target", where, key, wanted))
        return chosen

    def example(self, row: object, where: str) -> Example:
        if not isinstance(row, Mapping):
            raise InputError(f"{where}: expected an object with named fields, but found {reprlib.repr(row)[:40]}.")
        conversation_column = self._conversation_in(row, where)
        if conversation_column is not None:
            return self._conversation(row, conversation_column, where)
        key = "column"
        if self.locate(row, "source", where) is None:
            translation = row.get(find(row, "translation", where))
            if isinstance(translation, Mapping):
                row = translation
                key = "lang"
        source_column, *target_columns = self.choose(row, where, key)
        references = None
        if target_columns:
            references = _texts(row, target_columns, where)
        source = row[source_column]
        if not self.audio or isinstance(source, str | int | None):
            source = _text(source, source_column, where)
        return self.example_of_cells(source, references, where, row)

    def example_of_cells(self, source: object, references: list[str] | None, where: str, row: Row) -> Example:
        """``row`` is for a clip's language and task."""
        if self.audio is None or (isinstance(source, str) and not source.strip()):
            return Example(str(source), references)
        spoken = {
            key: _text(row[name], name, where).strip() or None for key, name in self.audio.find(row, where).items()
        }
        clip = Clip.of(source, where, self.audio.folders)
        clip = replace(clip, language=spoken.get("language"), task=spoken.get("task"))
        name = file_name(source, default=where.rpartition(", ")[2])
        return Example(name, references, clip=clip, where=where)

    def _conversation_in(self, row: Row, where: str) -> str | None:
        source = self.locate(row, "source", where)
        if source is not None and is_conversation(row[source]):
            return source
        # In many data sets of chats, "source" says where a row came from.
        if self.audio or self.source or (source and self.locate(row, "target", where)):
            return None
        name = _find_first(list(row), _CHAT_COLUMNS, where)
        if name is not None and not isinstance(row[name], list | None):
            raise InputError(f"{where}: {name!r} must be a list of messages, each with its role and content.")
        return name

    def _conversation(self, row: Row, name: str, where: str) -> Example:
        texts_only = self.row_rules == 1
        turns = read_messages(row[name] or (), where, texts_only)
        target = self.locate(row, "target", where)
        system = _text(row.get(find(row, "system", where) or ""), "system", where)
        if system.strip() and turns and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        tools = [] if texts_only else read_tools(row.get(_find_first(list(row), _TOOL_COLUMNS, where) or ""), where)
        if target is None or self.sources_only or ends_with_answer(turns):
            return Example.of_chat(*split_answer(turns, self.target_required), tools, where)
        if is_conversation(row[target]):
            return Example.of_chat(turns, read_messages(row[target], where, texts_only)[-1], tools, where)
        return Example.of_chat(turns, None, tools, where)._replace(references=_texts(row, [target], where))


def _texts(row: Row, names: list[str], where: str) -> list[str]:
    texts = []
    for name in names:
        values = row[name] if isinstance(row[name], list) else [row[name]]
        texts += [_text(value, name, where) for value in values]
    return texts


@lru_cache(maxsize=64)
def _near_target(names: tuple[str, ...]) -> bool:
    return any(difflib.get_close_matches(usual, names, n=1) for usual in ("target", "reference", "tgt"))


def _text(value: object, column: str, where: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        raise InputError(
            f"{where}: {column!r} holds a {type(value).__name__}, not text. Each row must be an object of its own, "
            'as pandas writes them with orient="records".'
        )
    text = str(value)
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    check_decoded(text, where)
    return text
