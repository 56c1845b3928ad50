"""From the data sets that a TRL script passes to what a run reads."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from xlatune.data.formats.columns import FORMATTED, READ, TOOLS
from xlatune.data.notes import Rule
from xlatune.data.readers.values import FILLED, Struct, from_arrow
from xlatune.data.sources import in_memory
from xlatune.data.sources.in_memory import REMARK, arrow_type, is_dataset, remark_cell
from xlatune.data.sources.iterators import peek, replayable
from xlatune.errors import UserError
from xlatune.utils.console import warn

Format = Callable[[Any], Any]
_BATCH = 1000  # as in Dataset.map


def formatted(dataset: Any, format: Format) -> Any:
    """With a text for each record. Its columns stay, for dataset_filter and to see what the function leaves out.

    In 2024 the function took a batch of columns and gave a list; today it takes one record.
    """
    remark = ""
    if in_memory.is_frame(dataset):
        dataset, remark = in_memory.records_of(dataset), remark_cell(Rule.FORMATTED_FRAME)
    elif isinstance(dataset, list | tuple) and not _is_uniform(dataset):
        remark = remark_cell(Rule.FORMATTED_LIST)
    first = _first(dataset := replayable(dataset))
    if not isinstance(first, Mapping):  # the reader will say what is wrong with it
        return dataset
    if "input_ids" in first:
        warn("formatting_func is not used, as in TRL: the records have input_ids.")
        if is_dataset(dataset):
            return dataset.map(_as_tokens, remove_columns=[name for name in first if name == "text"])
        records: Iterator[Any] = map(_as_tokens, dataset)
    else:
        kind = arrow_type(dataset) if is_dataset(dataset) else None
        texts = partial(_texts, format=format, takes_one=_takes_one(first, format), columns=tuple(first))
        if is_dataset(dataset):
            return dataset.map(partial(_of_batch, texts=texts, kind=kind), batched=True)
        records = (record for batch in _batches(dataset) for record in _beside(batch, texts(batch), remark))
    # A list is read whole, and anything else as a stream.
    return list(records) if isinstance(dataset, list | tuple) else replayable(records)


def _first(dataset: Any) -> Any:
    if in_memory.is_frame(dataset):
        return dict.fromkeys(dataset.columns)
    return peek(dataset) if isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__") else None


def _takes_one(first: Mapping[str, Any], format: Format) -> bool:
    try:
        return not isinstance(_checked(format(dict(first)), str | list), list)
    except (TypeError, IndexError):
        return False


def _checked(result: Any, kind: Any) -> Any:
    if not isinstance(result, kind):
        raise UserError(f"formatting_func must return a record's text, and returned {result!r}.")
    return result


def _as_tokens(record: Mapping[str, Any]) -> dict[str, Any]:
    remark = remark_cell(Rule.FORMATTED_TOKENS)
    return {name: cell for name, cell in record.items() if name != "text"} | {REMARK: remark}


def _batches(records: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(records)
    return iter(lambda: list(itertools.islice(rest, _BATCH)), [])


def _of_batch(batch: Mapping[str, Any], texts: Callable[..., Any], kind: Any) -> dict[str, list[Any]]:
    rows = (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))
    given = [from_arrow(row, kind) for row in rows]
    records = texts(given)
    emptied = {name: [None] * len(records) for name in batch if len(records) != len(given)}
    return emptied | {name: [record[name] for record in records] for name in (FORMATTED, READ, REMARK)}


def _beside(given: list[Any], texts: list[dict[str, Any]], remark: str) -> Iterator[dict[str, Any]]:
    """A function of batches may give more texts than it got records, or fewer. Those belong to no record."""
    for record, text in zip(given if len(given) == len(texts) else [{}] * len(texts), texts, strict=True):
        yield {str(name): cell for name, cell in record.items()} | text | {REMARK: text[REMARK] or remark}


class _Watched(dict[str, Any]):
    """Notes the columns that a function reads."""

    def __init__(self, cells: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(cells)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With a method of its own, `**record` goes through __getitem__."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self._read.add(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def values(self) -> Any:
        self._read.update(self)
        return super().values()


def _texts(given: list[Any], format: Format, takes_one: bool, columns: tuple[str, ...]) -> list[dict[str, Any]]:
    if wrong := [record for record in given if not isinstance(record, Mapping)]:
        raise UserError(f"formatting_func takes records, and one is {wrong[0]!r}. Give each as a mapping of columns.")
    dropped: list[str] = []
    read: set[str] = set()
    # A function written for a Dataset counts on every column.
    records = [dict.fromkeys(columns) | _unfilled(record, dropped) for record in given]
    if takes_one:
        texts = [_checked(format(_Watched(record, read)), str | None) for record in records]
    else:
        names = dict.fromkeys(name for record in records for name in record)
        batch = {name: [record.get(name) for record in records] for name in names}
        texts = _checked(format(_Watched(batch, read)), list)
    remark = remark_cell(FILLED, Rule.ARROW_NULLS) if dropped else ""
    listed = json.dumps(sorted(map(str, read)))
    return [{FORMATTED: "" if text is None else text, READ: listed, REMARK: remark} for text in texts]


def _unfilled(value: Any, dropped: list[str], is_of_a_tool: bool = False) -> Any:
    """Without the nulls that Arrow put into tool calls and schemas, which a chat template would write out."""
    if isinstance(value, list):
        return [_unfilled(part, dropped, is_of_a_tool) for part in value]
    if not isinstance(value, Mapping):
        return value
    nulls = [key for key, part in value.items() if part is None and is_of_a_tool and isinstance(value, Struct)]
    dropped += nulls
    return {
        key: _unfilled(part, dropped, is_of_a_tool or key in (*TOOLS, "arguments"))
        for key, part in value.items()
        if key not in nulls
    }


def _is_uniform(values: Iterable[Any]) -> bool:
    """Whether they agree in their types and keys, at every depth."""
    given = [value for value in values if value is not None]
    if len({(type(value), tuple(value) if isinstance(value, Mapping) else None) for value in given}) > 1:
        return False
    if given and isinstance(given[0], Mapping):
        return all(_is_uniform(value[key] for value in given) for key in given[0])
    return not given or not isinstance(given[0], list) or _is_uniform(itertools.chain.from_iterable(given))


def text_field(dataset: Any, name: str | None) -> str | None:
    """TRL reads its text field only where a record is no conversation, no prompt and not tokenised."""
    if name != "text":
        return name
    first = None if isinstance(dataset, Mapping) else _first(dataset)
    is_text = isinstance(first, Mapping) and "text" in first and not first.keys() & {"messages", "prompt", "input_ids"}
    return name if is_text else None
