"""A file's bytes and lines, however it was compressed and encoded."""

import codecs
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TextIO

import charset_normalizer
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from .errors import InputError, MissingFileError
from .logs import from_data

# About 1,500 printed pages. Without a limit, a file with no line breaks would fill the memory.
MAX_ROW_CHARACTERS = 5_000_000
_BLOCK = 2**18
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|\x1f\x8b|\xd0\xcf\x11\xe0|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY&SY|.{257}ustar *\0")
_LFS_POINTER = b"version https://git-lfs"
_UNDECODED = re.compile("[\ud800-\udfff]")
Remarks = dict[str, str]
"""Warnings by topic. They are stored with the tokenised rows, so that a rerun repeats them."""


def too_large(where: str) -> InputError:
    return InputError(f"{where}: a row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it.")


def check_decoded(text: str, where: str) -> None:
    if text.isascii():
        return
    found = _UNDECODED.search(text)
    if found:
        raise InputError(
            f"{where}: the text after {text[: found.start()][-20:]!r} is not in the encoding of the rest of the file. "
            "Save the file as UTF-8, or set `encoding`."
        )


def refuse_pointer(path: str) -> None:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")


def _is_utf8(sample: bytes) -> bool:
    """One line or JSON string of it settles that, so a bad byte is reported and does not garble all the rest."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    pieces = re.split('[\r\n"]', text)
    return sample.isascii() or any(not piece.isascii() and not _UNDECODED.search(piece) for piece in pieces)


@dataclass
class DataFile:
    path: str
    encoding: str | None = None
    remarks: Remarks = field(default_factory=dict)

    @property
    def _compression(self) -> str | None:
        # Of a zip archive, fsspec would read the first member and drop the others.
        if self.path.lower().endswith(".zip"):
            return None
        return infer_compression(self.path)

    @property
    def unpacked_path(self) -> Path:
        return Path(self.path).with_suffix("") if self._compression else Path(self.path)

    @property
    def suffix(self) -> str:
        return self.unpacked_path.suffix.lower()

    @contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        if self.path == "-" or Path(self.path).is_fifo():
            raise InputError(f"{self.path} is a pipe, which can be read only once. Save it as a file.")
        if not Path(self.path).is_file():
            raise MissingFileError(f"There is no file {self.path}.")
        try:
            refuse_pointer(self.path)
            with OpenFile(LocalFileSystem(), os.path.abspath(self.path), compression=self._compression) as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self.path} is cut short, damaged or not what its name says: {error}") from error

    def _sample(self) -> bytes:
        """The first block that is more than ASCII, and the next."""
        with self.open_bytes() as file:
            blocks = iter(lambda: file.read(_BLOCK), b"")
            block = next((each for each in blocks if not each.isascii() or b"\0" in each or _ARCHIVE.match(each)), b"")
            block += file.read(_BLOCK)
        # The library takes UTF-16 that ends in half a pair for something else.
        while len(block) > _BLOCK and len(block) % 4 == 0 and re.search(rb"[\xd8-\xdb]", block[-2:]):
            block = block[:-4]
        return block

    @cached_property
    def _codec(self) -> str:
        if self.encoding:
            try:
                # Unlike a look-up, this also refuses codecs that are not for text.
                "".encode(self.encoding)
            except (LookupError, ValueError) as error:
                raise InputError(f"There is no encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from error
            return codecs.lookup(self.encoding).name
        sample = self._sample()
        if _ARCHIVE.match(sample):
            raise InputError(
                f"{self.path} is a workbook or an archive, not text. Unpack an archive. A workbook needs the suffix "
                ".xlsx, and its targets in the same sheet."
            )
        if b"\0" in sample:
            # Only Unicode has these, so its text may look as odd as it likes.
            return self._detect(sample, ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"], max_mess=1000)
        if _is_utf8(sample):
            return "utf-8"
        # Left to choose among all code pages, the library takes about one Western file in six for another.
        return self._detect(sample, ["utf_16", "cp1252"], max_mess=0.2)

    def _detect(self, sample: bytes, choices: list[str], max_mess: float) -> str:
        match = charset_normalizer.from_bytes(sample, cp_isolation=choices, threshold=max_mess).best()
        if match is None:
            raise InputError(
                f"{self.path} is neither Unicode nor Western text, or is cut short. "
                "Set `encoding`, such as cp1251 or shift_jis."
            )
        if match.encoding == "cp1252":
            line = next(line for line in str(match).splitlines() if not line.isascii())
            example = from_data(repr(line.strip()[:60]))
            self.remarks["encoding"] = (
                f"{self.path} is not UTF-8, so is read as Windows-1252: {example}. Set `encoding` if that is wrong."
            )
        return match.encoding

    def _newline(self) -> str:
        """Lines end at LF, or at CR in a file that has no LF, and never at U+2028 or the like."""
        with self.open_bytes() as file:
            head = file.read(2**22).decode(self._codec, "replace")
        return "\r" if "\r" in head and "\n" not in head else "\n"

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        codec = "utf-8-sig" if self._codec == "utf-8" else self._codec
        with self.open_bytes() as file, io.TextIOWrapper(file, codec, "surrogateescape", self._newline()) as text:
            try:
                yield text
            except UnicodeError as error:
                raise InputError(f"{self.path} is not valid {codec}. Is it cut short? Or set `encoding`.") from error

    def lines(self) -> Iterator[str]:
        """Each line with a plain LF at its end."""
        with self.open_text() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 3), ""), 1):
                # Files joined with `cat` have a byte order mark in the middle.
                line = line.rstrip("\r\n").removeprefix("\ufeff")
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self.path}, line {number}")
                check_decoded(line, f"{self.path}, line {number}")
                # DOS programs end a file with Ctrl-Z.
                if line != "\x1a":
                    yield line + "\n"
