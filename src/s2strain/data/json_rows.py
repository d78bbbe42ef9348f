"""JSON Lines and JSON, read a row at a time. Numbers stay as they were written."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from .text import MAX_ROW_CHARACTERS, open_text, read_lines, too_large

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
# An array of objects, alone or as a field of one object whose earlier fields are plain values.
_ARRAY = re.compile(r'\s*(?:\[|\{(?:\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,)*\s*"[^"]*"\s*:\s*\[(?=\s*\{))')
_CHUNK = 2**16


def read_json(path: str, encoding: str | None) -> Iterator[tuple[int, object]]:
    """Each row with its line number, or ``None`` for an empty line. The content tells the layout, not the name."""
    with open_text(path, encoding) as file:
        head = file.read(_CHUNK)
        by_line = (
            len(re.findall(r"^\{.*\}[ \t\r]*$", head.replace("\r", "\n"), re.MULTILINE)) > 1 and head.lstrip()[0] == "{"
        )
        if not by_line and (start := _ARRAY.match(head)) and not (path.lower().endswith("l") and "{" in start[0]):
            yield from _Array(path, file, head, start.end()).rows()
            return
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            yield number, _DECODER.decode(line) if line.strip() else None
        except (json.JSONDecodeError, RecursionError) as error:
            raise _broken(path, number, error) from error


def _broken(path: str, line: int, error: object) -> ValueError:
    return ValueError(
        f"{path}, line {line}: not JSON ({getattr(error, 'msg', error)}). "
        "The file must hold one object on each line, or one array of objects."
    )


class _Array:
    def __init__(self, path: str, file: TextIO, text: str, start: int) -> None:
        self._path, self._file, self._text, self._at = path, file, text, start
        self._line = 1 + text.count("\n", 0, start)
        self._wrapped = "{" in text[:start]

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            while self._at < len(self._text) and self._text[self._at].isspace():
                self._advance(self._at + 1)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise _broken(self._path, self._line, "nested too deeply") from error
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_short and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self._path}, line {self._line}") from error
                if not (cut_short and self._read_more()):
                    raise _broken(self._path, line, error) from error
            else:
                self._advance(end)
                return value

    def rows(self) -> Iterator[tuple[int, object]]:
        while self._peek() != "]":
            yield self._line, self._value()
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                raise _broken(self._path, self._line, "expected ',' or ']'")
        self._advance(self._at + 1)
        rest = self._peek() and self._text[self._at :] + self._file.read(_CHUNK)
        if re.search(r"\[\s*\{", rest) if self._wrapped else rest.strip("\x1a"):
            raise _broken(self._path, self._line, "more rows follow the first array")
