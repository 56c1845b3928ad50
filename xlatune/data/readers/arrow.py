"""Parquet and Arrow, a batch of rows at a time."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow.ipc
import pyarrow.parquet

from xlatune.data.notes import Rule
from xlatune.data.readers.opening import DataFile
from xlatune.data.readers.values import from_arrow, if_telling, with_class_names
from xlatune.data.types import BadRecord, Item
from xlatune.errors import UserError

_ROWS_AT_A_TIME = 256


def read_parquet(file: DataFile) -> Iterator[Item]:
    with file.binary() as stream:
        yield from _items(file, pyarrow.parquet.ParquetFile(stream).iter_batches(_ROWS_AT_A_TIME))


def read_arrow(file: DataFile) -> Iterator[Item]:
    is_stream = not file.head().startswith(b"ARROW1")
    with file.binary() as stream:
        if is_stream:
            yield from _items(file, pyarrow.ipc.open_stream(stream))
        else:
            reader = pyarrow.ipc.open_file(stream)
            yield from _items(file, map(reader.get_batch, range(reader.num_record_batches)))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """datasets keeps its features in the schema. A later edit may have left them beside a column of another type."""
    numbered = [field.name for field in schema if pyarrow.types.is_integer(field.type)]
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if name in numbered and feature.get("_type") == "ClassLabel"
        }
    return {}


def _items(file: DataFile, batches: Iterable[Any]) -> Iterator[Item]:
    numbers = itertools.count(1)
    for batch in batches:
        kind = if_telling(pyarrow.struct(list(batch.schema)))
        classes = _class_names(batch.schema)
        remarks = (Rule.ARROW_MAPS,) if kind is not None else ()
        for start in range(0, len(batch), _ROWS_AT_A_TIME):
            part = batch.slice(start, _ROWS_AT_A_TIME)
            size = part.nbytes // len(part)
            for record in part.to_pylist():
                place = f"{file.name}, row {next(numbers)}"
                try:
                    record = from_arrow(record, kind, is_decoded=False)
                except BadRecord as problem:
                    raise UserError(f"{place}: {problem}") from None
                yield Item(place, with_class_names(record, classes), size, remarks)
