"""Take part in a run that torchrun, accelerate launch or srun started."""

import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from xlatune.distributed.process_group import PATIENCE
from xlatune.distributed.rank import Rank
from xlatune.distributed.supervisor import PROBABLY_MEMORY
from xlatune.errors import RunError, UserError

_runs = itertools.count()  # a script may train twice


@functools.cache
def _meet() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=PATIENCE))[0]


@contextmanager
def joined(variables: dict[str, str]) -> Iterator[Rank]:
    """When a process fails or is killed, one message is shown and all end. srun would leave the rest waiting."""
    os.environ.update(variables)
    store: Any = dist.PrefixStore(f"xlatune/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", _meet())
    index, count, local_index, local_count = (int(variables[name]) for name in list(variables)[:4])
    rank = Rank(index, count, local_index, local_count, store, is_from_launcher=True)
    if count == 1:
        yield rank
        return
    ring: Any = dist.ProcessGroupGloo(dist.PrefixStore("ring", store), index, count, timedelta(days=365))
    watchdog = threading.Thread(target=_watch, args=(ring, (index - 1) % count, store.clone()), daemon=True)
    watchdog.start()
    try:
        yield rank
    except Exception as error:
        if not isinstance(error, UserError | RunError):
            time.sleep(2)  # if another process's end caused this, the watchdog knows better what to say
        if not _first_to_fail(store):
            time.sleep(10)  # a launcher ends all at the first exit, which must be that of the one who explains
            os._exit(1)
        raise
    rank.process_group().for_another_thread("end").gather(None)
    ring.send([torch.zeros(1)], (index + 1) % count, 0).wait()
    watchdog.join()


def _watch(ring: Any, neighbour: int, store: dist.Store) -> None:
    """Waits for the neighbour's goodbye. Its connection breaks the moment that it dies."""
    try:
        ring.recv([torch.zeros(1)], neighbour, 0).wait()
    except RuntimeError:
        if _first_to_fail(store):
            print(
                f"xlatune: error: Process {neighbour} ended without a word. {PROBABLY_MEMORY}",
                file=sys.stderr,
                flush=True,
            )
        os._exit(1)


def _first_to_fail(store: dist.Store) -> bool:
    try:
        return store.add("failures", 1) == 1
    except RuntimeError:  # the process that kept the store has gone
        return False
