"""The text of a YAML or JSON config as entries whose scalars are not typed yet, within limits on its size."""

import json
from collections import Counter
from typing import NamedTuple

import yaml

from ..data.json_rows import read_events
from ..errors import InputError
from ..logs import LogOnce
from ..textfiles import DataFile, check_decoded

# With aliases expanded: a few hundred bytes of them can stand for millions of values.
MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH = 1_000_000, 50_000, 20
_log_once = LogOnce()


class Plain(str):
    """A scalar as it was written, without quotes."""


class Entry(NamedTuple):
    value: object
    where: str


class _JsonObject(list[tuple[str, object]]):
    """A JSON object, with its repeated keys."""


class Fields(dict[str, object]):
    """``repeated`` is a key that was written twice, of which the last value is kept."""

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        super().__init__(pairs)
        self.repeated = next((key for key, count in Counter(key for key, _ in pairs).items() if count > 1), None)


def _past_limits(where: str) -> InputError:
    return InputError(
        f"{where} is too large for a config. With aliases expanded, the limits are {MAX_CHARACTERS:,} characters, "
        f"{MAX_VALUES:,} values and {MAX_DEPTH} levels of nesting. An alias inside its own anchor never ends."
    )


class _Expander:
    """Turns what either parser gives into mappings, lists and text, and stops at the limits."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def __call__(self, node: object, where: str, depth: int = 1) -> object:
        inner = node.value if isinstance(node, yaml.Node) else node
        self._values += 1
        self._characters += len(inner) if isinstance(inner, str) else 0
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise _past_limits(where)
        if isinstance(inner, list) and isinstance(node, yaml.MappingNode | _JsonObject):
            return Fields([(self.key(key, where), self(value, where, depth + 1)) for key, value in inner])
        if isinstance(inner, list):
            return [self(item, where, depth + 1) for item in inner]
        if isinstance(node, yaml.ScalarNode):
            return inner if node.style else Plain(inner)
        return inner if isinstance(inner, str) else Plain(json.dumps(inner))

    def key(self, node: object, where: str) -> str:
        if not isinstance(node, yaml.ScalarNode | str):
            raise InputError(f"{where}: a key must be text, not a list or a mapping.")
        return str(self(node, where))


def read_value(text: str, where: str) -> object:
    """A flag's list or mapping."""
    try:
        return _Expander()(yaml.compose(text, yaml.BaseLoader), where)
    except yaml.YAMLError as error:
        raise InputError(f"{where}: {text!r} is neither JSON nor YAML.") from error
    except RecursionError as error:
        raise _past_limits(where) from error


def _parse(file: DataFile, text: str) -> list[tuple[object, object, int]] | None:
    """Each key with its value and its line."""
    if file.suffix != ".json":
        root = yaml.compose(text, yaml.BaseLoader)
        mapping = root.value if isinstance(root, yaml.MappingNode) else None
        return None if mapping is None else [(key, value, key.start_mark.line + 1) for key, value in mapping]
    fields = json.loads(text, object_pairs_hook=_JsonObject, parse_int=Plain, parse_float=Plain, parse_constant=Plain)
    if not isinstance(fields, _JsonObject):
        return None
    lines = [event.line for event in read_events(file) if event.kind == "map_key" and event.depth == 1]
    return [(key, value, line) for (key, value), line in zip(fields, lines, strict=True)]


def read_entries(path: str) -> list[tuple[str, Entry]]:
    file, expand = DataFile(path), _Expander()
    with file.open_text() as stream:
        text = stream.read(MAX_CHARACTERS + 1).removesuffix("\x1a")
    if len(text) > MAX_CHARACTERS:
        raise _past_limits(path)
    for number, line in enumerate(text.split("\n"), 1):
        check_decoded(line, f"{path}, line {number}")
    for remark in file.remarks.values():
        _log_once.warn(remark.replace("Set `encoding`", "Save it as UTF-8"))
    try:
        fields = _parse(file, text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg}.") from error
    except yaml.YAMLError as error:
        at = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        hint = " The file has a no-break space, which YAML does not take for a space." if "\xa0" in text else ""
        hint = hint or (" Put a value that has a colon in quotes." if "mapping values" in str(error) else "")
        raise InputError(f"{path}{at}: not YAML: {getattr(error, 'problem', error)}.{hint}") from error
    except RecursionError as error:
        raise _past_limits(path) from error
    if fields is None:
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    placed = ((key, value, f"{path}, line {line}") for key, value, line in fields)
    return [(expand.key(key, where), Entry(expand(value, where), where)) for key, value, where in placed]
