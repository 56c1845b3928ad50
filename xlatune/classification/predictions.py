"""A prediction as the columns of an output file."""

import re
from typing import Any

import numpy as np

from xlatune.data.task import MULTI, REGRESSION, Task

_WHOLE = re.compile(r"0|-?[1-9]\d{0,14}")


def columns_of(task: Task, values: np.ndarray, is_flat: bool) -> dict[str, Any]:
    """`values` are probabilities, or a regression's numbers. A CSV `is_flat`: it has no lists and no mappings."""
    numbers = dict(zip(task.labels, (float(str(np.float32(value))) for value in values), strict=True))
    if task.problem_type == REGRESSION:
        if len(numbers) == 1:
            return {"prediction": numbers[task.labels[0]]}
        return {f"prediction_{k}": number for k, number in numbers.items()} if is_flat else {"prediction": numbers}
    labels = task.labels if is_flat else _as_values(task.labels)
    prediction: Any = labels[values.argmax()]
    if task.problem_type == MULTI:
        prediction = [labels[number] for number in np.flatnonzero(values >= 0.5)]
        prediction = "|".join(prediction) if is_flat else prediction
    if is_flat:
        return {"prediction": prediction} | {f"probability_{name}": number for name, number in numbers.items()}
    return {"prediction": prediction, "probabilities": numbers}


def example_of(task: Task, is_flat: bool) -> dict[str, Any]:
    """With a value of each column's type."""
    return columns_of(task, np.ones(len(task.labels)), is_flat)


def _as_values(labels: list[str]) -> list[Any]:
    if all(map(_WHOLE.fullmatch, labels)):
        return list(map(int, labels))
    return [name == "True" for name in labels] if {*labels} == {"False", "True"} else labels
