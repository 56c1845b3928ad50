"""The forms of an output file. Each line has a record's own columns, and then those that were made for it."""

import base64
import csv
import datetime
import decimal
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from xlatune.errors import UserError

Row = dict[str, Any]
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_ROW_GROUP = 1024


class Jsonl:
    is_appended = True  # else the lines that are made wait in a file of their own, until `assemble`

    def __init__(self, made: Sequence[str]) -> None:
        """`made` are the columns that are added."""
        self.made, self.own = list(made), dict[str, None]()

    def note(self, records: Sequence[Row]) -> None:
        """All records come through here before anything is written."""
        self.own |= dict.fromkeys(name for record in records for name in record)

    def name_of(self, column: str) -> str:
        """A record's own column gives way to one that is made."""
        name = column
        while name in self.made or (name != column and name in self.own):
            name = f"input_{name}"
        return name

    def head(self) -> bytes:
        return b""

    def lines(self, records: Sequence[Row], made: Sequence[Row]) -> bytes:
        return _json_lines(map(self._joined, records, made))

    def _joined(self, record: Row, made: Row) -> Row:
        return {self.name_of(name): cell for name, cell in record.items()} | made

    @staticmethod
    def read(path: Path) -> list[Row]:
        with path.open("rb") as file:
            return list(map(json.loads, file))


class Csv(Jsonl):
    def head(self) -> bytes:
        return _csv_lines([[*map(self.name_of, self.own), *self.made]])

    def lines(self, records: Sequence[Row], made: Sequence[Row]) -> bytes:
        pairs = zip(records, made, strict=True)
        return _csv_lines([*map(record.get, self.own), *map(more.get, self.made)] for record, more in pairs)

    @staticmethod
    def read(path: Path) -> list[Row]:
        csv.field_size_limit(2**31 - 1)
        with path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


class Parquet(Jsonl):
    """A file can only be read once its footer is written, so it is put together whenever the command ends."""

    is_appended = False

    def __init__(self, made: Mapping[str, Any]) -> None:
        """`made` has a value of each column's type."""
        super().__init__(list(made))
        self._example, self._types = dict(made), dict[str, Any]()  # None where the cells have no one type

    def note(self, records: Sequence[Row]) -> None:
        import pyarrow

        super().note(records)
        for name in (name for name in self.own if self._types.get(name, True) is not None):
            try:
                kinds = self._types.get(name, pyarrow.null()), pyarrow.array([one.get(name) for one in records]).type
                schemas = [pyarrow.schema([(name, kind)]) for kind in kinds]
                self._types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                self._types[name] = None

    def lines(self, records: Sequence[Row], made: Sequence[Row]) -> bytes:
        return _json_lines(made)

    def assemble(self, records: Iterator[Row], lines: Path, path: Path) -> None:
        import pyarrow.parquet

        as_text = {name for name, kind in self._types.items() if kind is None or "struct<>" in str(kind)}
        fields = [(self.name_of(k), pyarrow.string() if k in as_text else kind) for k, kind in self._types.items()]
        schema = pyarrow.schema([*fields, *pyarrow.Table.from_pylist([self._example]).schema])
        with lines.open("rb") as file, pyarrow.parquet.ParquetWriter(path, schema) as writer:
            rows = (
                self._joined(record | {name: _text(record.get(name)) for name in as_text}, json.loads(line))
                for line, record in zip(file, records, strict=False)
            )
            while group := list(islice(rows, _ROW_GROUP)):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))

    @staticmethod
    def read(path: Path) -> list[Row]:
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path).to_pylist()


def row_of(record: Any) -> Row:
    from xlatune.data.readers.values import native  # it is slow to import

    return {str(name): native(cell) for name, cell in record.items()}


def format_of(path: str) -> type[Jsonl]:
    kinds: dict[str, type[Jsonl]] = {".jsonl": Jsonl, ".csv": Csv, ".parquet": Parquet}
    if (suffix := Path(path).suffix.lower()) not in kinds:
        raise UserError(f"The name of output_file must end in {', '.join(kinds)}, and is {path}.")
    return kinds[suffix]


def _in_json(value: Any) -> Any:
    if isinstance(value, Image):
        value.save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return (
        float(value)
        if isinstance(value, decimal.Decimal) and decimal.Decimal(str(float(value))) == value
        else str(value)
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_in_json)


def _json_lines(rows: Iterable[Row]) -> bytes:
    """Python's `splitlines` would break a line at the three that are escaped."""
    text = "".join(_json(row) + "\n" for row in rows)
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text).encode(errors="backslashreplace")


def _text(cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell and cell.encode(errors="backslashreplace").decode()
    return _json(cell) if isinstance(cell, Mapping | list | int | float) else str(_in_json(cell))


def is_like_a_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text) and text not in ("+", "-")


def _csv_lines(rows: Iterable[Sequence[Any]]) -> bytes:
    """A spreadsheet would run a cell that begins like a formula, so that gets an apostrophe before it."""
    texts = ([_text(cell) or "" for cell in row] for row in rows)
    safe = (["'" * is_like_a_formula(text) + text for text in row] for row in texts)
    csv.writer(file := io.StringIO()).writerows(safe)
    return file.getvalue().encode()
