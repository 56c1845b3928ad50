"""From the data sets that a TRL script passes to what a run reads."""

from collections.abc import Callable, Mapping
from typing import Any

from xlatune.errors import UserError


def formatted(dataset: Any, format: Callable[[Any], Any]) -> Any:
    """As texts. In 2024 the function took a batch of columns and gave a list; today it takes one record."""
    if isinstance(dataset, list | tuple):
        from datasets import Dataset

        dataset = Dataset.from_list(list(dataset))
    first = next(iter(dataset), None)
    if not isinstance(first, Mapping):  # the reader will say what is wrong with it
        return dataset
    try:
        takes_one = not isinstance(text := format(first), list)
    except (TypeError, IndexError):
        takes_one = False
    if takes_one and not isinstance(text, str):
        raise UserError(f"formatting_func must return a record's text, and returned {text!r}.")
    return dataset.map(lambda given: {"text": format(given)}, batched=not takes_one, remove_columns=list(first))


def text_field(dataset: Any, name: str | None) -> str | None:
    """TRL reads its text field only where a record is no conversation, no prompt and not tokenised."""
    first = next(iter(dataset), None) if name == "text" and not isinstance(dataset, Mapping | None) else None
    if name != "text":
        return name
    is_text = isinstance(first, Mapping) and "text" in first and not first.keys() & {"messages", "prompt", "input_ids"}
    return name if is_text else None
