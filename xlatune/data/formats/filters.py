"""The records that dataset_filter keeps, without the columns of dataset_ignore_columns."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xlatune.config import RunConfig
from xlatune.config.filters import Filter, number_in
from xlatune.data.formats import generated, labels, quality_columns
from xlatune.data.formats.columns import RANKED_BY
from xlatune.data.notes import is_lenient
from xlatune.data.readers.values import column_name, copy_of, native
from xlatune.data.sources.source import Source
from xlatune.data.types import Item
from xlatune.errors import UserError, did_you_mean

_GLANCE, _OF_A_STREAM = 1000, 10_000  # records
_MOST_VALUES = 64  # of a column, that are remembered
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MISSING = ("", "-", "na", "n/a", "nan", "none", "null")
Cells = Mapping[str, Any]


def selected(source: Source, config: RunConfig) -> Source:
    if config.dataset_filter or config.dataset_ignore_columns:
        source = replace(source, items=_Selection(source, config).items)
    read, learns_answers = source.items, config.record_parts[-1] == "completion" and not config.dataset_completion_field
    items = (lambda: generated.by_answer(read())) if learns_answers else read
    return replace(source, items=functools.partial(_with_rankings, items, config.max_examples))


def filtered(source: Source, config: RunConfig) -> Source:
    """By dataset_filter alone. The records keep all their columns."""
    only_rows = replace(config, dataset_ignore_columns=None)
    return replace(source, items=_Selection(source, only_rows).items) if config.dataset_filter else source


def check_names(sources: Sequence[Source], config: RunConfig) -> None:
    """One set may lack a column that the settings name. If all do, it is misspelt."""
    named = {"dataset_filter": [entry.column for entry in _filters(config)]}
    named["dataset_ignore_columns"] = list(map(column_name, config.dataset_ignore_columns or ()))
    for setting, names in named.items():
        for name in names:
            if not _has_column(sources, name):
                raise UserError(_no_column(setting, name, sources[0]))
    if (good := config.dataset_good_label) is not None:
        field, value = config.dataset_label_field, labels.text_of(good)
        names = [column_name(field)] if field else list(labels.LABELS)
        if not _any(sources, lambda cells: any(labels.equals(native(cells.get(name)), value) for name in names)):
            raise UserError(f"dataset_good_label is {value}, and no record has that label. Give one that occurs.")


def _no_column(setting: str, name: str, source: Source) -> str:
    known = next((list(_cells(item)) for item in source.items()), None)
    if known is None:
        return f"{source.name} holds no record."
    near = did_you_mean(name, known)
    return f"{setting} names {name}, and the data has no such column; it has {', '.join(known) or 'none'}.{near}"


def _filters(config: RunConfig) -> list[Filter]:
    entries = map(Filter.parse, config.dataset_filter or ())
    return [entry._replace(column=column_name(entry.column)) for entry in entries]


def _cells(item: Item) -> Cells:
    record = item.record if isinstance(item.record, Mapping) else {}
    return {column_name(str(name)): cell for name, cell in record.items()}


def _any(sources: Sequence[Source], holds: Callable[[Cells], bool]) -> bool:
    """A glance at each set comes first, so that a large one is seldom read through."""
    starts = (itertools.islice(source.items(), _GLANCE) for source in sources)
    wholes = (itertools.islice(source.items(), None if source.fingerprint else _OF_A_STREAM) for source in sources)
    return any(holds(_cells(item)) for items in itertools.chain(starts, wholes) for item in items)


def _has_column(sources: Sequence[Source], name: str) -> bool:
    return _any(sources, lambda cells: name in cells)


class _Selection:
    def __init__(self, source: Source, config: RunConfig) -> None:
        self._source, self._filters = source, _filters(config)
        self._ignored = set(map(column_name, config.dataset_ignore_columns or ()))
        self._has = functools.cache(functools.partial(_has_column, [source]))

    def items(self) -> Iterator[Item]:
        """A record that is left out becomes an empty one, which carries the remark that counts it."""
        for item in self._source.items():
            if failed := self._failed(item):
                yield item._replace(record={}, remarks=(*item.remarks, f"left out by dataset_filter, for {failed}"))
            elif isinstance(record := item.record, Mapping):
                kept = {name: cell for name, cell in record.items() if column_name(str(name)) not in self._ignored}
                yield item._replace(record=copy_of(record, kept))
            else:
                yield item

    def _failed(self, item: Item) -> str | None:
        cells = _cells(item)
        for column, sign, value in self._filters:
            cell = native(cells.get(column))
            if sign == "=":  # several for one column are alternatives
                holds = any(labels.equals(cell, one.value) for one in self._filters if one[:2] == (column, sign))
            elif sign == "!=":
                holds = not labels.equals(cell, value)
            else:
                number = _number(cell, f"{item.place}: its {column}")
                holds = number is not None and _COMPARISONS[sign](number, number_in(value) or 0.0)
            if not holds and (column in cells or self._has(column)):
                return f"its {column}"
        return None


def _number(cell: Any, what: str) -> float | None:
    text = labels.text_of(cell)
    number = number_in(text)
    if number is None and isinstance(cell, int):
        return cell
    if number is None and text.lower() not in _MISSING:
        raise UserError(f"{what} is {text[:80]!r}, and dataset_filter compares it as a number. Write it as 4.5 is.")
    return number


def _grades(item: Item) -> Iterator[tuple[str, str]]:
    for name, cell in _cells(item).items():
        is_grade = quality_columns.may_judge(name) and isinstance(cell := native(cell), str | int | float)
        if is_grade and (text := labels.text_of(cell)):
            yield name, text[:80]


def _with_rankings(items: Callable[[], Iterator[Item]], most: int | None) -> Iterator[Item]:
    """No record shows by itself that a score differs from another's. Those from there on are told."""
    if is_lenient():
        yield from items()
        return
    seen: dict[str, set[str]] = {}
    filters: dict[str, str | None] = {}
    for item in items():
        for name, text in _grades(item):
            values = seen.setdefault(name, set())
            if text in values or len(values) >= _MOST_VALUES or filters.get(name):
                continue
            values.add(text)
            if quality_columns.filter_for_values(name, values):  # 0 and 1 may be only the first of many classes
                ahead = itertools.islice(items(), min(most or _GLANCE, _GLANCE))
                values.update(text for one in ahead for column, text in _grades(one) if column == name)
                filters[name] = quality_columns.filter_for_values(name, values)
        if any(filters.values()) and isinstance(item.record, Mapping) and item.record:
            item = item._replace(record=copy_of(item.record, {**item.record, RANKED_BY: dict(filters)}))
        yield item
