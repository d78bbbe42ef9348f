"""Where results go: a file that is whole or absent and replaces no input, or standard output."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fsspec.utils import infer_compression

from ..errors import InputError
from ..files import replacing, writing
from .audio import AUDIO_SUFFIXES

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".json", ".csv", ".tsv", ".xlsx", ".parquet")
SUBTITLES = (".srt", ".vtt")
_OTHER_SUBTITLES = (".ass", ".ssa", ".sbv", ".ttml", ".lrc")
_NO_RESULTS = (".yaml", ".yml", ".py", ".safetensors", ".bin")


def holds_json_lines(output: str | Path | None) -> bool:
    """Refuses a name that promises a layout that we do not write."""
    suffix = Path(output or "").suffix.lower()
    if suffix in (*TABLES, *_NO_RESULTS) or infer_compression(str(output)):
        raise InputError(f"{output}: predictions are written as text, or as JSON Lines if the name ends in .jsonl.")
    if suffix in _OTHER_SUBTITLES:
        raise InputError(f"{output}: subtitles are written as {' or '.join(SUBTITLES)}.")
    return suffix in JSON_LINES


def subtitle_suffix(output: str | Path | None) -> str | None:
    suffix = Path(output or "").suffix.lower()
    return suffix if suffix in SUBTITLES else None


def check_output(output: str | Path, inputs: Iterable[str | Path]) -> None:
    path = Path(output)
    if path.is_dir() or str(output).endswith(("/", os.sep)):
        raise InputError(f"{output} is a folder. Name a file to write.")
    if path.suffix.lower() in AUDIO_SUFFIXES:
        raise InputError(f"{output} is a name for a recording, and the results are text. Name another file to write.")
    if path.is_file() and any(Path(name).is_file() and path.samefile(name) for name in inputs):
        raise InputError(f"{output} is an input, and is not overwritten. Name another file to write.")
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    if not _is_stream(path) and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write {output}: {nearest} is not a folder that you may write in.")


def _is_stream(path: Path) -> bool:
    # /dev/stdout may stand for a file that the shell has opened.
    return path.is_fifo() or path.is_char_device() or path.absolute().parent in (Path("/dev"), Path("/dev/fd"))


@contextmanager
def open_output(output: str | Path | None) -> Iterator[TextIO]:
    """``None`` and "-" are standard output."""
    if output is None or output == "-":
        with _standard_output():
            yield sys.stdout
    elif _is_stream(Path(output)):
        with open(output, "a", encoding="utf-8", newline="\n") as file:
            yield file
    else:
        with (
            writing(output, "Any earlier file of that name is as it was."),
            replacing(Path(output).resolve()) as draft,
            draft.open("w", encoding="utf-8", newline="\n") as file,
        ):
            yield file


@contextmanager
def _standard_output() -> Iterator[None]:
    """A pipe or a file gets UTF-8. A terminal gets what it can show, and the rest spelt out."""
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    before = {"encoding": stream.encoding, "errors": stream.errors}
    stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    yield
    stream.reconfigure(**before)  # type: ignore[arg-type]
