"""A value as it was written, so that a record gives the same tokens from any source.

Arrow gives all mappings in one place the same keys, in one order, and all numbers there one type. Whoever reads a
table marks its mappings as `Struct`. Whoever learns a value passes it through `as_meant`.
"""

import datetime
import decimal
import functools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow

from xlatune.data.notes import Note, Rule, applies, is_lenient, warning
from xlatune.data.readers.json_values import parsed
from xlatune.data.types import BadRecord

FILLED = warning(
    "Arrow gave its tool calls or schemas the keys of others, as nulls, which are left out. Arrow also "
    "sets the keys' order. To keep that order, or a null that is meant, store arguments and tools as JSON text"
)
_TO_CHOOSE = "To choose its spelling, store it as text"


class Struct(dict[str, Any]):
    """A mapping from a table. A null in it may only stand for another record's key, and 2.0 for 2."""


class Narrowed(int):
    """A float from a column that has gaps and only whole numbers, which is how pandas holds integers with gaps."""


class Doubtful(str):
    """A cell whose reader has a warning about it, which matters only if its column is used."""

    warning = ""

    @classmethod
    def of(cls, text: str, warning: str) -> "Doubtful":
        cell = cls(text)
        cell.warning = warning
        return cell


class Formatted(str):
    """A number that a spreadsheet shows with a currency, a unit or the like. A filter compares the number."""

    number_format = ""
    shown: str | None = None

    @classmethod
    def of(cls, number: str, number_format: str, shown: str | None) -> "Formatted":
        cell = cls(number)
        cell.number_format, cell.shown = number_format, shown
        return cell

    def learned(self, note: Note) -> str:
        if self.shown is not None:
            return self.shown if applies(Rule.NUMBER_AS_SHOWN, note) else str(self)
        if not is_lenient():
            raise BadRecord(
                f"a number has the format {self.number_format}, which xlatune cannot follow. Store it as text, or give "
                "it the format General."
            )
        note(warning(f"a number is learned without its format {self.number_format}, as when this run began"))
        return str(self)


class Repr(str):
    """The text that a table holds for an array, and that array."""

    value: Any = None

    @classmethod
    def of(cls, text: str, value: Any) -> "Repr":
        cell = cls(text)
        cell.value = value
        return cell


def _is_exact(kind: Any) -> bool:
    """Whether an Arrow type keeps each mapping's own keys."""
    return getattr(kind, "extension_name", None) == "arrow.json" or isinstance(kind, pyarrow.MapType)


def if_telling(kind: Any) -> Any:
    """The type if it holds one that is exact, else None, with which `from_arrow` is quicker."""
    kinds = (kind.field(index).type for index in range(kind.num_fields))
    return kind if _is_exact(kind) or any(if_telling(part) is not None for part in kinds) else None


def from_arrow(value: Any, kind: Any = None, is_decoded: bool = True) -> Any:
    """Marks the structs. `kind` is the Arrow type, where it is known; a Dataset decodes JSON by itself."""
    if _is_exact(kind):
        if is_decoded or value is None:
            return value
        if isinstance(value, str):
            return parsed(value, "a cell")
        return {key: from_arrow(part, kind.item_type, is_decoded) for key, part in value}
    if isinstance(value, Mapping):
        kinds = {field.name: field.type for field in kind} if isinstance(kind, pyarrow.StructType) else {}
        return Struct({key: from_arrow(part, kinds.get(key), is_decoded) for key, part in value.items()})
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value)
    if isinstance(value, list) and not _is_whole_numbers(value):
        return [from_arrow(part, getattr(kind, "value_type", None), is_decoded) for part in value]
    return value


def _is_whole_numbers(values: Any) -> bool:
    """Token ids are too many to look at one by one."""
    return len(values) > 16 and type(values[0]) is type(values[-1]) is int


def native(value: Any) -> Any:
    """In Python's own types, with None for each way of writing a missing value."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return (Struct if isinstance(value, Struct) else dict)({key: native(part) for key, part in value.items()})
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm":  # nanoseconds would list as integers
        value = value.astype(f"{value.dtype.kind}8[us]")
    if hasattr(value, "tolist"):
        return native(value.tolist())
    if isinstance(value, list | tuple):
        return list(value) if _is_whole_numbers(value) else [native(part) for part in value]
    is_missing = math.isnan(value) if isinstance(value, float) else type(value).__name__ in ("NaTType", "NAType")
    return None if is_missing else value


def as_meant(value: Any, note: Note, schema: Any = None, in_table: bool = False) -> Any:
    """For a value that is learned as it stands. `schema` is its JSON schema, where a tool declares one."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [as_meant(part, note, schema.get("items"), in_table) for part in value]
    if not isinstance(value, Mapping):
        return single(value, note, in_table, schema.get("type") == "integer")
    in_table = isinstance(value, Struct)
    kept = {key: part for key, part in value.items() if part is not None or not in_table or _must_be_null(schema, key)}
    if len(kept) < len(value):
        note(FILLED)
        note(Rule.ARROW_NULLS)
    return {key: as_meant(part, note, _property(schema, key), in_table) for key, part in kept.items()}


def _property(schema: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    properties = schema.get("properties")
    found = properties.get(key) if isinstance(properties, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _must_be_null(schema: Mapping[str, Any], key: str) -> bool:
    """An argument that is required and may be null cannot have been absent."""
    required, declared = schema.get("required"), _property(schema, key)
    may_be_null = declared.get("nullable") or "'null'" in repr([declared.get("type"), declared.get("anyOf")])
    return bool(may_be_null) and isinstance(required, list) and key in required


def single(value: Any, note: Note, in_table: bool = False, is_integer: bool = False) -> Any:
    """`as_meant` for a text, a number or a date. Anything else stays as it is."""
    if isinstance(value, Repr):
        return str(value) if is_lenient() else value.value
    if isinstance(value, Formatted):
        return value.learned(note)
    if isinstance(value, Doubtful):
        note(warning(value.warning))
        return str(value)
    if isinstance(value, Narrowed):
        if not is_integer:
            note(warning(f"pandas holds whole numbers with gaps as floats, so 2.0 is learned as 2. {_TO_CHOOSE}"))
        note(Rule.ONE_SPELLING)
        return int(value)
    if isinstance(value, float) and in_table:
        return _number(value, note, is_integer)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        text = date_text(value)
        if text != str(value):
            note(Rule.ONE_SPELLING)
        return text
    if isinstance(value, decimal.Decimal):
        return parsed(str(value), "a number")
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            return value.decode()
    return value


def _number(value: float, note: Note, is_integer: bool) -> float:
    if value.is_integer() and is_integer:
        note(Rule.ONE_SPELLING)
        return int(value)
    if value.is_integer():
        note(warning(f"its table holds a whole number as a float, so it is learned as 2.0 is, not as 2. {_TO_CHOOSE}"))
    elif len(repr(value)) > 16 and abs(value) < 1e38 and float(short := np.float32(value)) == value:
        note(Rule.ONE_SPELLING)
        return float(str(short))  # a float32 of 0.1 arrives as 0.10000000149011612
    return value


def date_text(value: Any) -> str:
    """Arrow, pandas and workbooks all hold a day as its midnight."""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not value.tzinfo:
        return str(value.date())
    return str(value.to_pytimedelta() if hasattr(value, "to_pytimedelta") else value)


class ClassIndex(int):
    """A cell of a ClassLabel column. It is its number, but for what it says of an answer."""

    name = ""  # the number -1 has none
    classes: Sequence[str] = ()


def with_class_names(record: Any, names: Mapping[str, Sequence[str]]) -> Any:
    for column, classes in names.items():
        if not isinstance(record.get(column), str | None):
            record[column] = cell = ClassIndex(record[column])
            cell.name, cell.classes = classes[cell] if 0 <= cell < len(classes) else "", classes
    return record


@functools.lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").lower())


def copy_of(record: Mapping[str, Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    return (Struct if isinstance(record, Struct) else dict)(cells)
