"""Excel workbooks. A sheet is a table, and a cell is the text that it shows."""

import datetime
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from xlatune.data.notes import warning
from xlatune.data.readers import number_formats, tables
from xlatune.data.readers.opening import DataFile, Expected
from xlatune.data.readers.values import Doubtful, Formatted, date_text
from xlatune.data.types import Item
from xlatune.errors import UserError, first_line

SUFFIXES = (".xlsx", ".xlsm")
_PLAIN_NUMBER = re.compile(r"(#,##)?0+(\.0+)?%?")
# How Excel stores a control character. openpyxl's unescape would also change a typed size_x1080_y.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")


class NoTable(UserError):
    def __init__(self, message: str, seems_data: bool = False) -> None:
        super().__init__(message)
        self.seems_data = seems_data


@contextmanager
def _opened(file: DataFile, formulas: bool = False) -> Iterator[Any]:
    import openpyxl

    with file.explained(), file.binary() as stream:
        content = io.BytesIO(stream.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter here
            book = openpyxl.load_workbook(content, read_only=True, data_only=not formulas)
        with closing(book):
            yield book
    except (zipfile.BadZipFile, zlib.error, OSError, KeyError, ValueError, TypeError, IndexError, SyntaxError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot read {file.name} as a workbook: {first_line(error)}. "
            "Save it as CSV UTF-8, or as .xlsx with no password."
        ) from None


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # many writers record a wrong size
    return sheet.iter_rows()


def _header(sheet: Any, expected: Expected) -> tuple[int, list[str]] | None:
    """Its row, from 1, and its names."""
    if expected.config.dataset_columns:
        return 0, expected.config.dataset_columns
    rows = _first_rows(sheet)
    number = tables.header(rows, expected)
    return None if number is None else (number + 1, tables.names_of(rows[number]))


def _first_rows(sheet: Any) -> list[list[str]]:
    return [list(map(_text, row)) for row in itertools.islice(_cells(sheet), tables.TITLE_ROWS)]


def sheets(file: DataFile, expected: Expected) -> tuple[list[str], list[str]]:
    """The sheets that show a table, and the others that hold something."""
    with _opened(file) as book:
        starts = {
            sheet.title: next((text for row in _cells(sheet) for text in map(_text, row) if text.strip()), "")
            for sheet in book.worksheets
        }
        used = [name for name, start in starts.items() if start]
        found = [name for name in used if book[name].sheet_state == "visible" and _header(book[name], expected)]
        if not found:  # a cover sheet may come before the table
            rows = max((_first_rows(book[k]) for k in used), key=lambda own: sum(map(tables.filled, own)), default=[])
            raise NoTable(tables.no_header(file.name, rows, expected), tables.seems_data(rows, expected))
        for name in (name for name in used if name not in found and book[name].sheet_state == "visible"):
            if tables.seems_data(_first_rows(book[name]), expected):
                raise UserError(
                    f"{file.name}: the sheet {name} seems to hold questions and answers, under other names than "
                    f"{found[0]} has. Give its columns those names, or hide the sheet to leave it out."
                )
    return found, [name for name in used if name not in found]


def read(file: DataFile, expected: Expected) -> Iterator[Item]:
    with _opened(file) as book, _opened(file, formulas=True) as formulas:
        header = _header(book[file.sheet], expected)
        assert header
        above, columns = header
        pairs = zip(_cells(book[file.sheet]), _cells(formulas[file.sheet]), strict=True)
        rows = itertools.islice(enumerate((list(map(_text, *pair)) for pair in pairs), 1), above, None)
        filled_up = ((number, row + [""] * (len(columns) - len(row))) for number, row in rows)
        for number, row in tables.body(file.name, columns, filled_up, expected.keeps_empty_rows):
            has_more = tables.filled(row[len(columns) :])
            yield Item(
                f"{file.name}, row {number}",
                tables.record(columns, row, expected),
                sum(map(len, row)),
                (warning("a cell stands beyond the last named column, and is not read"),) if has_more else (),
            )


def _text(cell: Any, formula: Any = None) -> str:
    value = cell.value
    if value is None:
        is_pending = formula is not None and formula.data_type == "f" and cell.data_type == "n"
        doubt = "a formula has no stored result, so its cell counts as empty. Open the workbook and save it"
        return Doubtful.of("", doubt) if is_pending else ""
    if cell.data_type == "e":
        return Doubtful.of("", f"a cell shows the error {value}, so it counts as empty")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return date_text(value)
    return _number(value, cell.number_format)


def _number(value: float, number_format: str) -> str:
    plain = number_formats.plain(value)
    if number_format in ("General", "@"):
        return plain
    shown = number_formats.shown(value, number_format)
    return shown if shown and _PLAIN_NUMBER.fullmatch(number_format) else Formatted.of(plain, number_format, shown)
