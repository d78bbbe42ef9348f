"""From a table's rows of cells to examples: the header, or columns by number."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from ..config.data import ReadingSettings
from ..errors import InputError
from .columns import Columns
from .example import Examples

LINES_ABOVE_HEADER = 30
Records = Iterator[tuple[int, list[str]]]
"""Each row's cells, with the number of its first line."""


class Line(NamedTuple):
    """One way to read a line at the top of a table."""

    number: int
    cells: list[str]
    delimiter: str = ""


class Unreadable(str):
    """In place of a cell, why it has no text. An error only in a column that is used."""


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _filled(line: Line) -> int:
    return sum(bool(cell.strip()) for cell in line.cells)


def find_header(top: list[Line], columns: Columns, place: str) -> Line | None:
    """The first line that names the source and the target, or else the first that names the source."""
    named = [line for line in top if columns.locate(line.cells, "source", f"{place} {line.number}") is not None]
    whole = (line for line in named if columns.locate(line.cells, "target", f"{place} {line.number}") is not None)
    return next(chain(whole, named), None)


def _named_header(top: list[Line], columns: Columns, place: str) -> Line:
    header = find_header(top, columns, place)
    if header is None:
        shown = next((line for line in top if len(line.cells) > 1), top[0])
        raise InputError(
            columns.missing(shown.cells, "source", f"{place} {shown.number}")
            + " If the file has no header, give numbers: source_column: 0 and target_column: 1."
        )
    above = [line for line in top if line.number < header.number and line.delimiter == header.delimiter]
    full_rows = sum(1 < _filled(header) <= _filled(line) for line in above)
    if full_rows:
        columns.remarks["above"] = (
            f"{place} {header.number} is the header, so {full_rows} full row(s) above it are not read."
        )
    return header


def header_or_numbers(top: list[Line], columns: Columns, reading: ReadingSettings, place: str) -> Line | None:
    """``None`` where columns go by number. ``top`` has no blank lines, and ``place`` is the like of "a.csv, line"."""
    numbers = columns.numbers
    if numbers is None:
        if reading.has_header is False:
            raise InputError(f"{place} 1: without a header, source_column and target_column must be numbers, from 0.")
        return _named_header(top, columns, place)
    # Numbers are names too: pandas writes the header 0,1, and a column may be called 2024.
    header = None
    if reading.has_header is not False:
        header = find_header(top, columns, place)
    if header is not None and max(numbers) >= max(len(line.cells) for line in top):
        return header
    if (
        header is not None
        and header.number == top[0].number
        and {*map(str, numbers)} <= {*map(str.strip, header.cells)}
        # A lone number beside text is rather the first row's id.
        and (len(numbers) > 1 or columns.target is not None or "".join(header.cells).replace(" ", "").isdigit())
    ):
        if reading.has_header is None:
            columns.remarks["header"] = (
                f"{place} {header.number} is read as a header. If it is a row, set has_header: false."
            )
        return header
    if columns.target is None and columns.target_required:
        raise InputError(f"{place} 1: source_column is a number, so give target_column as a number too.")
    return None


def _row(cells: list[str], places: dict[str, int], where: str) -> dict[str, str]:
    row = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
    for text in row.values():
        if isinstance(text, Unreadable):
            raise InputError(f"{where}: {text}")
    return row


def named_examples(records: Records, header: Line, columns: Columns, place: str, cure: str) -> Examples:
    """``records`` are those below the header. A row may lack cells that are not used."""
    names = header.cells
    places = {name: names.index(name) for name in columns.needed(names, f"{place} {header.number}")}
    required = max(names.index(name) for name in columns.required(names, f"{place} {header.number}"))
    width = max(at for at, name in enumerate(names) if name.strip()) + 1
    for number, cells in records:
        if is_blank(cells) or cells == names:
            yield None
        elif len(cells) <= required or (cure and not is_blank(cells[width:])):
            advice = cure if len(cells) > width else "Is a cell missing, or does a text have a line break?"
            raise InputError(f"{place} {number}: {len(cells)} cell(s), but the header has {width}. {advice}")
        else:
            where = f"{place} {number}"
            yield columns.example(_row(cells, places, where), where, names)


def _is_header(cells: list[str], reading: ReadingSettings) -> bool:
    if reading.has_header is not None:
        return reading.has_header
    return {cell.strip().casefold() for cell in cells} == {"source", "target"}


def numbered_examples(records: Records, columns: Columns, reading: ReadingSettings, place: str, cure: str) -> Examples:
    """With no header to go by, every row must be as wide as the first. ``cure`` is empty where cells cannot slip."""
    places = columns.numbers or []
    named = dict(zip(columns.numbered, places, strict=True))
    width = 0
    for number, cells in records:
        if is_blank(cells):
            yield None
            continue
        is_first = width == 0
        if is_first:
            width = len(cells)
        if width <= max(places):
            raise InputError(
                f"{place} {number}: there is no column {max(places)} among {width}. Numbers start at 0. "
                "Remove any title above the rows, or set `delimiter` if the cells are split wrongly."
            )
        if cure and (len(cells) < width or not is_blank(cells[width:])):
            raise InputError(f"{place} {number}: {len(cells)} cell(s), but the first row has {width}. {cure}")
        if not (is_first and _is_header([cells[at] for at in places[:2]], reading)):
            where = f"{place} {number}"
            yield columns.example(_row(cells, named, where), where)
        elif columns.headers and cells != columns.headers[0]:
            columns.remarks["headers"] = (
                f"{place} {number} is dropped as a header, but differs from the first shard's. If it is a row, give "
                "every shard a header, or none."
            )
        else:
            columns.headers.append(cells)
