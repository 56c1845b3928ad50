"""The errors that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the settings, the data or the environment. The message names cause and cure."""

    exit_status = 2


class RunError(RuntimeError):
    """A run that started well and cannot go on."""

    exit_status = 1


class OutOfMemory(RunError):
    """`retry_gib` is the `device_memory_gib` to start over with, if that could help and would lose nothing."""

    def __init__(self, message: str, retry_gib: float | None = None) -> None:
        super().__init__(message)
        self.retry_gib = retry_gib


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word, led by a space; empty when none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
