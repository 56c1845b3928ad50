"""Make the next items in a thread, while the last is used."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(make: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[R]:
    with ThreadPoolExecutor(1, "xlatune-prefetch") as thread:
        futures = (thread.submit(make, item) for item in items)
        waiting = list(itertools.islice(futures, depth))
        while waiting:
            waiting += itertools.islice(futures, 1)
            yield waiting.pop(0).result()
