"""What CSV, TSV and workbooks share: a header row, perhaps under a title, and the records below it."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

from xlatune.data.notes import is_lenient
from xlatune.data.readers import reprs
from xlatune.data.readers.opening import Expected
from xlatune.data.readers.values import Doubtful, column_name
from xlatune.errors import UserError, did_you_mean

NAME_THE_COLUMNS = (
    "say which columns to use, with dataset_prompt_field and dataset_completion_field, "
    "dataset_messages_field or dataset_text_field."
)
TITLE_ROWS = 30  # at most, above the header
_FEW_ROWS = 6  # further down, a row that reads like a header is more likely a record


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def names_of(header: Sequence[str]) -> list[str]:
    return [cell.strip(' "') for cell in header]


def header(rows: Sequence[Sequence[str]], expected: Expected) -> int | None:
    """The widest row that names a format; of equals, the first. A cell such as "chat" makes no header of a record."""

    def is_record(number: int) -> bool:
        above = (r for r in rows[:number] if _looks_like_names(r, expected) and _width(r) >= filled(rows[number]))
        return not is_lenient() and not _looks_like_names(rows[number], expected) and any(above)

    found = (number for number, row in enumerate(rows) if expected.has_format(names_of(row)) and not is_record(number))
    return max(found, key=lambda number: filled(rows[number]), default=None)


def _is_a_name(cell: str) -> bool:
    is_wordy = len(cell.split()) > 5 or len(cell) > 50 or cell.endswith((".", "?", "!"))
    return not is_wordy and bool(re.search(r"[^\W\d]", cell))


def _is_surely_a_header(row: Sequence[str], expected: Expected) -> bool:
    return expected.names_an_exchange(list(filter(_is_a_name, names_of(row))))


def _looks_like_names(row: Sequence[str], expected: Expected) -> bool:
    names = [name for name in names_of(row) if name.strip()]
    return _is_surely_a_header(row, expected) or (bool(names) and all(map(_is_a_name, names)))


def _width(row: Sequence[str]) -> int:
    """Up to its last filled cell, as pandas gives its index a column with no name."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def seems_data(rows: Sequence[Sequence[str]], expected: Expected) -> bool:
    """Whether a table with no known header would be missed, if it were passed over as notes."""
    is_a_choice = is_lenient() or expected.asked
    return not is_a_choice and any(_is_surely_a_header(row, expected) for row in rows[:-1])


def no_header(name: str, rows: Sequence[Sequence[str]], expected: Expected) -> str:
    """For a table whose first rows name no format."""
    rows = [row for row in rows if filled(row)] or [[""]]
    width = statistics.mode(map(_width, reversed(rows)))  # a title is mostly narrower than the table
    sure = next((number for number, row in enumerate(rows[:_FEW_ROWS]) if _is_surely_a_header(row, expected)), None)
    number = next(number for number, row in enumerate(rows) if _width(row) >= width) if sure is None else sure
    names, below = names_of(rows[number]), rows[number + 1 :]
    aim = "ask" if expected.is_for_prompts else "learn"
    columns = [*expected.example_columns, *(f"other{n}" for n in range(3, len(names) + 1))]
    columns = ["text"] if len(names) == 1 else columns
    without = f"name its columns in order, as in: --dataset_columns {' '.join(columns)}"
    if not _looks_like_names(names, expected):
        return (
            f"{name} has no header row that says what to {aim}; it begins {', '.join(names)[:80]!r}.\n"
            f"  If it has no header, {without}\n  Else {NAME_THE_COLUMNS}"
        )
    cells = {one: "".join("".join(row[n : n + 1]) for row in below) for n, one in enumerate(names) if one.strip()}
    lines = [f"{name} has the columns {', '.join(cells)}, and their names do not say what to {aim}."]
    if asked := expected.asked:
        near = did_you_mean(asked[0], map(column_name, cells))
        lines = [f"{name} has no column {asked[0]}; it has {', '.join(cells)}.{near}"]
    flags = expected.suggested_flags(cells)
    lines.append(f"Say which to use, as in: {flags}" if flags else "Add what is missing.")
    return "\n  ".join(lines + [f"If that row is a record and no header, {without}"] * (sure is None))


def body(
    name: str, columns: list[str], rows: Iterable[tuple[int, list[str]]], keeps_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Of the numbered rows below the header, those that hold a record.

    Empty cells may be one, but not an empty line, nor the rows that a spreadsheet leaves below a table.
    """
    names, empty = [column_name(cell) for cell in columns], list[tuple[int, list[str]]]()
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{name}: two columns are named {twice}. Rename or remove one.")
    for number, row in rows:
        if not filled(row) and not any(isinstance(cell, Doubtful) for cell in row):
            empty += [(number, row)] * (keeps_empty and len(row) >= len(columns))
        elif [column_name(cell) for cell in row] != names:  # joined files repeat their header
            yield from (*empty, (number, row))
            empty = []
    yield from empty * (len(columns) == 1)


def record(columns: list[str], row: list[str], expected: Expected) -> dict[str, str]:
    """A column with no name, such as pandas' index, is not learned. Where records are written again, it is kept."""
    if expected.is_for_prompts:
        columns = [
            name or f"Unnamed: {n}" * bool(cell) for n, (name, cell) in enumerate(zip(columns, row, strict=False))
        ]
    return {name: reprs.marked(cell) for name, cell in zip(columns, row, strict=False) if name}
