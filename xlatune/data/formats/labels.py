"""What a label says: yes or no, good or bad, or the name of a class."""

import re
import shlex
from typing import Any

from xlatune.config import RunConfig
from xlatune.config.filters import number_in
from xlatune.data.notes import Note, Rule, applies, is_lenient
from xlatune.data.readers.values import ClassIndex
from xlatune.data.types import BadRecord

LABELS = ("label", "kto_tag", "is_good", "desirable", "is_desirable", "thumbs_up")
_TRUTH = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_GOOD = "good desirable chosen accepted correct helpful like liked thumbsup thumbup up upvote 👍 positive pos"
_BAD = "bad undesirable rejected incorrect wrong unhelpful dislike disliked thumbsdown thumbdown down downvote 👎"
_VERDICTS = _TRUTH | dict.fromkeys(_GOOD.split(), True) | dict.fromkeys([*_BAD.split(), "negative", "neg"], False)
_NUMBERS: dict[float | None, bool] = {1: True, 0: False, -1: False}
_ORNAMENT = re.compile("[\\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # as in :thumbs_up:, and an emoji's skin tone
_NEGATIVE = re.compile(
    r"(^|_)(is|was|has)?(bad|incorrect|wrong|reject(ed)?|undesirable|unhelpful|dislike[ds]?|thumbs?_?down|"
    r"down_?vote[ds]?|invalid|fail(ed|ure)?|toxic(ity)?|harmful|unsafe|flagged|reported|hallucinat(ed|ion)|deleted|"
    r"spam|refus(ed|al)|error|negative|not|non)($|[_?])"
)


def text_of(cell: Any) -> str:
    if isinstance(cell, ClassIndex):
        return cell.name
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell).strip()


def truth_of(cell: Any) -> bool | None:
    """Of a plain yes or no, whatever it is the answer to."""
    text = text_of(cell)
    return _TRUTH.get(text.lower(), _NUMBERS.get(number_in(text.strip(":"))))


def verdict_of(cell: Any) -> bool | None:
    """Of a yes or no, or of a word for good or bad."""
    return _VERDICTS.get(_ORNAMENT.sub("", text_of(cell).lower()), truth_of(cell))


def equals(cell: Any, value: str) -> bool:
    """In any case, a number in any spelling, and true or false in any of theirs. A class goes by name or number."""
    if value.lower() in ("true", "false"):
        return verdict_of(cell) is truth_of(value)
    if (number := number_in(value)) is not None and isinstance(cell, int) and cell == number:
        return True
    text = text_of(cell)
    is_same_number = number is not None and number == number_in(text) and len(text) < 16  # a long id has no float
    return is_same_number or text.casefold() == value.casefold()


def is_negative(column: str) -> bool:
    """Whether a yes there would speak against an answer."""
    return bool(_NEGATIVE.search(column))


def is_good(column: str, cell: Any, config: RunConfig, note: Note) -> bool:
    by_number = verdict_of(int(cell) if isinstance(cell, ClassIndex) else cell)  # whatever its class is named
    text, verdict = text_of(cell), verdict_of(cell)
    if not text:
        verdict = None
    elif config.dataset_good_label is not None:
        good = text_of(config.dataset_good_label)
        verdict = None if verdict is None and good.lower() in ("true", "false") else equals(cell, good)
    elif is_negative(column) and not is_lenient():
        value = "false" if truth_of(cell) is not None else shlex.quote(text) if verdict else "VALUE"
        raise BadRecord(
            f"its {column} is {text}, and by that name a yes may mean a bad answer.\n"
            f"  Give the value that a good answer has, as in: --dataset_good_label {value}"
        )
    if verdict is None and is_lenient():
        verdict = by_number
    if verdict is None and not text:
        raise BadRecord(
            f"its {column} is empty.\n  To leave out such records: --dataset_filter {shlex.quote(column + '!=')}"
        )
    if verdict is None:
        raise BadRecord(
            f"its {column} is {text}. A label is true or false, yes or no, 1 or 0, good or bad, or a thumb.\n"
            f"  Else give the value that a good answer has, as in: --dataset_good_label {shlex.quote(text)}"
        )
    if by_number in (None, verdict) or applies(Rule.CLASS_BY_NAME, note):
        return verdict
    return not verdict
