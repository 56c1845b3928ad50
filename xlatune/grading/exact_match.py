"""Whether an answer ends in a record's own, which may be a bare value."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from xlatune.generation.replies import final_answer

_NUMBER = re.compile(r"[-+]?(\d{1,3}([,\s]\d{3})+|\d*)(\.\d+)?([eE][-+]?\d{1,3})?")
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?(\d{1,3}([.\s]\d{3})+|\d+),\d+")
_LONGEST_ANSWER = 100  # characters of a reference that is taken whole


class ExactMatch:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern, re.M)

    def wanted(self, reference: Any) -> str | None:
        """What the pattern finds in it. Else it is the answer itself, or ends in it as GSM8K's do."""
        text = "" if reference is None else str(reference)
        last = text.rpartition("####")[2].strip()
        if not isinstance(reference, str) or _number(last) is not None:
            return last or None
        return final_answer(self._pattern, text) or (last if 0 < len(last) <= _LONGEST_ANSWER else None)

    def __call__(self, completions: Sequence[Any], references: Sequence[Any]) -> list[float | None]:
        """Numbers are compared by their value."""
        rewards: list[float | None] = []
        for completion, wanted in zip(completions, map(self.wanted, references), strict=True):
            given = final_answer(
                self._pattern, completion if isinstance(completion, str) else completion[-1]["content"]
            )
            is_same = given and wanted and (given == wanted or _number(given) == _number(wanted) is not None)
            rewards.append(None if wanted is None else float(bool(is_same)))
        return rewards


def _number(text: str) -> Decimal | None:
    text = text.strip().removeprefix("$").rstrip(".,")
    if _NUMBER.fullmatch(text) and re.match(r"[-+.]*\d", text):
        return Decimal(re.sub(r"[,\s]", "", text))
    return Decimal(re.sub(r"[.\s]", "", text).replace(",", ".")) if _WITH_DECIMAL_COMMA.fullmatch(text) else None
