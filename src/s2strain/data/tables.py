"""CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice

from .columns import Columns, Pair
from .text import MAX_ROW_CHARACTERS, read_lines, too_large

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
Lines = Callable[[], Iterator[str]]
Records = Iterator[tuple[int, list[str]]]


def _find_header(path: str, lines: Iterator[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the columns, whatever title stands above it: its number, delimiter and names."""
    tabbed = path.lower().endswith(".tsv")
    delimiters = "\t,;|" if tabbed else _DELIMITERS
    partial: tuple[int, str, list[str]] | None = None
    widest: tuple[int, list[str]] = (1, [])
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        for delimiter in sorted(delimiters, key=lambda mark: mark not in line):
            names = next(
                csv.reader([line.replace("\r", " ").replace("\0", "")], delimiter=delimiter, skipinitialspace=True), []
            )
            where = f"{path}, line {number}"
            if columns.locate(names, "source", where) is not None:
                if columns.locate(names, "target", where) is not None:
                    return number, delimiter, names
                partial = partial or (number, delimiter, names)
            # For the message if no line names the columns. Commas in a TSV's rows are no sign of a header.
            if min(len(names), 2) > min(len(widest[1]), 2) and not (tabbed and delimiter != "\t" and number > 1):
                widest = number, names
    if partial is not None and not columns.target_required:
        return partial
    if partial is not None:
        raise columns.missing(partial[2], "target", f"{path}, line {partial[0]}")
    raise (
        columns.missing(widest[1], "source", f"{path}, line {widest[0]}")
        if widest[1]
        else ValueError(f"{path} is empty.")
    )


def _quoted_records(path: str, lines: Iterator[str], first: int, delimiter: str, spaced: bool) -> Records:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {number}") from error
        raise ValueError(
            f"{path}, line {number}: cannot be read as CSV ({error}). A cell with a quote or a line break in it must "
            "be in quotes, with its own quotes doubled."
        ) from error


def _tab_quoting(body: Lines, width: int, header_quoted: bool) -> bool:
    """Whether a TSV uses quotes as spreadsheets do. In most, a quote is text, and must not swallow the next rows."""
    ragged, doubled, stray = False, header_quoted, False
    for line in body():
        cells = line[:-1].split("\t")
        # Only a quoted tab or line break excuses a line with another number of cells.
        ragged = ragged or ('"' in line and (len(cells) < width or any(map(str.strip, cells[width:]))))
        for cell in cells if '"' in line else ():
            if _QUOTED.fullmatch(cell):
                doubled = doubled or '""' in cell
            elif '"' in cell:
                stray = True
    return ragged or (doubled and not stray)


def read_table(path: str, encoding: str | None, columns: Columns) -> Iterator[Pair | None]:
    """``None`` stands for an empty row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top, delimiter, names = _find_header(path, read_lines(path, encoding), columns)
    header = next(islice(read_lines(path, encoding), top - 1, None))

    def body() -> Iterator[str]:
        return islice(read_lines(path, encoding), top, None)

    records: Records
    if delimiter == "\t" and not _tab_quoting(body, len(names), header.startswith('"')):
        records = ((number, line[:-1].split("\t")) for number, line in enumerate(body(), top + 1))
    else:
        records = _quoted_records(path, body(), top + 1, delimiter, spaced=f"{delimiter} " in header)
    located = [name for side in ("source", "target") if (name := columns.locate(names, side, path)) is not None]
    places = {name: names.index(name) for name in located}
    named = max(place for place, name in enumerate(names) if name.strip()) + 1
    for number, cells in records:
        where = f"{path}, line {number}"
        if not any(map(str.strip, cells)) or cells == names:
            yield None
        elif len(cells) <= max(places.values()) or any(map(str.strip, cells[named:])):
            raise ValueError(
                f"{where}: {len(cells)} cell(s), but the header has {named}. "
                f"A text with {delimiter!r} or a line break in it must be in quotes."
            )
        else:
            yield columns.pair({name: cells[place] for name, place in places.items()}, where)
