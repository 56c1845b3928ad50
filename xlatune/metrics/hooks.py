"""Hooks into the loop: what one may do, the loss plot and the profiler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

from upath import UPath

from xlatune.backends.contract import Backend
from xlatune.config import RunConfig
from xlatune.data.packing import PackedSequences
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.metrics.plot import loss_plot
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import PLOT

Line = dict[str, Any]


class Schedule(Protocol):
    """What a log or a hook may know of a run's schedule."""

    total: int
    steps_per_epoch: int

    def learning_rate(self, step: int) -> float: ...


class Followed(NamedTuple):
    backend: Backend
    config: RunConfig
    schedule: Schedule
    done: int  # steps, before this attempt
    history: Sequence[Line]  # it grows meanwhile


class Hook:
    """Is told of a run's steps, log lines and saves."""

    makes_requests = False
    logs: Sequence[str] = ()  # the names that it adds to an evaluation
    may_log_more = False

    def setup(self, engine: Any) -> None:
        """Before `following`. `engine` is a `training.engine.Engine`."""

    def evaluated(self, step: int, data: PackedSequences) -> dict[str, float]:
        """At each evaluation, before it is logged. Returns more metrics for its line."""
        return {}

    @contextmanager
    def following(self, run: Followed) -> Iterator[None]:
        """Around all the steps of an attempt."""
        yield

    def before_step(self, step: int) -> None: ...

    def after_step(self, step: int) -> None: ...

    def recorded(self, line: Line) -> None: ...

    def after_evaluation(self, line: Line) -> None:
        """Once that is recorded."""

    def on_trial(self, figures: Line) -> None:
        """Of an evaluation that is no part of a run's log."""

    def added(self) -> dict[str, float]:
        """The figures that it wants logged, since it was last asked. It must set `makes_requests`."""
        return {}

    def saved(self, step: int) -> None: ...

    def requests(self, what: str) -> bool:
        """Whether it asks the loop to "log", "evaluate", "save" or "end" at this step."""
        return False


def added_by(hooks: Sequence[Hook], group: ProcessGroup) -> dict[str, float]:
    """The same in every process, though a callback often works in the first alone."""
    asked = [hook.added() for hook in hooks if hook.makes_requests]
    everyones = group.gather(asked) if asked else []
    return {name: value for own in reversed(everyones) for figures in own for name, value in figures.items()}


class AfterStep(Hook):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def after_step(self, step: int) -> None:
        self._call()


class Plot(Hook):
    def __init__(self, output: UPath) -> None:
        self._output = output

    @contextmanager
    def following(self, run: Followed) -> Iterator[None]:
        yield
        with storage.writing_to(self._output):
            storage.replace(self._output / PLOT, loss_plot(run.history).encode())


class Profiler(Hook):
    def __init__(self, output: UPath) -> None:
        self._folder, self._open = output / "profile", ExitStack()

    @contextmanager
    def following(self, run: Followed) -> Iterator[None]:
        steps = run.config.profile_steps or [0]
        if steps[0] > run.schedule.total:
            raise UserError(f"profile_steps begins at {steps[0]}, but the run has {run.schedule.total} steps.")
        self._backend, self._first, self._last = run.backend, max(steps[0], run.done + 1), steps[-1]
        with self._open:
            yield

    def before_step(self, step: int) -> None:
        if step == self._first <= self._last:
            self._open.callback(say, f"The profile is in {self._folder}.")
            self._open.enter_context(self._backend.profiling(self._folder.path))

    def after_step(self, step: int) -> None:
        if step == self._last:
            self._open.close()
