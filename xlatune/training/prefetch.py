"""Build each step's batches and move them to the devices ahead of the loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.data import batches
from xlatune.data.batches import BatchShape
from xlatune.data.prepare import order_seed
from xlatune.data.sequences import PackedSequences
from xlatune.utils.seeds import derive_seed

T = TypeVar("T")
R = TypeVar("R")


class Work(NamedTuple):
    """Counts over all devices, known from the data alone."""

    tokens: int
    trained_tokens: int
    attended_pairs: int


class Prefetcher:
    def __init__(
        self, rows: PackedSequences, sequences_per_device: int, backend: Backend, accumulation: int = 1
    ) -> None:
        self.rows, self._backend = rows, backend
        self.shape: BatchShape = batches.shape_of(rows, sequences_per_device, backend.mesh.context)
        self._micro_batch_size = sequences_per_device * backend.mesh.batch_shards
        self.global_batch = self._micro_batch_size * accumulation
        self._own = sorted(
            {row for device in backend.devices for row in backend.mesh.rows(device, sequences_per_device)}
        )

    @property
    def steps_per_epoch(self) -> int:
        return batches.steps_per_epoch(self.rows, self.global_batch, self._backend.config.dataloader_drop_last)

    def steps(self, done: int, total: int) -> Iterator[tuple[int, list[Any], Work]]:
        config = self._backend.config
        numbers = batches.steps_from(
            self.rows, self.global_batch, order_seed(config), done, config.dataloader_drop_last
        )
        return _ahead(lambda item: self._step(*item), zip(range(done + 1, total + 1), numbers, strict=False))

    def mean_loss(self) -> float:
        micro_batches = _ahead(
            lambda numbers: self._put(numbers, 0, 0), batches.epoch(self.rows, self.global_batch, None)
        )
        return self._backend.evaluate(micro_batches) / int(self.rows.trained_tokens.sum())

    def _step(self, step: int, numbers: np.ndarray) -> tuple[int, list[Any], Work]:
        real = numbers[numbers != batches.EMPTY]
        counts = (self.rows.tokens, self.rows.trained_tokens, self.rows.attended_pairs)
        starts = range(0, len(real), self._micro_batch_size)  # a pass of empty rows would add nothing
        return step, [self._put(numbers, start, step) for start in starts], Work(*(int(c[real].sum()) for c in counts))

    def _put(self, numbers: np.ndarray, start: int, step: int) -> Any:
        places = [start + row for row in self._own]
        seeds = [derive_seed(self._backend.config.seed, "dropout", step, place) % 2**31 for place in places]
        return self._backend.put(batches.build(self.rows, numbers[places].tolist(), self.shape, seeds))


def _ahead(make: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[R]:
    with ThreadPoolExecutor(1, "xlatune-feed") as thread:
        futures = (thread.submit(make, item) for item in items)
        waiting = list(itertools.islice(futures, depth))
        while waiting:
            waiting += itertools.islice(futures, 1)
            yield waiting.pop(0).result()
