"""JSON Lines and JSON, read a row at a time. Numbers stay as they were written."""

import json
import re
import string
from collections.abc import Callable, Generator, Iterator
from enum import Enum, auto
from itertools import accumulate, chain, pairwise, takewhile
from typing import TextIO

import ijson

from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, DataFile, check_decoded, too_large
from ..types import Nested

MAX_DEPTH = 500
_CHUNK = 2**16
_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|NaN|-?Infinity)")
_HALF_A_CHARACTER = re.compile(r"(?i)\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f])")
_IN_NUMBERS_AND_ESCAPES = string.ascii_letters + string.digits + "\\.+-"
_DEPTH_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}
# No text has it, as Unicode keeps it for use inside programs.
_BEFORE_NUMBER = "\ufdd0"


class _Shape(Enum):
    ROW = auto()
    ROWS_BY_ID = auto()
    HOLDS_ARRAY = auto()


class Number(str):
    """As it was written."""


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number)


def is_one_document(file: DataFile) -> bool:
    """As opposed to JSON Lines, which are often named .json. That shows only where the second row starts."""
    with file.open_text() as text:
        head = text.read(_CHUNK).lstrip()
        if head.startswith("{"):
            head += text.readline(MAX_ROW_CHARACTERS) + text.read(_CHUNK)
    if head.startswith("["):
        return True
    return bool(head) and file.suffix == ".json" and not re.match(r"\{.*\}[ \t]*[\r\n]\s*\{", head)


def read_json(file: DataFile, is_column: Callable[[str], bool] = lambda key: False) -> Iterator[tuple[int, object]]:
    """Each row with the number of its line, or in one document with its own number. An empty line is ``None``."""
    if is_one_document(file):
        yield from enumerate(_document_rows(file, is_column), 1)
        return
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            yield number, None
            continue
        try:
            yield number, _DECODER.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _not_json(f"{file.path}, line {number}", getattr(error, "msg", str(error))) from error


def _not_json(where: str, why: str) -> InputError:
    return InputError(
        f"{where}: not JSON ({why[:160]}). The file must hold one object on each line, or one array of objects."
    )


class _GuardedText:
    """The file as ijson is to read it: within the limits, and with its numbers in quotes.

    ijson would retype 1e5, refuse NaN, crash on thousands of digits, and read half a character as a question mark.
    """

    def __init__(self, text: TextIO, path: str) -> None:
        self._text = text
        self._path = path
        self._held_back = ""
        self._open_quote = ""
        self._depth = 0
        self._rows = 0
        self._has_numbers = False
        self._since_last_row = 0

    @property
    def where(self) -> str:
        return f"{self._path}, after row {self._rows}" if self._rows else self._path

    def start_row(self) -> None:
        self._since_last_row = 0

    def counted(self, rows: Iterator[object]) -> Iterator[object]:
        for row in rows:
            self._rows += 1
            self.start_row()
            yield _with_numbers(row) if self._has_numbers else row

    def read(self, size: int) -> bytes:
        # ijson reads nothing at first, to see the type.
        if size == 0:
            return b""
        text = self._next_chunk()
        check_decoded(text, self.where)
        # After this, each quote opens or closes a string.
        text = text.replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        if _HALF_A_CHARACTER.search(text):
            raise _not_json(self.where, "a \\u escape is only half of a character")
        parts = (self._open_quote + text).split('"')
        outside = '"'.join(parts[::2])
        self._check_depth(outside)
        # DOS programs end a file with Ctrl-Z. No decoded text has the stand-in for a quote.
        pieces = _NUMBER.split(outside.replace("\x1a", " "))
        pieces[1::2] = [_BEFORE_NUMBER + number for number in pieces[1::2]]
        self._has_numbers = self._has_numbers or len(pieces) > 1
        parts[::2] = "\ud800".join(pieces).split('"')
        quoted = '"'.join(parts).removeprefix(self._open_quote).replace("\ud800", '"')
        self._open_quote = '"' if len(parts) % 2 == 0 else ""
        return quoted.encode()

    def _next_chunk(self) -> str:
        """It ends in neither a number nor an escape, unless the file does."""
        while more := self._text.read(_CHUNK):
            self._since_last_row += len(more)
            if self._since_last_row > MAX_ROW_CHARACTERS + _CHUNK:
                raise too_large(self.where)
            end = len(more.rstrip(_IN_NUMBERS_AND_ESCAPES))
            if end:
                chunk = self._held_back + more[:end]
                self._held_back = more[end:]
                return chunk
            self._held_back += more
        chunk = self._held_back
        self._held_back = ""
        return chunk

    def _check_depth(self, outside_strings: str) -> None:
        steps = map(_DEPTH_STEPS.__getitem__, re.findall(r"[][{}]", outside_strings))
        depths = list(accumulate(steps, initial=self._depth))
        if max(depths) > MAX_DEPTH:
            raise _not_json(self.where, f"nested more than {MAX_DEPTH} deep")
        self._depth = depths[-1]


def _with_numbers(row: object) -> object:
    top = [row]
    waiting: list[Nested] = [top]
    while waiting:
        holder = waiting.pop()
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                waiting.append(value)
            elif isinstance(value, str) and value.startswith(_BEFORE_NUMBER):
                holder[key] = Number(value[1:])
    return top[0]


def _document_rows(file: DataFile, is_column: Callable[[str], bool]) -> Iterator[object]:
    """The items of the one array, which may be a field of an object. Without one, the objects or their values."""
    with file.open_text() as text:
        is_array = text.read(_CHUNK).lstrip().startswith("[")
        text.seek(0)
        guarded = _GuardedText(text, file.path)
        try:
            if is_array:
                yield from guarded.counted(ijson.items(guarded, "item"))
                return
            shape = yield from _rows_under_a_key(guarded, is_column)
            text.seek(0)
            guarded = _GuardedText(text, file.path)
            if shape is _Shape.ROWS_BY_ID:
                yield from guarded.counted(row for _, row in ijson.kvitems(guarded, "", multiple_values=True))
            elif shape is _Shape.ROW:
                yield from guarded.counted(ijson.items(guarded, "", multiple_values=True))
        except ijson.JSONError as error:
            raise _not_json(guarded.where, _as_written(error.args[0])) from error


def _as_written(message: str | bytes) -> str:
    """ijson's message, which quotes the file as ``_GuardedText`` changed it."""
    if isinstance(message, bytes):
        # Its excerpt begins or ends inside a character.
        message = message.decode(errors="ignore")
    # Its second line is the excerpt, and its third an arrow.
    text = " ".join(message.partition("(right here)")[0].split())
    text = re.sub(f'"?{_BEFORE_NUMBER}([^"]*)"?', r"\1", text)
    return text.replace("\\u0022", '\\"').replace("\\u005c", "\\\\")


def _rows_under_a_key(guarded: _GuardedText, is_column: Callable[[str], bool]) -> Generator[object, None, _Shape]:
    """Returns what the first object is."""
    events = ijson.parse(guarded, multiple_values=True)
    key = None
    found = False
    has_only_rows = True
    for (last_prefix, last_kind, _), (prefix, kind, value) in pairwise(events):
        is_past_first_object = (last_prefix, last_kind) == ("", "end_map")
        starts_rows = (last_prefix, last_kind, kind) == (key, "start_array", "start_map")
        if found and (starts_rows or is_past_first_object):
            raise InputError(f"{guarded.where}: more rows follow the first array. Give each split a file of its own.")
        if is_past_first_object:
            break
        if starts_rows:
            found = True
            rest = takewhile(lambda event: event[0] != key, events)  # noqa: B023
            yield from guarded.counted(ijson.items(chain([(prefix, kind, value)], rest), prefix))
        elif (prefix, kind) == ("", "map_key"):
            key = value
            has_only_rows = has_only_rows and not is_column(key)
            guarded.start_row()
        elif (last_prefix, last_kind) == ("", "map_key"):
            has_only_rows = has_only_rows and kind == "start_map"
    if found:
        return _Shape.HOLDS_ARRAY
    return _Shape.ROWS_BY_ID if has_only_rows and key is not None else _Shape.ROW
