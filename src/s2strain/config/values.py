"""Flags and entries as values of their keys' types, not as YAML would guess."""

import math
import os
import re
import reprlib
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType

from pydantic import TypeAdapter, ValidationError

from ..errors import InputError
from .checks import did_you_mean
from .data import PromptSettings, ReadingSettings, SetSettings
from .job import job_aliases, job_keys
from .keys import Settings, Values
from .text import Entry, Plain, read_value

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_SETS = ("train_sets", "validation_sets")
# In the order in which a key with several types tries them.
_SCALARS: dict[type, str] = {bool: "true or false", float: "a number", int: "a whole number", str: "text"}
_WORDS: dict[object, str] = {**_SCALARS, dict: "a mapping", list: "a list"}  # type: ignore[dict-item]


class _Mismatch(Exception):
    """Its text is what the value should have been."""


def types_of(*groups: type[Settings]) -> dict[str, object]:
    return {name: field.annotation for group in groups for name, field in group.model_fields.items()}


@dataclass(frozen=True)
class KeyTypes:
    """A command's keys with their types, where ``object`` stands for any, and their other spellings."""

    types: Mapping[str, object]
    aliases: Mapping[str, str]

    def own_name(self, key: str, where: str) -> str:
        name = key.strip().lower().replace("-", "_")
        name = self.aliases.get(name, name)
        if name not in self.types:
            raise InputError(f"{where}: unknown key {key!r}.{did_you_mean(name, [*self.types, *self.aliases])}")
        return name

    def typed(self, entries: Iterable[tuple[str, Entry]], repeats_allowed: bool = False) -> Values:
        values: Values = {}
        seen: dict[str, str] = {}
        for given, (value, where) in entries:
            key = self.own_name(given, where)
            if key in seen and not repeats_allowed:
                raise InputError(f"{where}: {key} is set twice; it is also at {seen[key]}.")
            seen[key] = where
            values[key] = self._value(key, value, where)
        return values

    def _value(self, key: str, value: object, where: str) -> object:
        if key == "source_prefix" and value == "":
            return ""
        if key in _SETS and not _is_null(value):
            return _typed_sets(key, value, where)
        try:
            return _convert(value, self.types[key])
        except _Mismatch as wanted:
            raise InputError(f"{where}: {key} must be {wanted}, but {_describe(value)}.") from None

    def read_mapping(self, given: Mapping[str, object], where: str) -> Values:
        """From Python, where the values have types already."""
        return self.typed((str(key), Entry(as_data(value), where)) for key, value in given.items())

    def read_flags(self, flags: list[str]) -> Values:
        groups: list[list[str]] = []
        for word in flags:
            if word.startswith("--"):
                groups.append(word[2:].split("=", 1))
            elif groups:
                groups[-1].append(word)
            else:
                raise InputError(f"Expected a flag such as --key value, but got {word!r}.")
        return self.typed([self._entry(flag, words) for flag, *words in groups], repeats_allowed=True)

    def _entry(self, flag: str, words: list[str]) -> tuple[str, Entry]:
        key = flag.replace("-", "_")
        where = f"--{flag}"
        if not words:
            if key not in self.types and key.removeprefix("no_") in self.types:
                return key.removeprefix("no_"), Entry(False, where)
            return key, Entry(True, where)
        if len(words) > 1:
            return key, Entry(list(map(Plain, words)), where)
        if self._is_structure(self.aliases.get(key, key), words[0]):
            return key, Entry(read_value(words[0], where), where)
        return key, Entry(Plain(words[0]), where)

    def _is_structure(self, name: str, word: str) -> bool:
        choices = _choices(self.types.get(name))
        if not word.startswith(("{", "[")) or not {dict, list, object} & set(choices):
            return False
        # A file or a column may have brackets in its name.
        return name not in job_keys() or str not in choices or bool(re.fullmatch(r"""\[.*[,"'].*\]""", word))


def _describe(value: object) -> str:
    if value is True or value == "":
        return "has no value"
    return f"is {value!r}" if isinstance(value, str) else f"is {reprlib.repr(value)}"


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, Plain) and value in _NULLS)


def as_data(value: object) -> object:
    """What JSON can store in its place."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_data, value))
    # NumPy's numbers and arrays, and a GenerationConfig.
    for method in ("tolist", "to_diff_dict"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def guess(value: object) -> object:
    """For values whose types are not known, such as those inside a mapping."""
    if isinstance(value, dict):
        return {key: guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(guess, value))
    if not isinstance(value, Plain):
        return value
    if value in _NULLS or value.lower() in ("true", "false"):
        return {"true": True, "false": False}.get(value.lower())
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return str(value)


def _choices(annotation: object) -> list[object]:
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        return [choice for own in typing.get_args(annotation) for choice in _choices(own)]
    return [typing.get_origin(annotation) or annotation]


def _convert(value: object, annotation: object) -> object:
    choices = _choices(annotation)
    if object in choices or (isinstance(value, dict) and dict in choices):
        return guess(value)
    if _is_null(value):
        if NoneType in choices:
            return None
        if value == "" and choices == [str]:
            return ""
        raise _Mismatch("set")
    if isinstance(value, list) and list in choices and all(isinstance(item, str | int) for item in value):
        return list(map(str, value))
    for choice in choices:
        if isinstance(choice, type) and issubclass(choice, Enum):
            return _member(value, choice)
    for kind in _SCALARS:
        if kind in choices:
            with suppress(ValidationError, _Mismatch):
                return _scalar(value, kind)
    if isinstance(value, str) and list in choices:
        return value.replace(",", " ").split()
    raise _Mismatch(" or ".join(_WORDS[choice] for choice in choices if choice in _WORDS) or "set in a script")


def _member(value: object, options: type[Enum]) -> str:
    names = [member.value for member in options]
    name = str(value).strip().lower()
    if name not in names:
        raise _Mismatch(f"one of {', '.join(names)}")
    return name


@cache
def _adapter(kind: type) -> TypeAdapter[object]:
    return TypeAdapter(kind)


def _scalar(value: object, kind: type) -> object:
    if isinstance(value, bool) and kind is not bool:
        raise _Mismatch
    if kind is str and isinstance(value, str | int):
        return str(value)
    if isinstance(value, str):
        value = value.strip()
    # pydantic would take a file or a run that is called "t" for true.
    if kind is bool and isinstance(value, str) and value.isalpha() and len(value) == 1:
        raise _Mismatch
    # As in 1e3.
    if kind is int and isinstance(value, str) and not value.isdigit():
        value = _scalar(value, float)
    found = _adapter(kind).validate_python(value)
    if isinstance(found, float) and math.isnan(found):
        raise _Mismatch
    return found


def _typed_sets(key: str, given: object, where: str) -> dict[str, Values]:
    if not isinstance(given, dict) or not given:
        raise InputError(f"{where}: {key} must give each set a name, as in `{key}: {{news: {{file: news.jsonl}}}}`.")
    repeated = getattr(given, "repeated", None)
    if repeated:
        raise InputError(f"{where}: {key} has two sets called {repeated}.")
    for name in given:
        # It becomes part of log keys and of file names.
        if not re.fullmatch(r"\w[\w.-]*", name) or name == "mean":
            raise InputError(
                f"{where}: {name!r} cannot name a set. Use letters, digits, '_', '-' and '.', but not mean."
            )
    return {name: _typed_set(own, key.removesuffix("_sets"), f"{where}: {key}: {name}") for name, own in given.items()}


def _typed_set(given: object, split: str, where: str) -> Values:
    if not isinstance(given, dict):
        given = {"file": given}
    repeated = getattr(given, "repeated", None)
    if repeated:
        raise InputError(f"{where}: {repeated} is set twice.")
    if "weight" in given:
        raise InputError(f"{where}: weights go in one key beside the sets, as in `dataset_weights: {{news: 3, ...}}`.")
    aliases = {**job_aliases(), f"{split}_file": "file", f"{split}_target_file": "target_file"}
    keys = KeyTypes(types_of(SetSettings, PromptSettings, ReadingSettings), aliases)
    merged = given.get("<<", [])
    if not isinstance(merged, list):
        merged = [merged]
    values: Values = {}
    for part in (*reversed(merged), given):
        if not isinstance(part, dict):
            raise InputError(f"{where}: << must be followed by an alias of a mapping.")
        values |= keys.typed((key, Entry(value, where)) for key, value in part.items() if key != "<<")
    if values.get("source_prefix", "") is None:
        values["source_prefix"] = ""
    if bool(values.get("file")) == bool(values.get("dataset_name")):
        raise InputError(f"{where}: give either file or dataset_name.")
    try:
        SetSettings.of(values)
        reading = ReadingSettings.of(values)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return values | reading.model_dump(include={*values})
