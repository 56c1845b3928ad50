"""One file to its records."""

from collections.abc import Iterator

from xlatune.data.readers import arrow, delimited, json_records, plain, workbook
from xlatune.data.readers.opening import DataFile, Expected
from xlatune.data.types import Item
from xlatune.errors import UserError

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet", ".arrow", ".feather")
SUFFIXES = (*_TABLES, ".txt", ".text", ".md", *workbook.SUFFIXES)
TABLES = (".csv", ".tsv", ".tab", ".txt", *workbook.SUFFIXES)  # those whose header may be missing


def read(file: DataFile, expected: Expected) -> Iterator[Item]:
    with file.explained():
        start = file.head()
        if file.sheet is not None:
            yield from workbook.read(file, expected)
        elif start.startswith(b"PAR1") or file.suffix == ".parquet":
            yield from arrow.read_parquet(file)
        elif start.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or file.suffix in (".arrow", ".feather"):
            yield from arrow.read_arrow(file)
        elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(
                f"{file.name} is a workbook or a document. Save it as CSV UTF-8, as plain text, or as a workbook "
                "whose name ends in .xlsx."
            )
        elif start.startswith(b"version https://git-lfs"):
            raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        elif file.suffix in (".csv", ".tsv", ".tab"):
            yield from delimited.read(file, expected)
        elif file.suffix in (".jsonl", ".ndjson", ".json") or json_records.looks_like_json(file):
            yield from json_records.read(file, expected)
        elif file.suffix not in SUFFIXES:
            raise UserError(f"{file.name} is of no known kind. Its name must end in one of {', '.join(SUFFIXES)}.")
        elif delimited.looks_like_table(file, expected):  # Excel's "Unicode Text" is a TSV named .txt
            yield from delimited.read(file, expected)
        else:
            yield from plain.read(file)
