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
from .columns import Columns
from .example import Examples
from .tables import (
    LINES_ABOVE_HEADER,
    Line,
    Records,
    Unreadable,
    find_header,
    header_or_numbers,
    is_blank,
    named_examples,
    numbered_examples,
)

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# A workbook keeps its texts in one list, which has to be in memory.
MAX_UNPACKED_BYTES = 2**30
_SHEETS_OF = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_NUMBER_FORMAT = re.compile(r"(?:#(,)##)?(0+)(?:\.(0+))?(%?)")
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
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, ValueError) as error:
        raise InputError(f"{file.path} is not a whole .xlsx workbook, or has a password: {error}") from error


def _formatted(number: Decimal, comma: str, digits: str, decimals: str, percent: str) -> str:
    """The other arguments are the parts of a number format."""
    if percent:
        number *= 100
    number = number.quantize(Decimal(10) ** -len(decimals), context=Context(999, ROUND_HALF_UP))
    width = (number < 0) + len(digits) + bool(decimals) + len(decimals)
    return f"{number:0{width}{comma}f}{percent}"


def _shown(cell: "ReadOnlyCell") -> str:
    value: object = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        if cell.data_type == "e":
            return Unreadable(f"cell {cell.coordinate} holds the error {value}. Correct it, or format it as Text.")
        # Excel's spelling of control characters, which openpyxl leaves in.
        return re.sub("_x(00[01][0-9A-F])_", lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    form = cell.number_format or "General"
    if isinstance(value, int) and form in ("General", "@"):
        return str(value)
    if isinstance(value, float) and form in ("General", "@"):
        return f"{value:.15g}"
    number_format = _NUMBER_FORMAT.fullmatch(form)
    if isinstance(value, int | float) and number_format:
        return _formatted(Decimal(str(value)), *number_format.groups(""))
    iso_format = _ISO_FORMATS.get(form.replace("\\", "").lower())
    if isinstance(value, datetime.date | datetime.time) and iso_format:
        return value.strftime(iso_format)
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


def _formula_result(cell: "ReadOnlyCell", coordinate: str, never_calculated: bool) -> str:
    is_missing = cell.value is None or (never_calculated and cell.value == 0)
    if is_missing and cell.data_type == "n":
        return Unreadable(f"cell {coordinate} is a formula with no stored result. Save the file with Excel.")
    return _shown(cell)


def _records(file: DataFile, book: "Workbook", name: str, above: int = 0, width: int = 0) -> Records:
    with ExitStack() as stack:
        results = None
        for number, row in islice(enumerate(_rows(book, name), 1), above, None):
            cells = list(map(_shown, row))
            formulas = [at for at, cell in enumerate(row) if cell.data_type == "f"]
            if formulas:
                if results is None:
                    results = enumerate(_rows(stack.enter_context(_opened(file, results=True)), name), 1)
                    never_calculated = _never_calculated(file)
                computed = next(each for at, each in results if at == number)
                for at in formulas:
                    cells[at] = _formula_result(computed[at], row[at].coordinate, never_calculated)
            yield number, cells + [""] * (width - len(cells))


def _choose_sheet(file: DataFile, book: "Workbook", columns: Columns, wanted: str | None) -> tuple[str, list[Line]]:
    """Its name, and its first rows that are not blank."""
    names = [sheet.title for sheet in book.worksheets]
    if wanted is not None and wanted not in names:
        raise InputError(f"{file.path} has no sheet {wanted!r}, only {names}.")
    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    candidates = visible if wanted is None else [wanted]
    tops = {}
    for name in candidates:
        first_rows = islice(_records(file, book, name), LINES_ABOVE_HEADER)
        top = [Line(number, cells) for number, cells in first_rows if not is_blank(cells)]
        if top:
            tops[name] = top
    if not tops:
        raise InputError(f"{file.path} is empty, or starts with {LINES_ABOVE_HEADER} empty rows.")
    fitting = list(tops)
    if not columns.numbers:
        headed = [name for name, top in tops.items() if find_header(top, columns, f"{file.path}, row")]
        fitting = headed or fitting[:1]
    of_split = [name for name in visible if name.strip().casefold() in _SHEETS_OF[columns.split]]
    name, *others = [name for name in of_split if name in fitting] or fitting
    if others:
        raise InputError(
            f"{file.path}: the rows could be in any of {[name, *others]}. Say which with `sheet`, or for one sheet "
            "for each split, call them train, validation and test."
        )
    if of_split and name not in of_split:
        columns.remarks["sheet"] = (
            f"{file.path}: the {columns.split} rows are from sheet {name!r}, not {of_split[0]!r}."
        )
    return name, tops[name]


def read_workbook(file: DataFile, columns: Columns, reading: ReadingSettings) -> Examples:
    with _opened(file, results=False) as book:
        name, top = _choose_sheet(file, book, columns, reading.sheet)
        place = f"{file.path}, sheet {name!r}, row"
        header = header_or_numbers(top, columns, reading, place)
        if header is None:
            width = max(len(line.cells) for line in top)
            yield from numbered_examples(_records(file, book, name, 0, width), columns, reading, place, "")
        else:
            records = _records(file, book, name, header.number, len(header.cells))
            yield from named_examples(records, header, columns, place, "")
