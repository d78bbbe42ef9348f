"""Read a flat YAML or JSON config and its flags. Each value is read as its key's type, not as YAML would guess."""

import difflib
import inspect
import json
import re
import reprlib
import typing
from dataclasses import fields
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

import yaml

from ..arguments import Seq2SeqTrainingArguments
from ..files import replace_file
from .config_text import Entry, Plain, read_entries, read_value
from .job import JOB_KEYS, Job

FORMAT = 1
Values = dict[str, Any]
"""A config: each key with a value of that key's own type."""
_ALIASES = {"text_column": "source_column", "summary_column": "target_column", "num_beams": "generation_num_beams"}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@cache
def _types() -> dict[str, object]:
    # From the classes, since HfArgumentParser narrows the types of the fields themselves.
    hints: dict[str, object] = {}
    for cls in (*reversed(Seq2SeqTrainingArguments.__mro__), Job):
        hints |= inspect.get_annotations(cls)
    known = {
        option.name: hints[option.name] for option in (*fields(Seq2SeqTrainingArguments), *fields(Job)) if option.init
    }
    # Upstream annotates these more narrowly than it reads them.
    wider = {"fsdp": bool | str | None, "resume_from_checkpoint": bool | str | None}
    return {**known, **wider, "generation_config": dict | str | None, "format": int}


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


def _read_flags(flags: list[str], types: dict[str, object]) -> list[tuple[str, Entry]]:
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise ValueError(f"Expected a flag such as --learning_rate, but got {word!r}.")
    entries = []
    for flag, *words in groups:
        key = flag.replace("-", "_")
        value: Any = [Plain(word) for word in words]
        if not words:
            negated = key not in types and key.removeprefix("no_") in types
            key, value = (key.removeprefix("no_"), False) if negated else (key, True)
        elif len(words) == 1:
            value = value[0]
            choices = _choices(types.get(_ALIASES.get(key, key)))
            # A file or a column may have brackets in its name.
            is_name = key in JOB_KEYS | {*_ALIASES} and str in choices and not re.fullmatch(r"""\[.*[,"'].*\]""", value)
            if value.startswith(("{", "[")) and {dict, list} & set(choices) and not is_name:
                value = read_value(value, f"--{flag}")
        entries.append((key, Entry(value, f"--{flag}")))
    return entries


def _choices(annotation: object) -> list[object]:
    union = typing.get_origin(annotation) in (typing.Union, UnionType)
    return [typing.get_origin(choice) or choice for choice in (typing.get_args(annotation) if union else [annotation])]


def _convert(value: object, annotation: object) -> object:
    choices = _choices(annotation)
    if isinstance(value, Plain) and value in _NULLS:
        if NoneType in choices:
            return None
        if value == "" and choices == [str]:
            return ""
        raise ValueError("set")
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
                raise ValueError(f"one of {', '.join(names)}")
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
    raise ValueError(" or ".join(wanted[choice] for choice in choices if choice in wanted) or "set in Python")


def _number(text: str, whole: bool) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if number != number or (whole and not number.is_integer()):
        return None
    return int(number) if whole else number


def check_key(key: str, where: str) -> str:
    """The key's own name, given any of its spellings."""
    types, name = _types(), key.strip().lower().replace("-", "_")
    if (name := _ALIASES.get(name, name)) not in types:
        near = difflib.get_close_matches(name, [*types, *_ALIASES], n=1)
        raise ValueError(f"{where}: unknown key {key!r}.{f' Did you mean {near[0]!r}?' if near else ''}")
    return name


def load_config(path: str, flags: list[str]) -> Values:
    types, values = _types(), {}
    for entries, repeats_allowed in ((read_entries(path), False), (_read_flags(flags, types), True)):
        seen: dict[str, str] = {}
        for given, (value, where) in entries:
            key = check_key(given, where)
            if key in seen and not repeats_allowed:
                raise ValueError(f"{where}: {key} is set twice; it is also at {seen[key]}.")
            seen[key] = where
            try:
                values[key] = _convert(value, types[key])
            except ValueError as error:
                shown = (
                    "has no value"
                    if value is True or value == ""
                    else f"is {repr(value) if isinstance(value, str) else reprlib.repr(value)}"
                )
                raise ValueError(f"{where}: {key} must be {error}, but {shown}.") from error
    if (found := values.pop("format", FORMAT)) != FORMAT:
        raise ValueError(f"{path} has format {found}, and this is format {FORMAT}: upgrade s2strain.")
    return values


def save_config(values: Values, path: Path) -> None:
    # Quoted throughout, as the reader takes a plain null or 1e3 by its key's type.
    lines = (f"{key}: {_inline(value)}\n" for key, value in {"format": FORMAT, **values}.items() if key != "hub_token")
    replace_file(path, lines)


def _inline(value: object) -> str:
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**31).strip()
    return json.dumps(value, ensure_ascii=False)
