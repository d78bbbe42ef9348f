"""CSV and TSV. Every cell stays the text that it is."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from ..config.data import ReadingSettings
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, DataFile, too_large
from .columns import Columns
from .example import Examples
from .tables import LINES_ABOVE_HEADER, Line, Records, header_or_numbers, is_blank, named_examples, numbered_examples

_DELIMITERS = ",;\t|"
# Text seldom has these, so such files often use no quotes.
_SELDOM_QUOTED = ("\t", "|")
_QUOTE_CELLS = "A text with {!r} or a line break in it must be in quotes."
_QUOTING_KEY = "Set tsv_quoting: false if quotes are text, or true if they wrap cells as in a spreadsheet's export."


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    # The limit is the whole process's, so it is ours for one row at a time.
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def top_lines(file: DataFile, reading: ReadingSettings) -> list[Line]:
    """The first lines that are not blank, each split at every delimiter that it may have."""
    marks = reading.delimiter or (_DELIMITERS if file.suffix == ".csv" else "\t,;|")
    top = []
    for number, line in enumerate(islice(file.lines(), LINES_ABOVE_HEADER), 1):
        if not line.strip():
            continue
        present = [mark for mark in marks if mark in line]
        absent = [mark for mark in marks if mark not in line]
        cleaned = line.replace("\r", " ").replace("\0", "")
        for mark in present + absent[:1]:
            cells = _next_cells(csv.reader([cleaned], delimiter=mark, skipinitialspace=True))
            top.append(Line(number, cells or [], mark))
    return top


def read_delimited(file: DataFile, columns: Columns, reading: ReadingSettings) -> Examples:
    place = f"{file.path}, line"
    top = top_lines(file, reading)
    if not top:
        raise InputError(f"{file.path} is empty, or starts with {LINES_ABOVE_HEADER} empty lines.")
    # Commas in a TSV's rows are no sign of a header.
    top = [line for line in top if file.suffix != ".tsv" or _may_head_a_tsv(line, top[0], columns, place, reading)]
    header = header_or_numbers(top, columns, reading, place)
    if header is None:
        mark = reading.delimiter or _only_delimiter(file, max(columns.numbers or []))
        records = _records_below(Line(0, [], mark), file, reading)
        yield from numbered_examples(records, columns, reading, place, _QUOTE_CELLS.format(mark))
    else:
        records = _records_below(header, file, reading)
        yield from named_examples(records, header, columns, place, _QUOTE_CELLS.format(header.delimiter))


def _records_below(header: Line, file: DataFile, reading: ReadingSettings) -> Records:
    """A table without a header has one with no cells, on line 0."""
    lines = file.lines()
    header_text = ""
    for _ in range(header.number):
        header_text = next(lines)
    quoted = reading.tsv_quoting
    if header.delimiter not in _SELDOM_QUOTED:
        quoted = True
    elif quoted is None:
        quoted = _is_quoted(file, header, header_text.startswith('"'))
    if quoted:
        return _quoted(file, lines, header.number + 1, header.delimiter, spaced=f"{header.delimiter} " in header_text)
    return _plain(lines, header.number + 1, header.delimiter)


def _may_head_a_tsv(line: Line, first: Line, columns: Columns, place: str, reading: ReadingSettings) -> bool:
    tabbed = line.delimiter == (reading.delimiter or "\t") or line.number == first.number
    return tabbed or columns.locate(line.cells, "source", f"{place} {line.number}") is not None


def _only_delimiter(file: DataFile, last_column: int) -> str:
    """Of a table without a header: a tab, or in a .csv file the one that gives its first rows one width."""
    if file.suffix != ".csv":
        return "\t"
    fitting = []
    for mark in _DELIMITERS:
        readings = [_quoted(file, file.lines(), 1, mark)]
        if mark in _SELDOM_QUOTED:
            readings.append(_plain(file.lines(), 1, mark))
        if any(_width(records) > max(last_column, 1) for records in readings):
            fitting.append(mark)
    if len(fitting) > 1:
        raise InputError(f"{file.path}, line 1: its cells could end at any of {fitting}. Say which with `delimiter`.")
    return next(iter(fitting), ",")


def _width(records: Records) -> int:
    """That the first rows share, or 0."""
    try:
        widths = {len(cells) for _, cells in islice(records, LINES_ABOVE_HEADER) if not is_blank(cells)}
    except InputError:
        return 0
    return widths.pop() if len(widths) == 1 else 0


def _plain(lines: Iterator[str], first: int, delimiter: str) -> Records:
    return ((number, line[:-1].split(delimiter)) for number, line in enumerate(lines, first))


def _quoted(file: DataFile, lines: Iterator[str], first: int, delimiter: str, spaced: bool = False) -> Records:
    if delimiter in _SELDOM_QUOTED:
        # csv refuses a carriage return outside quotes, which in a TSV is text. No decoded line has this stand-in.
        lines = (line.replace("\r", "\ud800") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = first
    try:
        for cells in iter(lambda: _next_cells(reader), None):
            yield number, [cell.replace("\ud800", "\r") for cell in cells]
            number = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{file.path}, line {number}") from error
        cure = "A cell with a quote or a line break in it must be in quotes, with its own quotes doubled."
        if delimiter in _SELDOM_QUOTED:
            cure += f" {_QUOTING_KEY}"
        raise InputError(f"{file.path}, line {number}: cannot be read as CSV ({error}). {cure}") from error


def _fits_without_quoting(lines: Iterator[str], delimiter: str, width: int, least: int | None = None) -> bool:
    """Below a header, only rows with a quote count. ``least`` lets them be that short."""
    rows = (
        cells
        for _, cells in _plain(lines, 0, delimiter)
        if not is_blank(cells) and (not width or '"' in "".join(cells))
    )
    first = next(rows, None)
    if first is None:
        return True
    width = width or len(first)
    return all(len(cells) >= (least or width) and is_blank(cells[width:]) for cells in chain([first], rows))


@dataclass
class _Quoting:
    """What a TSV is like if quotes wrap cells. The numbers are those of the first such line, or 0."""

    joins: int = 0
    """A cell holds a tab or a line break."""
    misfit: int = 0
    """The same, in a row of the wrong width."""
    escapes: int = 0
    bare_quotes: bool = False
    """A cell has a quote and is not wrapped, which writers that quote never do."""
    bare_text: bool = False

    @classmethod
    def of(cls, records: Records, lines: Iterator[str], delimiter: str, width: int) -> "_Quoting":
        seen = cls()
        for number, cells in records:
            if not width and not is_blank(cells):
                width = len(cells)
            text = "".join(cells)
            if delimiter in text or "\n" in text:
                seen.joins = seen.joins or number
                if len(cells) < width or not is_blank(cells[width:]):
                    seen.misfit = seen.misfit or number
            written = "".join(islice(lines, text.count("\n") + 1))
            at = 0
            for cell in cells:
                if written[at] == '"':
                    if '"' in cell or "\r" in cell:
                        seen.escapes = seen.escapes or number
                    at += cell.count('"') + 2
                else:
                    seen.bare_quotes |= '"' in cell
                    seen.bare_text |= bool(cell.strip("0123456789.-"))
                at += len(cell) + 1
        return seen


def _is_quoted(file: DataFile, header: Line, header_quoted: bool) -> bool:
    """TSV has two conventions, so the file is read in both."""
    delimiter = header.delimiter
    above = header.number
    width = len(header.cells)

    def body() -> Iterator[str]:
        return islice(file.lines(), above, None)

    if not any(line.startswith('"') or f'{delimiter}"' in line for line in body()):
        return False
    plain_fits = _fits_without_quoting(body(), delimiter, width)
    try:
        seen = _Quoting.of(_quoted(file, body(), above + 1, delimiter), body(), delimiter, width)
    except InputError:
        if plain_fits:
            return False
        raise
    is_common_voice = header.cells[:2] == ["client_id", "path"]
    # Common Voice has one row on each line, and sentences that open a quotation and do not close it.
    if plain_fits and (seen.bare_quotes or seen.misfit or (is_common_voice and seen.joins)):
        return False
    if not seen.misfit and (header_quoted or (seen.joins and not plain_fits)):
        if width > 2 and not header_quoted and _fits_without_quoting(body(), delimiter, width, least=2):
            file.remarks["quoting"] = f"{file.path}, line {seen.joins}: a quote joins short lines. {_QUOTING_KEY}"
        return True
    line = seen.misfit or seen.joins
    if line:
        raise InputError(f"{file.path}, line {line}: a quote may be text, or may join cells or lines. {_QUOTING_KEY}")
    # Either way the rows are the same but for their quotes.
    quoted = not seen.bare_quotes and bool(seen.escapes or not (width or seen.bare_text))
    if quoted:
        where = f"{file.path}, line {seen.escapes or 1}"
        file.remarks["quoting"] = f"{where}: the quotes around cells are taken off. {_QUOTING_KEY}"
    return quoted
