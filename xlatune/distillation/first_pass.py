"""The teacher's pass over the data's answers, which comes before the student is loaded."""

import time
from collections.abc import Sequence

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.data.collate import BatchShape
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import filled_up
from xlatune.distillation.store import StoredStates
from xlatune.distillation.teacher import Teacher
from xlatune.distributed.signals import Stopper
from xlatune.errors import RunError
from xlatune.training.batch_source import Before
from xlatune.utils import storage
from xlatune.utils.console import can_redraw, heartbeat, progress, say
from xlatune.utils.resources import check_disk, size_text

_MICRO_BATCHES = 4  # in a part, and between two looks at the clock and at signals
_LAG_SECONDS = 30  # of a shared folder


def fill(
    stored: StoredStates,
    teacher: Teacher,
    backend: Backend,
    sets: Sequence[PackedSequences],
    shape: BatchShape,
    run: Before,
) -> str | None:
    """Returns why it stopped early, if it did. What is known does not change the batches, and so not the bits."""
    group, size = backend.process_group, shape.sequences_per_device * backend.mesh.batch_shards
    keys = [_keys(data.examples) for data in sets]

    def lacking() -> list[list[bool]]:
        stored.refresh()
        stored.remove(only_unused=True)
        return [[key not in stored for key in own] for own in keys]

    lacks, jobs, tokens = [np.array(own) for own in group.first(lacking)], [], 0
    for data, own in zip(sets, lacks, strict=True):
        steps = [step for step in filled_up(range(len(data)), size) if own[data.members_of(step)].any()]
        jobs += [(data, steps[first : first + _MICRO_BATCHES]) for first in range(0, len(steps), _MICRO_BATCHES)]
        tokens += int(data.examples.table["trained"][own].sum())
    if jobs:
        needed = tokens * teacher.width * backend.dtype.itemsize
        remedy = "Choose another output_dir or less data, or set lmbda above 0, which keeps the teacher loaded instead."
        if storage.is_local(stored.folder):
            what = f"The teacher's states take {size_text(needed)}, and with the checkpoints"
            group.first(lambda: check_disk(run.output.path, needed + run.reserved, what, remedy))
        say(f"The teacher goes first, over {tokens:,} tokens. Its states take {size_text(needed)} until the run ends.")
        with teacher.loaded(backend, shape), run.stopper.listening():
            if stop := _compute(stored, teacher, backend, jobs, shape, run.stopper):
                return stop
    group.each(lambda: _wait_for(stored, keys))
    return None


def _keys(examples: Examples) -> list[int]:
    return [one.key for one in examples]


def _compute(
    stored: StoredStates,
    teacher: Teacher,
    backend: Backend,
    jobs: Sequence[tuple[PackedSequences, list[np.ndarray]]],
    shape: BatchShape,
    stopper: Stopper,
) -> str | None:
    group, told = backend.process_group, time.monotonic()
    with progress("Teacher", len(jobs)) as bar:
        for done, (data, steps) in enumerate(jobs, 1):
            started = time.monotonic()
            states = teacher.states(data, steps, shape)
            group.each(lambda: stored.add(states, backend.dtype))  # noqa: B023
            bar.update()
            if can_redraw():
                heartbeat.stop()
            elif time.monotonic() - told > 60:
                told = time.monotonic()
                say(f"The teacher's pass is {done / len(jobs):.0%} done.")
            seconds = time.monotonic() - started if done > 1 else 0.0  # the first one's time is its compilation's
            if stop := next(filter(None, group.gather(stopper.reason(2 * seconds))), None):
                say(f"Stopping for {stop}. The teacher's states so far are saved.")
                return stop
    return None


def _wait_for(stored: StoredStates, keys: Sequence[Sequence[int]]) -> None:
    for _ in range(_LAG_SECONDS):
        stored.refresh()
        if all(key in stored for own in keys for key in own):
            return
        time.sleep(1)
    raise RunError(f"This host does not see all that the others have written to {stored.folder}. Run it again.")
