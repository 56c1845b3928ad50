"""A sign of life while a run starts: a running clock, or in a log a dot whenever nothing has been said for a while."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_SILENCE = 1.5  # seconds. An import may hold Python's lock for another one


class Heartbeat:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stopped: threading.Event | None = None
        self._clock: tqdm | None = None
        self._shown = 0.0
        self._has_dots = False  # on the present line

    def start(self, clock: tqdm) -> None:
        """Dots stand in for a `clock` that is disabled."""
        self.stop()
        self._stopped, self._clock = threading.Event(), clock
        threading.Thread(target=self._beat, args=(self._stopped, clock), daemon=True).start()

    def stop(self) -> None:
        with self.giving_way():
            if self._stopped and self._clock is not None:
                self._stopped.set()
                self._clock.close()
            self._stopped = self._clock = None

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """To other output, which starts on a line of its own."""
        with self._lock:
            if self._has_dots:
                sys.stderr.write("\n")
            self._has_dots, self._shown = False, time.monotonic()
            yield

    def _beat(self, stopped: threading.Event, clock: tqdm) -> None:
        while not stopped.wait(0.25):
            with self._lock:
                if not clock.disable:
                    clock.refresh()
                elif not stopped.is_set() and time.monotonic() - self._shown >= _SILENCE:
                    print("." if self._has_dots else "xlatune: .", end="", file=sys.stderr, flush=True)
                    self._has_dots, self._shown = True, time.monotonic()
