"""Work ahead in a thread, or in forked processes. A spawned one would run a user's unguarded script again."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_TASKS_BEFORE_WORKERS = 2  # a small set is done before a pool would have started
_adopted: list[Callable[[Any], Any]] = []


def forked_map(function: Callable[[T], R], tasks: Iterator[T], workers: int) -> Generator[R, None, None]:
    """In order, and a few tasks ahead. Tasks and results are pickled, and the function is not."""
    can_fork = workers > 1 and "fork" in multiprocessing.get_all_start_methods()
    yield from map(function, itertools.islice(tasks, _TASKS_BEFORE_WORKERS if can_fork else None))
    if not can_fork:
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (function,)) as pool:
        waiting: deque[Future[R]] = deque()
        for task in tasks:
            waiting.append(pool.submit(_call, task))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _call(task: Any) -> Any:
    return _adopted[0](task)


def _adopt(function: Callable[[Any], Any]) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads are not here
    if torch := sys.modules.get("torch"):  # nor are those with which a processor's tensors would be worked on
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _adopted.append(function)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(parent: int) -> None:
    """A worker that outlived a killed parent would hold the cache's lock for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def ahead(make: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[R]:
    with ThreadPoolExecutor(1, "xlatune-prefetch") as thread:
        futures = (thread.submit(make, item) for item in items)
        waiting = list(itertools.islice(futures, depth))
        while waiting:
            waiting += itertools.islice(futures, 1)
            yield waiting.pop(0).result()
