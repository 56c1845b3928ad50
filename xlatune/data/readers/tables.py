"""What CSV, TSV and workbooks share: a header row, perhaps under a title, and the records below it."""

from collections.abc import Iterable, Iterator, Sequence

from xlatune.config import SFTConfig
from xlatune.data.cells import Doubtful
from xlatune.data.columns import NAME_THE_COLUMNS, column_name, has_shape
from xlatune.errors import UserError

TITLE_ROWS = 30  # at most, above the header


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def names_of(header: Sequence[str]) -> list[str]:
    return [cell.strip(' "') for cell in header]


def is_header(row: Sequence[str], config: SFTConfig) -> bool:
    return has_shape(names_of(row), config)


def no_header(name: str, first: str) -> str:
    return (
        f"{name} has no header row that says what to learn; it begins {first[:80]!r}.\n"
        "If it has no header, name its columns in order, as in --dataset_columns question answer. "
        f"Else {NAME_THE_COLUMNS}"
    )


def body(name: str, columns: list[str], rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Of the numbered rows below the header, those that hold a record."""
    names = [column_name(cell) for cell in columns]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{name}: two columns are named {twice}. Rename or remove one.")
    for number, row in rows:
        is_blank = not filled(row) and not any(isinstance(cell, Doubtful) for cell in row)
        if not is_blank and [column_name(cell) for cell in row] != names:  # joined files repeat their header
            yield number, row


def record(columns: list[str], row: list[str]) -> dict[str, str]:
    return {name: cell for name, cell in zip(columns, row, strict=False) if name}
