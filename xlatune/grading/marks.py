"""Hold a model's answers against the references."""

import re
from collections.abc import Sequence
from typing import Any

from xlatune.config.criterion import OF_ANSWERS
from xlatune.errors import UserError
from xlatune.generation.replies import Reply, final_answer
from xlatune.grading.exact_match import ExactMatch
from xlatune.grading.questions import Question
from xlatune.utils.console import warn


class Marker:
    def __init__(self, questions: Sequence[Question], pattern: str | None) -> None:
        self._pattern = re.compile(pattern, re.M) if pattern else None
        self._match = ExactMatch(pattern) if pattern else None
        asked = [one for one in questions if not one.reply.calls and (self._match or not one.record)]
        texts, missed = (
            [one.reply.text for one in asked],
            [one for one in asked if "exact_match" not in self.names(one)],
        )
        if missed and not any(texts):
            raise UserError(
                "answer_pattern needs references, and the data has none. Set it to '', or give a column of answers."
            )
        if missed and len(missed) == len(texts):
            raise UserError(f"answer_pattern {pattern} matches no reference. The first ends in {texts[0][-80:]!r}.")
        if missed:
            warn(f"answer_pattern matches nothing in {len(missed):,} of {len(texts):,} references, which get no mark.")

    def final(self, text: str) -> str | None:
        return final_answer(self._pattern, text) if self._pattern else text

    def names(self, question: Question) -> list[str]:
        """Of the marks that an answer to it gets."""
        return [name for name in self.marks(question, question.reply, True) if name in OF_ANSWERS]

    def marks(self, question: Question, given: Reply, has_stopped: bool) -> dict[str, Any]:
        """Calls match if they name the same tools with the same arguments, in any order."""
        wanted, record = question.reply, question.record
        if record and (self._match or record.reference is None):  # as GRPO's reward does it
            (reward,) = self._match([given.text], [record.reference]) if self._match else [None]
            return {"stopped": has_stopped} | ({} if reward is None else {"exact_match": bool(reward)})
        if wanted.calls:
            is_same = all(given.calls.count(c) == wanted.calls.count(c) for c in (*given.calls, *wanted.calls))
            return {"stopped": has_stopped, "tool_calls_parsed": bool(given.calls), "tool_calls_matched": is_same}
        if (expected := self.final(wanted.text)) is None:
            return {"stopped": has_stopped}
        final = self.final(given.text)
        found = {"stopped": has_stopped, "exact_match": final == expected and not given.calls}
        return found | ({"final_answer": final} if self._pattern else {})
