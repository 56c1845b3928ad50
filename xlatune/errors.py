"""The errors that the command line shows without a traceback."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any


class UserError(ValueError):
    """A mistake in the settings, the data or the environment. The message names cause and remedy."""

    exit_status = 2


class OtherRun(UserError):
    """A folder or a checkpoint belongs to another run than the one that the settings describe."""

    def __init__(self, message: str, model_differs: bool = False) -> None:
        super().__init__(message)
        self.model_differs = model_differs


class Halt(UserError):
    """A batch source cannot go on, in every process alike. The loop saves the last step first.

    With a `reason` the run has only stopped, as for max_minutes.
    """

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class RunError(RuntimeError):
    """A run that started well and cannot go on."""

    exit_status = 1


class Diverged(RunError):
    """Its numbers are no longer finite, in every process alike."""


class OutOfMemory(RunError):
    """`retry_gib` is the `device_memory_gib` to start over with, if that could help and would lose nothing."""

    def __init__(self, message: str, retry_gib: float | None = None) -> None:
        super().__init__(message)
        self.retry_gib = retry_gib


class TunedStepFailed(RunError):
    """XLA's tuned strategy, or fsdpv2's loop over experts, could not take a first step, and not for lack of memory."""

    def __init__(self, message: str, verdicts: Sequence[Any] = (), has_crashed: bool = False) -> None:
        super().__init__(message)
        self.has_crashed = has_crashed
        self.verdicts = verdicts  # of the step's check, for the next start to keep


class Overflow(RunError):
    """The model's first batch does not fit float16, which nobody had asked for."""


class Untraceable(UserError):
    """A model that cannot be traced once and then only run."""


def can_start_over(error: BaseException) -> bool:
    has_less_to_try = isinstance(error, OutOfMemory) and error.retry_gib is not None
    return has_less_to_try or isinstance(error, TunedStepFailed | Overflow)


def is_out_of_memory(error: Exception) -> bool:
    """A kernel that overflows a TPU's fast memory is a fault, which no smaller batch fixes."""
    marks = ("RESOURCE_EXHAUSTED", "Out of memory allocating", "Ran out of memory", "can't allocate memory")
    if re.search("memory space [vs]mem", str(error)):
        return False
    return type(error).__name__ == "OutOfMemoryError" or any(mark in str(error) for mark in marks)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word, led by a space; empty when none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
