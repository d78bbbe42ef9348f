"""JSON Lines and JSON, read a row at a time. Numbers stay as they were written."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import ijson
from ijson.backends.python import EOF, Lexer, parse_value

from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, DataFile, too_large

MAX_DEPTH = 500
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_CHUNK = 2**16
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
Rows = Iterator[tuple[int, object]]


class Event(NamedTuple):
    kind: str
    value: object
    line: int
    offset: int
    depth: int
    """How many arrays and objects are open after it."""


def read_json(file: DataFile) -> Rows:
    """Each row with its line number, or ``None`` for an empty line."""
    with file.open_text() as text:
        head = text.read(_CHUNK).lstrip()
        # JSON Lines are often named .json, which shows only where the second row starts.
        if head.startswith("{"):
            head += text.readline(MAX_ROW_CHARACTERS) + text.read(_CHUNK)
    if head.startswith("[") or (head and file.suffix == ".json" and not re.match(r"\{.*\}[ \t]*[\r\n]\s*\{", head)):
        yield from _document_rows(file)
        return
    for number, line in enumerate(file.lines(), 1):
        try:
            yield number, _DECODER.decode(line) if line.strip() else None
        except (json.JSONDecodeError, RecursionError) as error:
            raise _broken(file, number, error) from error


def _broken(file: DataFile, line: int, error: object) -> InputError:
    return InputError(
        f"{file.path}, line {line}: not JSON ({str(getattr(error, 'msg', error))[:80]}). "
        "The file must hold one object on each line, or one array of objects."
    )


def _second_array(file: DataFile, line: int) -> InputError:
    return InputError(f"{file.path}, line {line}: more rows follow the first array. Give each split a file of its own.")


def read_events(file: DataFile) -> Iterator[Event]:
    """ijson's lexer and parser, joined here since its ready-made pipelines retype 1e5, refuse NaN and know no lines."""
    lexemes, events = ijson.sendable_list(), ijson.sendable_list()
    lexer, parser = Lexer(lexemes), parse_value(events, multivalue=True, use_float=False)
    line, depth, waiting, word = 1, 0, 0, ""
    with file.open_text() as text:
        try:
            for piece in chain(iter(lambda: text.readline(_CHUNK), ""), " "):
                # The lexer lets go of its text only when a part ends between two values.
                for part in filter(None, piece.rpartition("}")):
                    lexer.send(part)
                if (waiting := 0 if lexemes else waiting + len(piece)) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{file.path}, line {line}")
                for offset, lexeme in lexemes:
                    # NaN and Infinity come in parts.
                    if (word := word + lexeme.strip("\x1a\ufeff")) in ("", "N", "Na", "I", "-", "-I"):
                        continue
                    parser.send((offset, word if word[0] in '"[]{},:' else json.dumps(_DECODER.decode(word))))
                    word = ""
                    for kind, value in events:
                        if (depth := depth + _STEPS.get(kind, 0)) > MAX_DEPTH:
                            raise _broken(file, line, f"nested more than {MAX_DEPTH} deep")
                        yield Event(kind, value, line, offset, depth)
                    events.clear()
                lexemes.clear()
                line += piece.endswith(("\n", "\r"))
            lexer.close()
            if depth or word:
                parser.send(EOF)
        except (ijson.JSONError, json.JSONDecodeError) as error:
            raise _broken(file, line, error) from error
        finally:
            # Closed within a string it raises, which would hide the first error.
            with suppress(ijson.JSONError):
                lexer.close()


def _value(file: DataFile, first: Event, events: Iterator[Event]) -> object:
    builder, outside = ijson.ObjectBuilder(), first.depth - _STEPS.get(first.kind, 0)
    for event in chain([first], events):
        if event.offset - first.offset > MAX_ROW_CHARACTERS:
            raise too_large(f"{file.path}, line {first.line}")
        builder.event(event.kind, event.value)
        if event.depth == outside:
            break
    return builder.value


def _document_rows(file: DataFile) -> Rows:
    """The items of the one array, which may be a field of an object. Without one, the objects themselves."""
    events, found = read_events(file), False
    for first in events:
        if found:
            raise _second_array(file, first.line)
        held = [first]
        while held[-1].depth:
            event = next(events)
            is_item = held[-1].kind == "start_array" and held[-1].depth == 1
            if is_item or (held[-1].kind, held[-1].depth, event.kind) == ("start_array", 2, "start_map"):
                if found:
                    raise _second_array(file, event.line)
                found, inside = True, held[-1].depth
                while event.kind != "end_array" or event.depth >= inside:
                    yield event.line, _value(file, event, events)
                    event = next(events)
            elif not found and event.offset - first.offset > MAX_ROW_CHARACTERS:
                raise too_large(f"{file.path}, line {first.line}")
            held[0 if found else len(held) :] = [event]
        if not found:
            yield first.line, _value(file, first, iter(held[1:]))
