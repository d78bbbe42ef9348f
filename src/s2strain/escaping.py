"""Users' text stays text: on a terminal, in JSON and in Markdown."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]")
Alignment = Literal["left", "right"]


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters are spelt out."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(value: object) -> str:
    """One line of strict JSON, where NaN and infinity are null. Text stays readable, and safe to ``cat``."""
    text = json.dumps(_finite(value), ensure_ascii=False, allow_nan=False, default=str)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    """For a file that pairs with others line by line."""
    return " ".join(text.splitlines())


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: Sequence[Alignment]) -> str:
    """For a terminal. ``header`` may be empty, and ``alignments`` has one entry for each column."""
    from tabulate import tabulate

    # The header goes in as a row, since tabulate would pad it.
    lines = [list(map(printable, cells)) for cells in (header, *rows) if cells]
    if not lines:
        return ""
    return tabulate(lines, tablefmt="plain", colalign=alignments, disable_numparse=True)


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(markdown_text, cells)) for cells in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
