"""Requests to stop: SIGTERM, Ctrl-C, a notebook's interrupt and the time limit."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other
        yield
        return
    numbers = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, lambda number, _: handle(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


class Stopper:
    """Decides, between two steps, whether the run should save and stop."""

    def __init__(self, started: float, max_minutes: float | None) -> None:
        self._deadline = started + 60 * max_minutes if max_minutes else math.inf
        self._signal: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        with on_stop_signals(self._note):
            yield

    def _note(self, number: int) -> None:
        if self._signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._signal = number

    def reason(self, seconds_needed: float) -> str | None:
        """`seconds_needed` is what one more step and a save would take."""
        if self._signal is not None:
            return signal.Signals(self._signal).name
        return "max_minutes" if time.time() + seconds_needed >= self._deadline else None


def stop_with_stdin() -> None:
    """Send this process SIGTERM when the one that holds its input has gone, as a restarted notebook kernel has."""

    def wait() -> None:
        os.read(0, 1)
        for descriptor in (1, 2):  # nobody reads them now, and a broken pipe must not stop the save
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


def pass_on(reason: str | None) -> None:
    """Let a signal have the effect that it would have had, now that the run is saved."""
    if reason == "SIGINT":
        raise KeyboardInterrupt
    if reason == "SIGTERM":
        raise SystemExit(128 + signal.SIGTERM)
