"""Unused columns that may say whether an answer is one to learn, and the filters that would settle it."""

import functools
import re
from collections.abc import Collection
from typing import Any

from xlatune.config.filters import number_in
from xlatune.data.formats import labels
from xlatune.data.formats.columns import Columns
from xlatune.data.notes import Rule, warning

_SUBJECT = r"(?:(?:answer|response|completion|output)_?)?(?:is_?|was_?)?"
_GOOD = re.compile(
    _SUBJECT + "(label|kto_tag|good|correct|correctness|right|accepted|approved|desirable|preferred|chosen|helpful|"
    "liked|thumbs_?up|valid|passed|success|successful|safe)[?]?"
)
_BAD = re.compile(_SUBJECT + "(bad|incorrect|wrong|rejected|undesirable|disliked|thumbs_?down|invalid|failed)[?]?")
# A number there may be an option's index or a count of votes.
_COUNTING = re.compile("correct|right|good|bad|wrong|incorrect|helpful|preferred|(dis)?liked|thumbs_?(up|down)")
_GRADE = re.compile(
    r"(^|_)(rewards?|ratings?|scores?|rank|weight|feedback|quality|helpfulness|correct(ness)?|thumbs?|verified|"
    r"flagged|toxic|harmful|unsafe|hallucinated|deleted|keep|ok)($|[_?(])"
)
# It grades the question or a pair's side, or is only about a grade.
_NO_GRADE = re.compile(
    r"(^|_)(difficulty|complexity|language|similarity|retrieval|prompt|question|instruction|input|user_id|chosen|"
    r"rejected|ids?|idx|index|count|num|n|name|type|model|date|time|option|choice|kg|lbs?)($|_)"
)
_WITH_A_UNIT = re.compile(r"(\d+(?:\.\d+)?) ?(?:stars?|points?|/ ?\d+|out of \d+|%)", re.I)
_SENTIMENTS = {"positive", "pos", "negative", "neg", "up", "down"}
_TRUTH = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}


def _is_verdict(name: str) -> bool:
    return bool(_GOOD.fullmatch(name) or _BAD.fullmatch(name))


@functools.lru_cache(maxsize=4096)
def may_judge(name: str) -> bool:
    return _is_verdict(name) or bool(_GRADE.search(name) and not _NO_GRADE.search(name))


def says_bad(name: str, cell: Any) -> bool:
    """Whether one cell is enough to doubt an answer. A lenient run drops just these records."""
    word = str(cell).strip().lower() if _is_verdict(name) and isinstance(cell, str | int | float) else ""
    if name.endswith(("label", "chosen", "rejected", "correctness")) and word not in ("true", "false"):
        return False  # 0 or "no" may be a class, a grade or another answer
    if word[:1].isdigit() and _COUNTING.fullmatch(name):
        return False
    return _TRUTH.get(word) is bool(_BAD.fullmatch(name))


def filter_for_cell(name: str, cell: Any) -> str | None:
    """An entry of dataset_filter, if the cell speaks against its answer."""
    text = labels.text_of(cell)
    if says_bad(name, text):
        return f"{name}!={'true' if _BAD.fullmatch(name) else 'false'}"
    is_no = labels.verdict_of(text) is False and number_in(text) is None and not name.endswith(("label", "chosen"))
    return f"{name}!=false" if is_no and _GOOD.fullmatch(name) else None


def filter_for_values(name: str, values: Collection[str]) -> str | None:
    """An entry of dataset_filter, if a column's different values rank the answers."""
    numbers = sorted({number for number in map(number_in, values) if number is not None})
    verdicts, is_negative = set(map(labels.verdict_of, values)), labels.is_negative(name)
    if name.endswith("label") and _SENTIMENTS.intersection(map(str.lower, values)):
        return None
    if len(numbers) > 1 and (name.endswith("correctness") or not _is_verdict(name)):
        middle = len(numbers) // 2
        is_less_better = is_negative or "rank" in name
        bound = f"<={numbers[middle - 1]}" if is_less_better else f">={numbers[middle]}"
        return name + bound.removesuffix(".0")
    stars = {float(found[1]): value for value in values if (found := _WITH_A_UNIT.fullmatch(value))}
    if len(stars) > 1 and not _is_verdict(name):
        return f"{name}={stars[max(stars)]}"
    is_of_classes = None in verdicts and (name.endswith("label") or bool(numbers))
    if verdicts >= {True, False} and not is_of_classes:
        return f"{name}!={'true' if is_negative and any(map(labels.truth_of, values)) else 'false'}"
    return None


def was_dropped(columns: Columns) -> bool:
    """By a lenient run."""
    for name in columns.unused:
        if says_bad(name, columns.cells[name]) and not name.endswith("?"):
            columns.note(warning(f"left out as when this run began, since {name} marks the answer as bad"))
            columns.note(Rule.BAD_ANSWER)
            return True
    return False
