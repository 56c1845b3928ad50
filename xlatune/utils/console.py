"""Messages for the person who watches a run. Only the first process of a run speaks."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from tabulate import tabulate
from tqdm.auto import tqdm

from xlatune.utils.heartbeat import Heartbeat

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
speaking: ContextVar[bool] = ContextVar("speaking", default=True)
heartbeat = Heartbeat()
_MOST_WARNINGS = 100
_warnings: list[str] = []


def printable(text: str) -> str:
    """Data must not be able to move a terminal's cursor, or turn the text around it backwards."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    if speaking.get():
        with suppress(BrokenPipeError), heartbeat.giving_way():  # a run outlives its reader, at least to save
            tqdm.write(f"xlatune: {printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    if speaking.get() and message not in _warnings and len(_warnings) < _MOST_WARNINGS:
        _warnings.append(message)
    say(f"warning: {message}")


@contextmanager
def silence() -> Iterator[None]:
    before = speaking.set(False)
    try:
        yield
    finally:
        speaking.reset(before)


def forget_warnings() -> None:
    """A process may hold one run after another."""
    _warnings.clear()


def warnings_so_far() -> list[str]:
    return list(_warnings)


def quieten_libraries() -> None:
    # On some CPUs, importing bitsandbytes warns at length about an inference kernel that training never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def can_redraw() -> bool:
    """Whether a progress bar would be redrawn in place, as in a terminal or a notebook."""
    return speaking.get() and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def progress(description: str, total: float | None, **options: Any) -> tqdm:
    return tqdm(desc=description, total=total, disable=not can_redraw(), leave=False, dynamic_ncols=True, **options)


@contextmanager
def starting(is_first: bool = True) -> Iterator[None]:
    """Show that the first process is alive, until the block ends or a step is done."""
    if is_first:
        heartbeat.start(progress("Starting", None, bar_format="{desc}: {elapsed}"))
    try:
        yield
    finally:
        heartbeat.stop()


def table_lines(
    rows: Iterable[Sequence[str]], aligned: str, headers: Sequence[str] = (), indent: str = ""
) -> list[str]:
    """`aligned` has an l or an r for each column."""
    sides = [{"l": "left", "r": "right"}[letter] for letter in aligned]
    text = tabulate(list(rows), headers, "plain", colalign=sides, disable_numparse=True)
    return [indent + line for line in text.splitlines()]
