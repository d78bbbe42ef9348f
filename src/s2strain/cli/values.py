"""Flags and entries as values of their keys' types, not as YAML would guess."""

import re
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import NoneType, UnionType
from typing import Any

from ..config.checks import did_you_mean
from ..config.text import Entry, Plain, read_value
from ..errors import InputError
from .job import JOB_KEYS

Values = dict[str, Any]
"""A config: each key with a value of that key's own type."""
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Keys:
    """A command's keys with their types, where ``object`` stands for any, and their other spellings."""

    types: Mapping[str, object]
    aliases: Mapping[str, str]
    readers: Mapping[str, Callable[[str, object, str], object]] = field(default_factory=dict)
    """For keys with a structure of their own. Each is given the key, its value and where it stands."""

    def own_name(self, key: str, where: str) -> str:
        name = key.strip().lower().replace("-", "_")
        if (name := self.aliases.get(name, name)) not in self.types:
            raise InputError(f"{where}: unknown key {key!r}.{did_you_mean(name, [*self.types, *self.aliases])}")
        return name

    def typed(self, entries: Iterable[tuple[str, Entry]], repeats_allowed: bool) -> Values:
        values: Values = {}
        seen: dict[str, str] = {}
        for given, (value, where) in entries:
            key = self.own_name(given, where)
            if key in seen and not repeats_allowed:
                raise InputError(f"{where}: {key} is set twice; it is also at {seen[key]}.")
            seen[key] = where
            if key == "source_prefix" and isinstance(value, Plain) and value in _NULLS:
                value = ""
            if key in self.readers and not (isinstance(value, Plain) and value in _NULLS):
                values[key] = self.readers[key](key, value, where)
                continue
            try:
                values[key] = _convert(value, self.types[key])
            except ValueError as error:
                shown = (
                    "has no value"
                    if value is True or value == ""
                    else f"is {repr(value) if isinstance(value, str) else reprlib.repr(value)}"
                )
                raise InputError(f"{where}: {key} must be {error}, but {shown}.") from error
        return values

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
        value: Any = [Plain(word) for word in words]
        if not words:
            negated = key not in self.types and key.removeprefix("no_") in self.types
            key, value = (key.removeprefix("no_"), False) if negated else (key, True)
        elif len(words) == 1:
            value, name = value[0], self.aliases.get(key, key)
            choices = _choices(self.types.get(name))
            # A file or a column may have brackets in its name.
            is_name = name in JOB_KEYS and str in choices and not re.fullmatch(r"""\[.*[,"'].*\]""", value)
            if value.startswith(("{", "[")) and {dict, list, object} & set(choices) and not is_name:
                value = read_value(value, f"--{flag}")
        return key, Entry(value, f"--{flag}")


def _guess(value: object) -> object:
    """For values inside a mapping, whose types are not known."""
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value in _NULLS or value.lower() in ("true", "false"):
        return _BOOLEANS.get(value.lower())
    for number in (int, float):
        try:
            return number(value)
        except ValueError:
            pass
    return str(value)


def _choices(annotation: object) -> list[object]:
    union = typing.get_origin(annotation) in (typing.Union, UnionType)
    return [typing.get_origin(choice) or choice for choice in (typing.get_args(annotation) if union else [annotation])]


def _convert(value: object, annotation: object) -> object:
    if annotation is object:
        return _guess(value)
    choices = _choices(annotation)
    if isinstance(value, Plain) and value in _NULLS:
        if NoneType in choices:
            return None
        if value == "" and choices == [str]:
            return ""
        raise InputError("set")
    if isinstance(value, dict) and dict in choices:
        return _guess(value)
    if isinstance(value, list) and list in choices and all(isinstance(item, str) for item in value):
        return [str(item) for item in value]
    if isinstance(value, bool) and bool in choices:
        return value
    if isinstance(value, str):
        for choice in choices:
            if isinstance(choice, type) and issubclass(choice, Enum):
                if (name := value.strip().lower()) in (names := [member.value for member in choice]):
                    return name
                raise InputError(f"one of {', '.join(names)}")
        if bool in choices and value.strip().lower() in _BOOLEANS:
            return _BOOLEANS[value.strip().lower()]
        if (int in choices or float in choices) and (number := _number(value, whole=float not in choices)) is not None:
            return number
        if str in choices:
            return str(value)
        if list in choices:
            return value.replace(",", " ").split()
    wanted = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        dict: "a mapping",
        str: "text",
        list: "a list",
    }
    raise InputError(" or ".join(wanted[choice] for choice in choices if choice in wanted) or "set in Python")


def _number(text: str, whole: bool) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if number != number or (whole and not number.is_integer()):
        return None
    return int(number) if whole else number
