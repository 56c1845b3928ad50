"""Records that are given as an object: a list, a Dataset or a pandas DataFrame."""

import datetime
import decimal
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from xlatune.data.notes import Kind, Remark, Rule, as_remark
from xlatune.data.readers.opening import Expected
from xlatune.data.readers.values import Narrowed, Struct, from_arrow, if_telling, native, with_class_names
from xlatune.data.sources import splits
from xlatune.data.sources.iterators import remarks_on, replayable
from xlatune.data.sources.source import Source, digest_of, joined_sources, of_one_set
from xlatune.data.types import Item
from xlatune.errors import UserError, first_line
from xlatune.patches.datasets_private import fingerprint_of

REMARK = "xlatune_remark"  # a column in which a record in memory brings remarks, as `remark_cell` writes them


def is_frame(data: Any) -> bool:
    return hasattr(data, "iterrows")


def records_of(frame: Any) -> list[Struct]:
    names = [str(name) for name in frame.columns]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"Two of the DataFrame's columns are named {twice}. Rename or remove one.")
    records = [Struct() for _ in range(len(frame))]
    for name, (_, column) in zip(names, frame.items(), strict=True):
        through_arrow = _came_through_arrow(column)
        for record, cell in zip(records, column.tolist(), strict=True):
            record[name] = native(from_arrow(cell) if through_arrow else cell)
        if column.dtype == np.float64 or (column.dtype == object and through_arrow):
            _narrow(records, name)
    return records


def kinds_of(frame: Any) -> str:
    """What decides how its cells are read, beside their values."""
    return repr([(str(column.dtype), _came_through_arrow(column)) for _, column in frame.items()])


def _came_through_arrow(column: Any) -> bool:
    """Where pandas was given lists it keeps them. Arrays are what Arrow makes of them."""
    return hasattr(column.dtype, "pyarrow_dtype") or any(isinstance(cell, np.ndarray) for cell in column)


def _narrow(structs: list[Struct], key: str) -> None:
    values = [struct[key] for struct in structs if struct.get(key) is not None]
    if len(values) < len(structs) and all(isinstance(value, float) and value.is_integer() for value in values):
        for struct in structs:
            if struct.get(key) is not None:
                struct[key] = Narrowed(struct[key])
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    inside = [part for part in parts if isinstance(part, Struct)]
    for inner in {inner for struct in inside for inner in struct}:
        _narrow(inside, inner)


def _rules_for(records: list[Struct], expected: Expected) -> Iterator[Rule]:
    if _has_rich_values(records):
        yield Rule.ONE_SPELLING
    if records and "text" in records[0] and expected.has_format(records[0].keys() - {"text"}, by_settings=False):
        yield Rule.FRAME_TEXT


def _has_rich_values(value: Any) -> bool:
    """Whether JSON with 15 decimals would change something in it."""
    if isinstance(value, Mapping | list):
        return any(map(_has_rich_values, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, float):
        return len(repr(value)) > 15 or round(value, 15) != value or abs(value) == float("inf")
    return isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal)


def from_memory(name: str, data: Any, split: str, expected: Expected) -> Source:
    data, parts = replayable(data), splits.parts(split)
    if not isinstance(data, Mapping):
        return joined_sources([(part, from_object(name, data, expected)) for part in of_one_set(parts)])
    parts = [splits.Part(split)] if split in data else parts  # of a DatasetDict
    if missing := [part.name for part in parts if part.name not in data]:
        raise UserError(f"The {name} has no split {missing[0]}; it has {', '.join(map(str, data))}. Pass one of them.")
    return joined_sources([(part, from_object(name, data[part.name], expected)) for part in parts])


def from_object(name: str, data: Any, expected: Expected) -> Source:
    remarks, kinds = remarks_on(data), ""
    if is_frame(data):
        data, kinds = records_of(data), kinds_of(data)
        remarks = tuple(_rules_for(data, expected))
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise UserError(f"The {name} must be a Dataset or a list of records. Give a file's name as dataset_name.")
    fingerprint = fingerprint_of(data)
    if isinstance(data, list | tuple):
        try:
            fingerprint = digest_of([data, kinds, remarks])
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise UserError(f"The {name} cannot be read: {first_line(error)}. Give JSON-like records.") from None
    elif getattr(data, "format", {}).get("type") == "custom":  # a transform may give other rows each time
        fingerprint = None

    def items() -> Iterator[Item]:
        for row, record in enumerate(_records(data), 1):
            brought = record.get(REMARK) if isinstance(record, dict) else None
            if brought is not None:
                record = type(record)({column: cell for column, cell in record.items() if column != REMARK})
            yield Item(f"{name}, row {row}", record, remarks=(*remarks, *_remarks_in(brought)))

    return Source(name, fingerprint, items)


def remark_cell(*remarks: Remark | Rule) -> str:
    return json.dumps(list(map(as_remark, remarks))) if remarks else ""


def _remarks_in(cell: str | None) -> list[Remark]:
    return [Remark(Kind(kind), text) for kind, text in json.loads(cell or "[]")]


def is_dataset(data: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def _records(data: Any) -> Iterator[Any]:
    if not is_dataset(data):
        return iter(data)
    import datasets

    is_transformed = getattr(data, "format", {}).get("type") == "custom"
    features = ({} if is_transformed else getattr(data, "features", None) or {}).items()
    classes = {name: feature.names for name, feature in features if isinstance(feature, datasets.ClassLabel)}
    records = map(partial(from_arrow, kind=arrow_type(data)), _undecoded(data))
    return map(partial(with_class_names, names=classes), records)


def _undecoded(dataset: Any) -> Any:
    """Its images as their files' bytes. Decoding them here would fetch any web address, and name no record."""
    import datasets

    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"  # by a function that expects them decoded
    for name, feature in ({} if is_transformed else getattr(dataset, "features", None) or {}).items():
        inner = getattr(feature, "feature", feature)
        if isinstance(inner, datasets.Image) and inner.decode and isinstance(dataset, datasets.Dataset):
            plain = datasets.Image(decode=False)
            dataset = dataset.cast_column(name, plain if inner is feature else datasets.List(plain))
    return dataset


def arrow_type(dataset: Any) -> Any:
    features = getattr(dataset, "features", None)
    return if_telling(features.type) if features else None
