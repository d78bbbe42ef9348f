"""Text files in whatever encoding and line ending they were saved with."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..logs import LogOnce

# About 1,500 printed pages. Without a limit, a file with no line breaks would fill the memory.
MAX_ROW_CHARACTERS = 5_000_000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_log_once = LogOnce()


def too_large(where: str) -> ValueError:
    return ValueError(f"{where}: a row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it.")


def _find_encoding(path: str) -> str:
    with open(path, "rb") as file:
        head = file.read(4096)
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive, not text. Unpack it, or save it as CSV (UTF-8).")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    # The first text that is not ASCII decides; a later byte that disagrees is reported with its line.
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as text:
        sample = next((chunk for chunk in iter(lambda: text.read(_CHUNK), "") if not chunk.isascii()), "")
    undecoded = len(_UNDECODED.findall(sample))
    if undecoded <= sum(not char.isascii() for char in sample) / 2:
        return "utf-8"
    # Western text has accents here and there; runs of them mean another script, whose code page cannot be guessed.
    if sum(map(len, re.findall("[\udc80-\udcff]{3,}", sample))) > undecoded / 3:
        raise ValueError(f"{path} is neither UTF-8 nor Western text. Set `encoding`, such as cp1251 or shift_jis.")
    _log_once.warn(f"{path} is not UTF-8, so it is read as Windows-1252. Set `encoding` if its accents come out wrong.")
    return "cp1252"


def open_text(path: str, encoding: str | None = None) -> TextIO:
    """Lines end at LF, or at CR in a file that has no LF, and never at U+2028 or the like."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        encoding = codecs.lookup(encoding).name if encoding else _find_encoding(path)
    except LookupError as error:
        raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    with open(path, encoding=encoding, errors="replace", newline="") as file:
        head = file.read(_CHUNK)
    newline = "\r" if "\r" in head and "\n" not in head else "\n"
    return open(path, encoding=encoding, errors="surrogateescape", newline=newline)


def check_decoded(text: str, where: str) -> None:
    if not text.isascii() and (found := re.search("[\ud800-\udfff]", text)):
        raise ValueError(
            f"{where}: the text after {text[max(found.start() - 20, 0) : found.start()]!r} is not in the encoding of "
            "the rest of the file. Save the file as UTF-8, or set `encoding`."
        )


def read_lines(path: str, encoding: str | None) -> Iterator[str]:
    """Each line with a plain LF at its end."""
    number = 0
    with open_text(path, encoding) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 3), ""), 1):
                # Files joined with `cat` have a byte order mark in the middle.
                line = line.rstrip("\r\n").removeprefix("\ufeff")
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{path}, line {number}")
                check_decoded(line, f"{path}, line {number}")
                # DOS programs end a file with Ctrl-Z.
                if line != "\x1a":
                    yield line + "\n"
        except UnicodeError as error:
            raise ValueError(f"{path}, after line {number}: not valid {file.encoding}. Is it cut short?") from error
