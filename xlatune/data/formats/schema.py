"""Recognise a format by the names of columns, and suggest the flags that would read unknown ones."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.formats import columns as known
from xlatune.data.formats.columns import asked_for
from xlatune.data.formats.generated import answers_in
from xlatune.data.formats.messages import is_turn
from xlatune.data.readers.values import column_name

_WORDS = {
    "prompt": {*known.PROMPTS, "input", "request", "inquiry", "enquiry", "ask", "q"},
    "completion": {*known.ANSWERS, "resolution", "a"},
    "chosen": {"chosen", "good", "better", "best", "preferred", "winner"},
    "rejected": {"rejected", "bad", "worse", "worst", "loser"},
    "label": {"label", "good", "bad", "thumbs", "thumb", "rating", "feedback", "liked", "helpful"},
}
_ABOUT = {"id", "no", "number", "date", "time", "type", "category", "length", "count", "name"}  # as in Question ID


def _words(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return {form for word in words for form in (word.lower(), word.lower().removesuffix("s"))}


def suggested_flags(record: Mapping[str, object], config: RunConfig) -> str:
    """By the words in the names, and else by which cells are longest. Empty if they do not tell."""
    parts = config.record_parts
    if len(parts) == 2 and len(record) == 1 and {*known.PROMPTS, *known.ANSWERS}.isdisjoint(map(column_name, record)):
        parts = ("text",)
    if len(record) < len(parts):
        return ""
    longest = sorted(record, key=lambda name: -len(str(record[name])))
    found: dict[str, str] = {}
    for part in parts:
        free = (name for name in longest if name not in found.values() and not _words(name) & _ABOUT)
        if name := next((name for name in free if _words(name) & _WORDS.get(part, set())), None):
            found[part] = name
    if "chosen" in parts and not found.keys() >= {"chosen", "rejected"}:  # a guess could swap them
        return ""
    rest = [name for name in longest if name not in found.values()]
    if "label" in parts and "label" not in found:
        found["label"] = rest.pop()
    missing = [part for part in parts if part not in found]
    found |= zip(missing, (name for name in record if name in rest[: len(missing)]), strict=True)
    return " ".join(f"--dataset_{part}_field {shlex.quote(column_name(found[part]))}" for part in parts)


def has_format(columns: Iterable[str], config: RunConfig | None = None) -> bool:
    names = {column_name(name) for name in columns}
    others = (config.dataset_chosen_field, config.dataset_rejected_field, config.dataset_label_field) if config else ()
    if config and (asked := [*asked_for(config), *map(column_name, filter(None, others))]):
        return not names.isdisjoint(asked)
    if not names.isdisjoint(known.CHOSEN) and not names.isdisjoint(known.REJECTED):
        return True
    if not names.isdisjoint((*known.IMAGES, "file_name")) and "caption" in names:
        return True
    has_answer = not names.isdisjoint((*known.ANSWERS, *known.CHOSEN, "generated_text", "generated_text_1"))
    is_pair = has_answer and not names.isdisjoint(known.PROMPTS + known.SECOND_PROMPTS)
    return is_pair or not names.isdisjoint((*known.CONVERSATIONS, *known.TEXTS, "input_ids", "segments"))


class Schema:
    """The readers' `Expected`."""

    is_for_prompts, keeps_empty_rows, example_columns = False, False, ("question", "answer")

    def __init__(self, config: RunConfig) -> None:
        self.config, self.asked = config, asked_for(config)

    def has_format(self, columns: Iterable[str], by_settings: bool = True) -> bool:
        return has_format(columns, self.config if by_settings else None)

    def names_an_exchange(self, columns: Sequence[str]) -> bool:
        """As Customer Question and Agent Reply do."""
        asking = {name for name in columns if _words(name) & _WORDS["prompt"] - {"q"}}
        answering = {name for name in columns if _words(name) & {*_WORDS["completion"], "chosen", "rejected"} - {"a"}}
        return bool(asking and answering and len(asking | answering) > 1)

    def suggested_flags(self, record: Mapping[str, object]) -> str:
        return suggested_flags(record, self.config)

    def opens_a_conversation(self, first: Any) -> bool:
        return is_turn(first) and not (self.config.dataset_text_field or self.config.dataset_completion_field in first)

    def is_a_record(self, content: Mapping[str, Any]) -> bool:
        is_known = self.has_format(content, by_settings=False) or self.has_format(content)
        return is_known or bool(answers_in(content))

    def inherited(self, outer: Mapping[str, Any]) -> dict[str, Any]:
        images = next((value for key, value in outer.items() if key.lower() in known.IMAGES), None)
        return {known.OUTER_IMAGES: images} if images else {}
