"""From the cells of labels to the kind of problem, its classes, and each record's target."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xlatune.config import ClassificationConfig
from xlatune.config.filters import number_in
from xlatune.data.formats.columns import Columns
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import ClassIndex
from xlatune.data.task import MULTI, REGRESSION, SINGLE, Task
from xlatune.data.types import BadRecord
from xlatune.errors import UserError, did_you_mean

_SEPARATORS = "|;,"
_WHOLE = re.compile(r"\s*(-?(0|[1-9]\d*))(\.0+)?\s*")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+\s*")
_NO_NUMBER = ("na", "n/a", "nan", "none", "null", "-", "?", "#n/a")
_OF_SCORES = re.compile("score|rating|stars|grade|count")
_SUM_TOLERANCE = 0.02  # probabilities may have been rounded
_NAMED_ROWS, _NAMED_FAULTS = 3, 5


class Row(NamedTuple):
    place: str
    label: Any  # a cell, or a tuple of several


def label_of(columns: Columns, names: Sequence[str]) -> Any:
    """With the lists and mappings that a table holds as text read. A record of JSON may leave its label out."""
    columns.used += names
    cells = [columns.cells.get(name) for name in names]
    if len(cells) > 1:
        return tuple(cells)
    if isinstance(cell := cells[0], str) and cell.startswith(("[", "{")):
        with suppress(BadRecord):
            return stored(str(cell), "its label")
    return cell


def name_of(cell: Any) -> str:
    """As it is written. pandas writes a whole number as 1.0 where its column has a gap."""
    if isinstance(cell, ClassIndex):
        return cell.name
    text = "" if cell is None else str(cell)
    return found[1] if (found := _WHOLE.fullmatch(text)) else text


def _number(cell: Any, reads_commas: bool = False) -> float | None:
    text = unicodedata.normalize("NFKC", name_of(cell)).strip()
    text = text.replace(",", ".") if reads_commas and _DECIMAL_COMMA.fullmatch(text) else text
    return {"true": 1.0, "false": 0.0}.get(text.lower(), number_in(text))


def _is_blank(cell: Any) -> bool:
    return name_of(cell).strip().lower() in ("", *_NO_NUMBER)


def _parts(label: Any, at_spaces: bool = False) -> list[Any]:
    """Of a record that may have several labels."""
    if isinstance(label, str):
        separator = next((sign for sign in _SEPARATORS + " " * at_spaces if sign in label), None)
        return [part.strip() for part in (label.split(separator) if separator else [label]) if part.strip()]
    return label if isinstance(label, list) else [label]


def refuse_rows(faults: Mapping[str, Sequence[str]], remedy: str = "") -> None:
    """`faults` has the places of each."""
    lines = [
        f"{fault}: {'; '.join(places[:_NAMED_ROWS])}"
        + f"; and {len(places) - _NAMED_ROWS:,} more" * (len(places) > _NAMED_ROWS)
        for fault, places in list(faults.items())[:_NAMED_FAULTS]
    ]
    lines += [f"And {len(faults) - _NAMED_FAULTS:,} more such faults."] * (len(faults) > _NAMED_FAULTS)
    if faults:
        raise UserError("\n  ".join([*lines, *filter(None, [remedy])]))


def task_of(rows: Sequence[Row], columns: Sequence[str], config: ClassificationConfig, are_predicted: bool) -> Task:
    """The kind of problem and its classes. Where the labels could mean two kinds, it asks."""
    given = [row for row in rows if row.label is not None and name_of(row.label).strip()]
    if not given:
        raise UserError(f"No record has a label in {', '.join(columns)}.")
    if names := _names_of_vectors(given, columns, config):
        return _of_vectors(given, names, config, are_predicted)
    if config.problem_type == MULTI or any(isinstance(row.label, list) for row in given):
        if config.problem_type not in (None, MULTI):
            raise UserError(f"{columns[0]} holds lists of labels, which only problem_type={MULTI} can learn.")
        at_spaces = all(not isinstance(label, list) and len(_parts(label)) < 2 for _, label in given)
        at_spaces &= not any(" " in name for name in config.label_names or ())
        parts = [Row(place, part) for place, label in given for part in _parts(label, at_spaces)]
        return replace(_of_names(MULTI, parts, config), splits_at_spaces=at_spaces)
    return _of_scalars(given, columns[0], config)


def _ask(why: str, **meanings: str) -> UserError:
    lines = (f"  {meaning}: --problem_type {kind}" for kind, meaning in meanings.items())
    return UserError("\n".join([f"{why}, which can mean two things.", *lines]))


def _names_of_vectors(rows: Sequence[Row], columns: Sequence[str], config: ClassificationConfig) -> list[str] | None:
    """None unless each record has a number for every class."""
    first = rows[0].label
    if isinstance(first, Mapping):
        return config.label_names or list(map(str, first))
    if not isinstance(first, tuple):
        lists = [row.label for row in rows]
        if not all(isinstance(one, list) and len(one) == len(first) > 1 for one in lists):
            return None
        if any(isinstance(cell, str | ClassIndex) for cell in first):
            return None
        # Whole numbers that never repeat within a record are the numbers of its labels.
        are_numbers = all(isinstance(cell, int) for one in lists for cell in one) and config.problem_type != REGRESSION
        if are_numbers and any(cell > 1 for one in lists for cell in one):
            return None
    names = list(columns) if isinstance(first, tuple) else [str(number) for number in range(len(first))]
    if config.label_names and len(config.label_names) != len(names):
        raise UserError(f"label_names has {len(config.label_names)} names, and a record has {len(names)} numbers.")
    return config.label_names or names


def _of_vectors(rows: Sequence[Row], names: list[str], config: ClassificationConfig, are_predicted: bool) -> Task:
    kind: str | None = config.problem_type
    if not kind:
        values = np.array(targets_of(rows, Task(problem_type=REGRESSION, labels=names)))
        is_whole = np.abs(values.sum(1) - 1) <= _SUM_TOLERANCE
        if values.min() == -1 and np.isin(values, (-1, 0, 1)).all():
            meanings = {REGRESSION: "They are scores", MULTI: "-1 is no label (leave those out with dataset_filter)"}
            raise _ask("The labels are -1, 0 and 1", **meanings)
        if values.min() < 0 or values.max() > 1:
            kind = REGRESSION
        elif is_whole.mean() > 0.99 and (is_whole.all() or not np.isin(values, (0, 1)).all()):
            kind = SINGLE
        elif are_predicted or np.isin(values, (0, 1)).all():
            kind = MULTI
        else:
            meanings = {MULTI: "Each is a label's probability", REGRESSION: "They are scores"}
            raise _ask("The labels lie between 0 and 1, and do not add up to 1", **meanings)
    is_soft = kind == SINGLE and any(_number(cell) not in (0, 1) for row in rows for cell in _cells(row.label))
    return Task(problem_type=kind, labels=names, is_soft=is_soft, is_numbered=True)


def _cells(label: Any) -> Iterable[Any]:
    return label.values() if isinstance(label, Mapping) else label if isinstance(label, list | tuple) else [label]


def _of_scalars(rows: Sequence[Row], column: str, config: ClassificationConfig) -> Task:
    kind, names = config.problem_type, {name_of(row.label).strip() for row in rows}
    numbers = {name: _number(name, reads_commas=True) for name in names if name.lower() not in _NO_NUMBER}
    found = [number for number in numbers.values() if number is not None]
    least = 0.9 if all(number.is_integer() for number in found) else 0.5  # the others are then faulty cells
    is_numeric = len(found) > least * len(numbers) and not isinstance(rows[0].label, ClassIndex)
    has_fractions = is_numeric and not all(number.is_integer() for number in found)
    are_shares = has_fractions and min(found) >= 0 and max(found) <= 1
    as_regression = Task(problem_type=REGRESSION, labels=config.label_names or [column])
    if kind == REGRESSION:
        return as_regression
    if kind == SINGLE and are_shares and (len(names) > 5 or config.label_names):
        return Task(problem_type=SINGLE, labels=config.label_names or ["0", "1"], is_soft=True, is_numbered=True)
    if kind or config.label_names or not is_numeric:
        if not (kind or config.label_names):
            _check_are_classes(rows, names, column)
        return _of_names(SINGLE, rows, config)
    if any("," in name for name in names):
        raise _ask(f"{column} has numbers with commas", **{REGRESSION: "Decimal commas", MULTI: "Several labels"})
    if are_shares:
        meanings = {REGRESSION: "They are scores", SINGLE: "Each is the probability of class 1"}
        raise _ask(f"{column} has fractions between 0 and 1", **meanings)
    if has_fractions:
        return as_regression
    are_numbered = sorted(found) == [*range(len(found))] and not _OF_SCORES.search(column)
    if len(found) > 2 and not are_numbered:
        why = f"{column} has whole numbers from {min(found):g} to {max(found):g}"
        raise _ask(why, **{SINGLE: "They name classes", REGRESSION: "They are amounts"})
    return _of_names(SINGLE, [row for row in rows if _number(row.label) is not None], config)


def _check_are_classes(rows: Sequence[Row], names: set[str], column: str) -> None:
    if len(names) > max(50, len(rows) // 2):
        raise UserError(
            f"{column} has {len(names):,} different values in {len(rows):,} records, which look like no classes. Name "
            f"the label's column with dataset_label_field, or if they are classes, set problem_type={SINGLE}."
        )
    parts = [part for name in names for part in _parts(name)]
    for name in sorted(names):
        if len(own := _parts(name)) > 1 and all(parts.count(part) > 1 for part in own):
            meanings = {MULTI: "A record has several labels", SINGLE: "Each whole text is a class"}
            raise _ask(f"{column} has values such as {name!r}", **meanings)


def _of_names(kind: str, rows: Sequence[Row], config: ClassificationConfig) -> Task:
    spellings: dict[str, dict[str, list[str]]] = {}
    for place, label in rows:
        name = name_of(label)
        plain = "".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
        spellings.setdefault(plain, {}).setdefault(name, []).append(place)
    meant = config.label_names or ()
    twins = (own for own in spellings.values() if len(own) > 1 and not own.keys() <= {*meant})
    refuse_rows(
        {f"The label {name!r}": places for own in twins for name, places in own.items()},
        "These differ only in case or spaces, or look alike. Spell each class one way, or list all in label_names.",
    )
    names = [name.strip() for own in spellings.values() for name in own]
    if isinstance(first := rows[0].label if rows else None, ClassIndex) and not meant:
        return Task(problem_type=kind, labels=list(first.classes), is_numbered=True)
    is_numbered = bool(meant) and all(name.isdigit() and name not in meant for name in names)
    labels = list(meant) or _sorted(names)
    if len(labels) < 1 + (kind == SINGLE):
        raise UserError(f"The data has {len(labels)} class ({', '.join(labels)}), so there is nothing to tell apart.")
    return Task(problem_type=kind, labels=labels, is_numbered=is_numbered)


def _sorted(names: Sequence[str]) -> list[str]:
    return sorted(names, key=float if all(number_in(name) is not None for name in names) else None)


class Targets:
    """A label's target: a class's number, or a vector with an entry for each of the task's labels."""

    def __init__(self, task: Task) -> None:
        self._task, numbers = task, range(len(task.labels) * task.is_numbered)
        self._places = {str(n): n for n in numbers} | {name: n for n, name in enumerate(task.labels)}

    def __call__(self, label: Any) -> int | np.ndarray:
        task, count = self._task, len(self._task.labels)
        is_blank = not isinstance(label, list) and not name_of(label).strip()
        if label is None or (is_blank and task.problem_type != MULTI):
            raise BadRecord("The label is missing")
        if isinstance(label, Mapping):
            return self._of_numbers([{str(k): v for k, v in label.items()}.get(name) for name in task.labels])
        if isinstance(label, tuple) or task.problem_type == REGRESSION or self._is_vector(label):
            return self._of_numbers(list(_cells(label)))
        if task.problem_type == MULTI:
            classes = list(map(self._class, _parts(label, task.splits_at_spaces)))
            return np.isin(np.arange(count), classes).astype(np.float32)
        if task.is_soft and count == 2 and name_of(label) not in task.labels and (share := _number(label)) is not None:
            return self._of_numbers([1 - share, share])
        return np.eye(count, dtype=np.float32)[self._class(label)] if task.is_soft else self._class(label)

    def _is_vector(self, label: Any) -> bool:
        if not (isinstance(label, list) and self._task.is_numbered and len(label) == len(self._task.labels)):
            return False
        return all(isinstance(cell, int | float) and not isinstance(cell, ClassIndex) and cell <= 1 for cell in label)

    def _class(self, cell: Any) -> int:
        name = name_of(cell).strip()
        if _is_blank(cell) and name not in self._places:
            raise BadRecord("The label is missing")
        if name not in self._places:
            near = did_you_mean(name, self._task.labels)
            near = f"they count from 0 to {len(self._task.labels) - 1}" if self._task.is_numbered else near
            raise BadRecord(f"The label {name[:80]!r} is none of the model's classes{near and f' ({near.strip()})'}")
        return self._places[name]

    def _of_numbers(self, cells: list[Any]) -> int | np.ndarray:
        task, numbers = self._task, [_number(cell, reads_commas=True) for cell in cells]
        if len(cells) != len(task.labels):
            raise BadRecord(f"The label has {len(cells)} number(s), and not {len(task.labels)}")
        for cell, number in zip(cells, numbers, strict=True):
            if number is None or abs(number) > 1e18:
                fault = "is missing" if _is_blank(cell) else f"{str(cell)[:80]!r} is no number"
                raise BadRecord(f"The label {fault}")
        values = np.array(numbers, np.float32)
        if task.problem_type != REGRESSION and not 0 <= values.min() <= values.max() <= 1:
            raise BadRecord("A probability lies outside 0 to 1")
        if task.problem_type != SINGLE:
            return values
        if abs(values.sum() - 1) > _SUM_TOLERANCE:
            raise BadRecord("The probabilities do not add up to 1")
        if task.is_hard and values.max() < 1:
            raise BadRecord("The label is a list of probabilities, and this model's labels are classes")
        return int(values.argmax()) if task.is_hard else values / values.sum()


def targets_of(rows: Sequence[Row], task: Task) -> list[Any]:
    """It names all that is wrong at once."""
    read, targets, faults, blanks = Targets(task), [], dict[str, list[str]](), set()
    for place, label in rows:
        try:
            targets.append(read(label))
        except BadRecord as fault:
            faults.setdefault(str(fault), []).append(place)
            cells = zip(task.label_columns, label if isinstance(label, tuple) else [label], strict=False)
            blanks |= {f"{k}!={name_of(cell).strip()}" for k, cell in cells if _is_blank(cell)}
    flags = shlex.join(sorted(blanks))
    refuse_rows(faults, flags and f"To leave out the records that have none: --dataset_filter {flags}")
    return targets


def dense(targets: Any, task: Task) -> np.ndarray:
    """[examples, labels]"""
    if task.is_hard:
        return (np.asarray(targets).reshape(-1, 1) == np.arange(len(task.labels))).astype(np.float32)
    return np.asarray(targets, np.float32).reshape(-1, len(task.labels))
