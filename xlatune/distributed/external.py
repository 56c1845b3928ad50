"""Take part in a run that torchrun, accelerate launch or srun started, or that was started on each host by hand."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from xlatune.distributed.process_group import PATIENCE
from xlatune.distributed.rank import Rank
from xlatune.distributed.watchdog import meeting, watched

_runs = itertools.count()  # a script may train twice


@functools.cache
def _meet(url: str) -> dist.Store:
    return next(dist.rendezvous(url, timeout=PATIENCE))[0]


def store_for_a_run(url: str) -> dist.Store:
    return dist.PrefixStore(f"xlatune/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", _meet(url))


@contextmanager
def joined(variables: dict[str, str]) -> Iterator[Rank]:
    os.environ.update(variables)
    with meeting():
        store = store_for_a_run("env://")
    index, count, local_index, local_count = (int(variables[name]) for name in list(variables)[:4])
    rank = Rank(index, count, local_index, local_count, store, True, variables["MASTER_ADDR"])
    with watched(rank):
        yield rank
