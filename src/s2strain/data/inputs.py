"""The sources to predict for: from any data file, a pipe or a terminal."""

import io
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..config.data import CorpusSettings
from ..errors import InputError
from ..logs import get_logger, warn
from ..textfiles import DataFile, check_decoded
from .cells import listed_columns
from .columns import Columns
from .example import Example, Examples
from .layouts import read_file
from .shards import find_shards
from .sources import columns_of

STANDARD_INPUT = "-"
Check = Callable[[Example], None]


class InputRows(NamedTuple):
    texts: Iterator[Example] | Iterator[str]
    rows: int | None
    as_typed: bool = False


def is_pipe(name: str) -> bool:
    return name == STANDARD_INPUT or Path(name).is_fifo() or Path(name).is_char_device()


def input_files(name: str) -> list[str]:
    """Raises if there are none. Standard input may be a file too."""
    if is_pipe(name):
        return ["/dev/stdin"] if name == STANDARD_INPUT else []
    return [path for path, *_ in find_shards(name, None, "test")]


@contextmanager
def open_sources(
    name: str, corpus: CorpusSettings, takes_audio: bool, usual: Columns, as_typed: bool, check: Check
) -> Iterator[InputRows]:
    """A file is read through first, so that a bad row ends the job before any work is spent.

    Args:
        usual: Its column or template gives the sources if the file has them, unless ``corpus`` names one.
        as_typed: Hand on each line of standard input as it comes.
    """
    columns = replace(
        columns_of(corpus, takes_audio),
        usual_source=usual.usual_source,
        usual_template=usual.usual_template,
        sources_only=True,
        kept=usual.kept,
        row_rules=usual.row_rules,
    )
    if name == STANDARD_INPUT and as_typed:
        columns.check_kept("standard input")
        yield InputRows(_typed_lines(corpus.reading.encoding), None, True)
    elif not is_pipe(name):
        yield _checked(input_files(name), corpus, columns, check, str)
    else:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "input")
            label = "standard input" if name == STANDARD_INPUT else name
            # The readers look at a file more than once.
            with copy.open("wb") as file, _open_pipe(name) as pipe:
                shutil.copyfileobj(pipe, file)
            yield _checked([str(copy)], corpus, columns, check, lambda message: message.replace(str(copy), label))


@contextmanager
def _open_pipe(name: str) -> Iterator[io.BufferedIOBase]:
    if name == STANDARD_INPUT:
        yield sys.stdin.buffer  # type: ignore[misc]
    else:
        with open(name, "rb") as pipe:
            yield pipe


def _typed_lines(encoding: str | None) -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        text = line.decode(encoding or "utf-8-sig", "surrogateescape").rstrip("\r\n")
        check_decoded(text, f"standard input, line {number}")
        if number == 1 and text.startswith('{"'):
            warn("Lines that are answered as they come are not read as JSON: each whole line is a source.")
        yield text


def _checked(
    paths: list[str], corpus: CorpusSettings, columns: Columns, check: Check, reword: Callable[[str], str]
) -> InputRows:
    def read() -> Examples:
        for path in paths:
            yield from read_file(DataFile(path, corpus.reading.encoding, columns.remarks), [], columns, corpus.reading)

    count = skipped = 0
    try:
        for place, example in enumerate(read()):
            if example is not None:
                check(example)
                skipped = place - count
                count += 1
        columns.check_kept(paths[0])
    except InputError as error:
        raise InputError(reword(str(error))) from error
    if skipped:
        warn(f"{skipped:,} empty row(s) of the input are skipped and get no line. A .jsonl output has each source.")
    for remark in columns.remarks.values():
        warn(reword(remark))
    if columns.unused:
        get_logger().info(f"Unused columns of the input: {listed_columns([*columns.unused])}.")
    return InputRows((example for example in read() if example is not None), count)
