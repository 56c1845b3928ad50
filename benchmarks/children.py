"""Run a benchmark's cases one after another, each in a fresh process."""

import itertools
import multiprocessing
import os
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def in_child(function, *args, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        yield "| " + " | ".join(map(str, row)) + " |"


def print_table(header, rows):
    for line in table(header, rows):
        print(line, flush=True)


class PeakMemory:
    """Samples the private memory of this process and its children: anonymous pages, not mapped files."""

    def __enter__(self):
        self.start = self.peak = self.now()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    @staticmethod
    def now():
        total, pid = 0, os.getpid()
        for member in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
            with suppress(OSError, TypeError):  # it has ended
                total += int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{member}/status").read_text())[1]) * 1024
        return total

    def _watch(self):
        while not self._done.wait(0.005):
            self.peak = max(self.peak, self.now())

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self.peak = max(self.peak, self.now())
