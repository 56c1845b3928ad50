"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from xlatune.data.notes import Remark, Rule, is_lenient, warning
from xlatune.data.readers import tables
from xlatune.data.readers.opening import MAX_RECORD, DataFile, Expected, too_large
from xlatune.data.types import Item
from xlatune.errors import UserError

_SEPARATORS = ",\t;|"
_ENCLOSED = "quotes enclose lines that look like rows"


class _Layout(NamedTuple):
    separator: str
    header_row: int  # from 0; -1 when there is none
    columns: list[str]


def _first_rows(sample: str, separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(itertools.islice(csv.reader(io.StringIO(sample), delimiter=separator), tables.TITLE_ROWS))
    return rows


def _starts(file: DataFile) -> dict[str, list[list[str]]]:
    """The first rows, by each separator. csv.Sniffer finds none in a single column, or under a title."""
    sample = file.sample()
    separators = _SEPARATORS if file.suffix == ".csv" else "\t" + _SEPARATORS
    return {separator: _first_rows(sample, separator) for separator in separators}


def _layout(file: DataFile, expected: Expected) -> _Layout | None:
    starts = _starts(file)
    if columns := expected.config.dataset_columns:
        separator = max(starts, key=lambda separator: sum(len(row) == len(columns) for row in starts[separator]))
        return _Layout(separator, -1, columns)
    numbers = {separator: tables.header(rows, expected) for separator, rows in starts.items()}
    headers = (_Layout(one, number, starts[one][number]) for one, number in numbers.items() if number is not None)
    return max(headers, key=lambda layout: tables.filled(layout.columns), default=None)


def _evenness(rows: list[list[str]]) -> int:
    """How many rows have one number of cells. It is highest for the table's own separator."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def looks_like_table(file: DataFile, expected: Expected) -> bool:
    layout = _layout(file, expected)
    return bool(
        layout and (expected.config.dataset_columns or (layout.separator == "\t" and tables.filled(layout.columns) > 1))
    )


def read(file: DataFile, expected: Expected) -> Iterator[Item]:
    layout = _layout(file, expected)
    if layout is None:
        if not file.sample().strip():
            return
        raise UserError(tables.no_header(file.name, max(_starts(file).values(), key=_evenness), expected))
    columns = tables.names_of(layout.columns)
    dialect: dict[str, Any] = {
        "delimiter": layout.separator,
        "skipinitialspace": len(columns) > 1 and all(cell.startswith(" ") for cell in layout.columns[1:]),
    }
    needed = max(index for index, name in enumerate(columns) if name.strip()) + 1
    doubts: dict[int, tuple[Remark | Rule, ...]] = {}
    if layout.separator == "\t":
        is_quoted = expected.config.dataset_quoted_cells
        if is_quoted is None:
            is_quoted, doubts = _quoting(file, dialect, layout, needed)
        dialect |= {} if is_quoted else {"quoting": csv.QUOTE_NONE}
    rows = itertools.islice(_rows(file, dialect), layout.header_row + 1, None)
    for line, row in tables.body(file.name, columns, rows, expected.keeps_empty_rows):
        if len(row) < needed or tables.filled(row[len(columns) :]):
            raise UserError(
                f"{file.name}, line {line}: it has {len(row)} cell(s), and there are {len(columns)} columns. "
                f"Remove the row, or put double quotes around a cell that holds {layout.separator!r} or a line break."
            )
        yield Item(
            f"{file.name}, line {line}", tables.record(columns, row, expected), sum(map(len, row)), doubts.get(line, ())
        )


class _Misquoted(UserError):
    pass


def _quoting(
    file: DataFile, dialect: dict[str, Any], layout: _Layout, needed: int
) -> tuple[bool, dict[int, tuple[Remark | Rule, ...]]]:
    """Whether a TSV has quoted cells, and remarks by line where that is in doubt.

    A spreadsheet's TSV quotes as CSV does. In a script's, a quote is just a character, and two may happen to pair up.
    """

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= needed and not tables.filled(cells[len(layout.columns) :])

    doubtful, has_escapes = [], False
    try:
        for line, row in itertools.islice(_rows(file, dialect), layout.header_row + 1, None):
            # A line that begins with a tab is more likely to be indented than to lack its first cell.
            further = (text.split("\t") for text in "\t".join(row).split("\n")[1:])
            doubtful += [line] if any(is_row(cells) and cells[0].strip() for cells in further) else []
            has_escapes |= any(cell.startswith('"') for cell in row)  # only a tripled quote gives that
    except _Misquoted:
        return False, {}
    if doubtful and not has_escapes and needed > 1:
        plain = itertools.islice(_rows(file, dialect | {"quoting": csv.QUOTE_NONE}), layout.header_row + 1, None)
        if all(is_row(row) for _, row in plain if tables.filled(row)):
            if not is_lenient():
                raise UserError(
                    f"{file.name}, line {doubtful[0]}: {_ENCLOSED}, so the file can be read in two ways.\n"
                    "  For one record a line: --dataset_quoted_cells false\n"
                    "  For one cell of several lines: --dataset_quoted_cells true"
                )
            as_lines = warning(f"{_ENCLOSED}. It is read as one record a line")
            return False, dict.fromkeys(doubtful, (as_lines, Rule.UNPAIRED_QUOTES))
    return True, dict.fromkeys(doubtful, (warning(f"{_ENCLOSED}. They are one cell of several lines"),))


def _rows(file: DataFile, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    with file.text() as stream:
        reader, line = csv.reader(_lines(stream, file.name), strict=True, **dialect), 1
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            if "field larger" in str(error):
                raise too_large(f"{file.name}, line {line}") from None
            raise _Misquoted(
                f"{file.name}, line {line}: a quoted cell does not end where it should ({error}). "
                'Inside one, write a quote as "".'
            ) from None


def _lines(stream: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_large(f"{name}, line {number}")
        yield line.lstrip("\ufeff").removesuffix("\x1a")
