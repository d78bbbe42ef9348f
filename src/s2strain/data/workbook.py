"""Excel workbooks. A cell gives the text that it shows, or a reason why that is not known."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import TYPE_CHECKING, cast

from ..config.data import ReadingSettings
from ..errors import InputError, MissingLibraryError
from ..textfiles import DataFile
from .columns import Columns, Examples
from .tables import (
    LINES_ABOVE_HEADER,
    Line,
    Records,
    Unreadable,
    find_header,
    header_or_numbers,
    is_blank,
    named_pairs,
    numbered_pairs,
)

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# A workbook keeps its texts in one list, which has to be in memory.
MAX_UNPACKED_BYTES = 2**30
_SHEETS_OF = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_ISO_FORMATS = {"yyyy-mm-dd": "%Y-%m-%d", "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S", "hh:mm:ss": "%H:%M:%S"}


@contextmanager
def _opened(file: DataFile, results: bool) -> Iterator["Workbook"]:
    """``results`` gives what formulas came to, in place of the formulas."""
    try:
        import openpyxl
    except ImportError as error:
        raise MissingLibraryError(f"Reading {file.path} needs openpyxl: pip install openpyxl") from error
    try:
        with file.open_bytes() as stream:
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{file.path} unpacks to more than 1 GiB, which is the limit. Save it as CSV (UTF-8).")
            # It warns of styles and charts that it would not save again.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
            with closing(book):
                yield book
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise InputError(f"{file.path} is not a whole .xlsx workbook, or has a password: {error}") from error


def _shown(cell: "ReadOnlyCell") -> str:
    value: object = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, str):
        if cell.data_type == "e":
            return Unreadable(f"cell {cell.coordinate} holds the error {value}. Correct it, or format it as Text.")
        # Excel's spelling of control characters, which openpyxl leaves in.
        return re.sub("_x(00[01][0-9A-F])_", lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    form = cell.number_format or "General"
    if isinstance(value, int | float) and form in ("General", "@"):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if isinstance(value, int | float) and (found := _NUMBER_FORMAT.fullmatch(form)):
        grouped, digits, decimals, percent = found.groups("")
        step, exact = Decimal(10) ** -len(decimals), Decimal(str(value)) * (100 if percent else 1)
        number = exact.quantize(step, context=Context(999, ROUND_HALF_UP))
        width = (number < 0) + len(digits) + bool(decimals) + len(decimals)
        return f"{number:0{width}{',' if grouped else ''}f}{percent}"
    if isinstance(value, datetime.date | datetime.time) and (iso := _ISO_FORMATS.get(form.replace("\\", "").lower())):
        return value.strftime(iso)
    return Unreadable(
        f"cell {cell.coordinate} holds {value} in the format {form!r}, so its text is not known. "
        "Format the column as Text and type it again, or save the sheet as CSV (UTF-8)."
    )


def _rows(book: "Workbook", name: str) -> Iterator[tuple["ReadOnlyCell", ...]]:
    # Some programs store too small a size, and rows past it would be dropped.
    cast("ReadOnlyWorksheet", book[name]).reset_dimensions()
    return cast(Iterator[tuple["ReadOnlyCell", ...]], book[name].iter_rows())


def _never_calculated(file: DataFile) -> bool:
    """XlsxWriter, and so pandas, stores 0 for every formula. openpyxl reports this mark even where it is absent."""
    with file.open_bytes() as stream:
        return b'fullCalcOnLoad="1"' in zipfile.ZipFile(stream).read("xl/workbook.xml")


def _records(file: DataFile, book: "Workbook", name: str, above: int = 0, width: int = 0) -> Records:
    with ExitStack() as stack:
        results, stand_in = None, None
        for number, row in islice(enumerate(_rows(book, name), 1), above, None):
            cells = [_shown(cell) if cell.data_type != "f" else "" for cell in row]
            if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
                if results is None:
                    results = enumerate(_rows(stack.enter_context(_opened(file, True)), name), 1)
                    stand_in = 0 if _never_calculated(file) else None
                computed = next(each for at, each in results if at == number)
                for at in formulas:
                    unknown = computed[at].value in (None, stand_in) and computed[at].data_type == "n"
                    why = f"cell {row[at].coordinate} is a formula with no stored result. Save the file with Excel."
                    cells[at] = Unreadable(why) if unknown else _shown(computed[at])
            yield number, cells + [""] * (width - len(cells))


def read_workbook(file: DataFile, columns: Columns, reading: ReadingSettings) -> Examples:
    with _opened(file, False) as book:
        names = [sheet.title for sheet in book.worksheets]
        if reading.sheet is not None and reading.sheet not in names:
            raise InputError(f"{file.path} has no sheet {reading.sheet!r}, only {names}.")
        tops = {}
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for name in visible if reading.sheet is None else [reading.sheet]:
            first_rows = islice(_records(file, book, name), LINES_ABOVE_HEADER)
            if top := [Line(number, cells) for number, cells in first_rows if not is_blank(cells)]:
                tops[name] = top
        if not tops:
            raise InputError(f"{file.path} is empty, or starts with {LINES_ABOVE_HEADER} empty rows.")
        headed = [name for name, top in tops.items() if find_header(top, columns, f"{file.path}, row")]
        fitting = list(tops) if columns.numbers else headed or list(tops)[:1]
        own = [name for name in visible if name.strip().casefold() in _SHEETS_OF[columns.split]]
        name, *others = [name for name in own if name in fitting] or fitting
        if others:
            raise InputError(
                f"{file.path}: the rows could be in any of {[name, *others]}. Say which with `sheet`, or for one sheet "
                "for each split, call them train, validation and test."
            )
        if own and name not in own:
            columns.remarks["sheet"] = f"{file.path}: the {columns.split} rows are from sheet {name!r}, not {own[0]!r}."
        place = f"{file.path}, sheet {name!r}, row"
        if (header := header_or_numbers(tops[name], columns, reading, place)) is None:
            width = max(len(line.cells) for line in tops[name])
            yield from numbered_pairs(_records(file, book, name, 0, width), columns, reading, place, "")
        else:
            records = _records(file, book, name, header.number, len(header.cells))
            yield from named_pairs(records, header, columns, place, "")
