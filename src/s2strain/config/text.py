"""The text of a YAML or JSON config as entries whose scalars are not typed yet, within limits on its size."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from ..errors import InputError
from ..logs import LogOnce
from ..textfiles import DataFile, check_decoded

# With aliases expanded: a few hundred bytes of them can stand for millions of values.
MAX_CHARACTERS = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 20
_JSON_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*"|[{}:]|\r\n?|\n')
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

    def __init__(self, items: list[tuple[str, object]]) -> None:
        super().__init__(items)
        counts = Counter(key for key, _ in items)
        self.repeated = next((key for key, count in counts.items() if count > 1), None)


def _past_limits(where: str) -> InputError:
    return InputError(
        f"{where} is too large for a config. With aliases expanded, the limits are {MAX_CHARACTERS:,} characters, "
        f"{MAX_VALUES:,} values and {MAX_DEPTH} levels of nesting. An alias inside its own anchor never ends."
    )


class _Expander:
    """Turns what either parser gives into mappings, lists and text, and stops at the limits."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def __call__(self, node: object, where: str, depth: int = 1) -> object:
        inner = node.value if isinstance(node, yaml.Node) else node
        self._values += 1
        if isinstance(inner, str):
            self._characters += len(inner)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise _past_limits(where)
        if isinstance(inner, list) and isinstance(node, yaml.MappingNode | _JsonObject):
            return Fields([(self.key(key, where), self(value, where, depth + 1)) for key, value in inner])
        if isinstance(inner, list):
            return [self(item, where, depth + 1) for item in inner]
        if isinstance(node, yaml.ScalarNode) and not node.style:
            return Plain(inner)
        if isinstance(inner, str):
            return inner
        return Plain(json.dumps(inner))

    def key(self, node: object, where: str) -> str:
        if not isinstance(node, yaml.ScalarNode | str):
            raise InputError(f"{where}: a key must be text, not a list or a mapping.")
        return str(self(node, where))


def _compose(text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, yaml.BaseLoader)
    except (ValueError, OverflowError) as error:
        # A Windows path in double quotes can have one, as in "C:\U12345678".
        raise yaml.YAMLError("an escape is no character") from error


def read_value(text: str, where: str) -> object:
    """A flag's list or mapping."""
    try:
        return _Expander()(_compose(text), where)
    except yaml.YAMLError as error:
        raise InputError(f"{where}: {text!r} is neither JSON nor YAML.") from error
    except RecursionError as error:
        raise _past_limits(where) from error


def _lines_of_json_keys(text: str) -> Iterator[int]:
    """Of the outermost object, in JSON that is known to be valid."""
    line = 1
    depth = 0
    for token in _JSON_STRING_OR_MARK.findall(text):
        if token == "{":
            depth += 1
        elif token == "}":
            depth -= 1
        elif token.isspace():
            line += 1
        elif token == ":" and depth == 1:
            yield line


def _parse(file: DataFile, text: str) -> list[tuple[object, object, int]]:
    """Each key with its value and its line."""
    if file.suffix == ".json":
        root = json.loads(text, object_pairs_hook=_JsonObject, parse_int=Plain, parse_float=Plain, parse_constant=Plain)
        if isinstance(root, _JsonObject):
            return [(key, value, line) for (key, value), line in zip(root, _lines_of_json_keys(text), strict=True)]
    else:
        root = _compose(text)
        if isinstance(root, yaml.MappingNode):
            return [(key, value, key.start_mark.line + 1) for key, value in root.value]
    raise InputError(f"{file.path} must hold lines of the form `key: value`.")


def _not_yaml(path: str, text: str, error: yaml.YAMLError) -> InputError:
    mark = getattr(error, "problem_mark", None)
    where = f"{path}, line {mark.line + 1}" if mark else path
    message = f"{where}: not YAML: {getattr(error, 'problem', error)}."
    if "\xa0" in text:
        message += " The file has a no-break space, which YAML does not take for a space."
    elif "mapping values" in str(error):
        message += " Put a value that has a colon in quotes."
    return InputError(message)


def read_entries(path: str) -> list[tuple[str, Entry]]:
    file = DataFile(path)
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
        raise _not_yaml(path, text, error) from error
    except RecursionError as error:
        raise _past_limits(path) from error
    expand = _Expander()
    placed = ((key, value, f"{path}, line {line}") for key, value, line in fields)
    return [(expand.key(key, where), Entry(expand(value, where), where)) for key, value, where in placed]
