"""How the processes of a run agree on small things, without touching the accelerator."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from xlatune.errors import RunError, UserError

T = TypeVar("T")
# One process may wait while another downloads a model or writes one out. The watchdog ends a wait for a dead one.
PATIENCE = timedelta(hours=6)


class ProcessGroup:
    """Exchanges JSON values through a key-value store. Use each instance from one thread."""

    def __init__(self, index: int = 0, count: int = 1, store: Any = None) -> None:
        self.index, self.count, self._store = index, count, store
        self._round = 0

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def for_another_thread(self, name: str) -> "ProcessGroup":
        # A store's connection serves one call at a time, so a waiting thread needs its own.
        prefix = f"{name}/{self._round}"  # an earlier one of this name has left its last keys
        return ProcessGroup(self.index, self.count, self._store and dist.PrefixStore(prefix, self._store.clone()))

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order. Returns once all have called."""
        if self._store is None or self.count == 1:
            return [value]
        self._round += 1
        keys = [f"{self._round}/{index}" for index in range(self.count)]
        self._store.set(keys[self.index], json.dumps(value))
        self._store.wait(keys, PATIENCE)
        values = [json.loads(text) for text in self._store.multi_get(keys)]
        # All have entered this round, so none still reads the one before.
        self._store.delete_key(f"{self._round - 1}/{self.index}")
        return values

    def all_reach(self, place: str, patience: timedelta) -> bool:
        """Whether all call this in time, from wherever they were."""
        keys = [f"{place}/{index}" for index in range(self.count)]
        try:
            self._store.set(keys[self.index], "")
            self._store.wait(keys, patience)
        except RuntimeError:
            return False
        return True

    def each(self, work: Callable[[], T]) -> list[T]:
        """Gather what `work` returns everywhere. A foreseen error in one process is raised in all."""
        outcome: dict[str, Any]
        try:
            outcome = {"value": work()}
        except (UserError, RunError) as error:
            outcome = {"error": str(error), "users": isinstance(error, UserError)}
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if "error" in outcome:
                raise (UserError if outcome["users"] else RunError)(outcome["error"])
        return [outcome["value"] for outcome in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process alone, and give all its result."""
        results: list[Any] = self.each(work if self.is_first else lambda: None)
        return results[0]
