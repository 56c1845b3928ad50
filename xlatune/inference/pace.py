"""How far the work is, and how long the rest will take: as a bar, or where none can be redrawn, a line now and then."""

import time
from typing import Any, Self

from xlatune.utils.console import can_redraw, progress, say

_EVERY = 30  # seconds


class Pace:
    def __init__(self, done: int, total: int, work: str = "Answering", unit: str = "answers") -> None:
        self._unit = unit
        self._bar, self._before, self._total = progress(work, total, initial=done), done, total
        self._answers = self._tokens = 0
        self._started = self._said = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def add(self, answers: int, tokens: int) -> None:
        self._answers, self._tokens, now = self._answers + answers, self._tokens + tokens, time.monotonic()
        speed = f"{self._tokens / max(now - self._started, 1e-3):,.0f} tokens a second"
        self._bar.set_postfix_str(speed, refresh=False)
        self._bar.update(answers)
        if now - self._said >= _EVERY and not can_redraw():
            self._said = now
            say(f"{self._before + self._answers:,} of {self._total:,} {self._unit}, at {speed}.")
