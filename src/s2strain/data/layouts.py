"""Which reader a file gets, and the two plainest: text line by line, and Parquet."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import TYPE_CHECKING

import numpy as np

from ..config.data import ReadingSettings
from ..errors import InputError
from ..textfiles import DataFile
from ..types import Row
from .audio import AUDIO_SUFFIXES, Clip
from .cells import find
from .columns import Columns
from .delimited import read_delimited, top_lines
from .example import Example, Examples
from .json_rows import is_one_document, read_json
from .shifts import shifted_stretches
from .tables import LINES_ABOVE_HEADER, find_header
from .tools import without_nulls
from .workbook import read_workbook

if TYPE_CHECKING:
    import pyarrow as pa

_LAYOUTS = {".json": "JSON", ".jsonl": "JSON", ".ndjson": "JSON", ".csv": "a table", ".tsv": "a table"}
_JSON_TYPE = "arrow.json"
_NESTED = ("translation", "messages")
# Lines with a tag in them are text. These begin a document.
_MARKUP = re.compile(r"(?i)<(?:\?xml|!doctype|html|tmx|xliff|mteval|srcset|refset|tstset|dataset|doc)\b")
_MARKUP_SUFFIXES = (".xml", ".sgm", ".sgml", ".tmx", ".xlf", ".xliff", ".html")
_AS_TEXT = "If each whole line is a source, set plain_text: true."
_UNPAIR = "Put the sources and the targets in one file. If each whole line is a text, set plain_text: true."


def read_file(file: DataFile, targets: Sequence[DataFile], columns: Columns, reading: ReadingSettings) -> Examples:
    if columns.audio and file.suffix in AUDIO_SUFFIXES and not (targets or columns.target_required):
        return iter([Example(file.path, None, clip=Clip.of(file.path, "The input"), where=file.path)])
    columns = columns.beside(file.path)
    if not reading.plain_text:
        for each in (file, *targets):
            _refuse_markup(each)
    if targets:
        if not reading.plain_text:
            _check_paired(file, targets, columns, reading)
        return _read_lines([file, *targets], columns)
    if file.suffix == ".parquet":
        return _read_parquet(file, columns)
    if file.suffix == ".xlsx":
        return read_workbook(file, columns, reading)
    layout = _LAYOUTS.get(file.suffix)
    if layout is None and not reading.plain_text:
        layout = _layout_by_content(file, columns, reading, paired=False)
    if layout == "JSON":
        return _read_json(file, columns)
    if layout:
        return read_delimited(file, columns, reading)
    if columns.sources_only and columns.source is not None and not reading.plain_text:
        columns.remarks["lines"] = f"{file.path} has no column {columns.source!r}, so each whole line is a source."
    if not columns.target_required:
        return _read_lines([file], columns)
    raise InputError(
        f"{file.path}: expected .jsonl, .json, .csv, .tsv, .xlsx or .parquet. If it holds sources line by line, name "
        "the targets' file too, with train_target_file or validation_target_file."
    )


def _read_json(file: DataFile, columns: Columns) -> Examples:
    unit = "row" if is_one_document(file) else "line"
    for number, row in read_json(file, lambda key: _is_column(key, columns)):
        yield None if row is None else columns.example(row, f"{file.path}, {unit} {number}")


def _is_column(name: str, columns: Columns) -> bool:
    return name in _NESTED or any(columns.locate([name], side, "") for side in ("source", "target"))


def _refuse_markup(file: DataFile) -> None:
    if file.suffix in (".parquet", ".xlsx"):
        return
    with file.open_text() as text:
        start = text.read(1000).lstrip()
    if _MARKUP.match(start) or (file.suffix in _MARKUP_SUFFIXES and start.startswith("<")):
        kind = "a web page" if re.match(r"(?i)<(!doctype )?html", start) else "XML or SGML"
        raise InputError(
            f"{file.path} is {kind}, not rows of text. Extract its segments, one on each line. If each whole line is "
            "a text, markup and all, set plain_text: true."
        )


def _top(file: DataFile) -> list[str]:
    return [line for line in islice(file.lines(), LINES_ABOVE_HEADER) if line.strip()]


def _json_keys(lines: list[str]) -> list[str]:
    """Of the first object. An array's text goes on after it."""
    with suppress(ValueError, RecursionError):
        row, _ = json.JSONDecoder().raw_decode("".join(lines).lstrip("[ \t\n"))
        if isinstance(row, dict):
            return list(row)
    return []


def _check_paired(file: DataFile, targets: Sequence[DataFile], columns: Columns, reading: ReadingSettings) -> None:
    layout = _layout_by_content(file, columns, reading, paired=True)
    if layout:
        raise InputError(f"{file.path} holds {layout}, which cannot be paired with {targets[0].path}. {_UNPAIR}")
    for target in targets:
        _check_targets(target, columns)


def _check_targets(file: DataFile, columns: Columns) -> None:
    """Targets may themselves be JSON or hold tabs, so a file's name must agree before it is refused."""
    lines = _top(file)
    layout = _LAYOUTS.get(file.suffix)
    if layout is None or not lines:
        return
    names = _json_keys(lines) if layout == "JSON" else re.split("[,;\t]", lines[0].strip())
    if columns.locate((name.strip('"') for name in names), "target", f"{file.path}, line 1") is not None:
        raise InputError(f"{file.path} holds {layout}, not one target on each line. {_UNPAIR}")
    if file.suffix == ".tsv" and all("\t" in line.strip() for line in lines):
        columns.remarks["tabs"] = f"{file.path}: each whole line is one reference, tabs and all. Use a file for each."


def _layout_by_content(file: DataFile, columns: Columns, reading: ReadingSettings, paired: bool) -> str | None:
    """For a file whose name says nothing, so that a header and references are never taken for sources."""
    lines = _top(file)
    place = f"{file.path}, line"
    names = _json_keys(lines)
    if columns.locate(names, "source", f"{place} 1") or any(find(names, name, f"{place} 1") for name in _NESTED):
        return "JSON"
    if names and not paired:
        columns.remarks["json"] = f"{file.path} looks like JSON with no source column, so each line is a source."
    top = top_lines(file, reading)
    header = None
    if not columns.numbers:
        header = find_header(top, columns, place)
    if (
        header
        and (columns.source or columns.template)
        and not paired
        and header.number == top[0].number
        and header.cells[1:]
    ):
        return "a table"
    if header and (columns.locate(header.cells, "target", place) or (header.delimiter == "\t" and header.cells[1:])):
        if header.number == top[0].number or columns.target_required:
            return "a table"
        raise InputError(f"{place} {header.number} looks like a table's header. Name the file .tsv or .csv. {_AS_TEXT}")
    tabs = [line.strip().count(reading.delimiter or "\t") for line in lines]
    if paired or not any(tabs):
        return None
    if columns.numbers:
        return "a table"
    if all(tabs):
        raise InputError(
            f"{place} {top[0].number} and those after it have cells like a table's. Name its columns, or without a "
            f"header number them: source_column: 0 and target_column: 1. {_AS_TEXT}"
        )
    return None


def _read_lines(files: list[DataFile], columns: Columns) -> Examples:
    """The sources, then one file for each reference."""
    for number, lines in enumerate(zip_longest(*(file.lines() for file in files)), 1):
        if None not in lines:
            source, *references = (line[:-1] for line in lines)
            yield columns.example_of_lines(source, references or None, f"{files[0].path}, line {number}")
        elif any(line and line.strip() for line in lines):
            raise _unequal_files(files)


def _unequal_files(files: list[DataFile]) -> InputError:
    sizes = [np.fromiter(map(len, file.lines()), np.uint32) for file in files]
    counts = [(len(own), file.path) for own, file in zip(sizes, files, strict=True)]
    few, shorter = min(counts)
    many, longer = max(counts)
    message = f"{longer} has {many:,} lines, but {shorter} has only {few:,}. Paired files must match line for line."
    sources = sizes[0]
    targets = next((own for own in sizes if len(own) != len(sources)), sources)
    stretch = next(shifted_stretches(sources, targets), None)
    if stretch is not None:
        message += " " + stretch.describe(f"line {stretch.start + 1}")
    return InputError(message)


def numbered_rows(rows: Iterable[object], name: str, columns: Columns, names: list[str] | None = None) -> Examples:
    """``names`` are as ``Columns.example`` takes them."""
    return (columns.example(row, f"{name}, row {number}", names) for number, row in enumerate(rows, 1))


def arrow_rows(batches: Iterable["pa.RecordBatch"]) -> Iterator[Row]:
    for batch in batches:
        with_json = {column.name: column.type for column in batch.schema if _JSON_TYPE in str(column.type)}
        for row in batch.to_pylist():
            cells = {name: without_nulls(cell) if isinstance(cell, list) else cell for name, cell in row.items()}
            yield cells | {name: _with_json_parsed(cells[name], kind) for name, kind in with_json.items()}


def _with_json_parsed(cell: object, kind: "pa.DataType") -> object:
    """`datasets` stores as JSON whatever differs in its keys or its type from row to row."""
    if isinstance(cell, list):
        return [_with_json_parsed(item, kind.value_type) for item in cell]
    if isinstance(cell, dict):
        return {key: _with_json_parsed(item, kind.field(key).type) for key, item in cell.items()}
    if isinstance(cell, str) and _JSON_TYPE in str(kind):
        with suppress(ValueError):
            return json.loads(cell)
    return cell


def _read_parquet(file: DataFile, columns: Columns) -> Examples:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # By default pyarrow loads a row group at once, and keeps every group that it has loaded.
        with file.open_bytes() as stream, pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20) as table:
            names = columns.needed(table.schema_arrow.names, file.path)
            batches = table.iter_batches(16 if columns.audio else 128, columns=names, use_threads=False)
            yield from numbered_rows(arrow_rows(batches), file.path, columns, table.schema_arrow.names)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{file.path} is not a whole Parquet file: {error}") from error
