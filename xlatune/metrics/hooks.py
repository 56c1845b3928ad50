"""Hooks into the loop: the loss plot, TensorBoard, Weights & Biases and the profiler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import util
from typing import Any, Protocol

from upath import UPath

from xlatune.backends.contract import Backend
from xlatune.config import SFTConfig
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


class Hook:
    """Is told of a run's steps, log lines and saves."""

    makes_requests = False

    def meet(self, model: Any) -> None:
        """Before `following`. `model` is a `training.live.LiveModel`, which every process must use alike."""

    def evaluated(self, step: int) -> dict[str, float]:
        """At each evaluation, before it is logged. Returns more metrics for its line."""
        return {}

    @contextmanager
    def following(self, backend: Backend, schedule: Schedule, done: int, history: Sequence[Line]) -> Iterator[None]:
        """Around all the steps of a sitting. `history` grows meanwhile."""
        yield

    def before_step(self, step: int) -> None: ...

    def after_step(self, step: int) -> None: ...

    def recorded(self, line: Line) -> None: ...

    def saved(self, step: int) -> None: ...

    def requests(self, what: str) -> bool:
        """Whether it asks the loop to "log", "evaluate", "save" or "end" at this step."""
        return False


class AfterStep(Hook):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def after_step(self, step: int) -> None:
        self._call()


def hooks_for(config: SFTConfig, output: UPath, is_first: bool) -> list[Hook]:
    asked = set(config.report_to or ())
    if missing := [name for name in sorted(asked - {"all"}) if not util.find_spec(name)]:
        raise UserError(f"report_to names {missing[0]}, which is not installed. Run: pip install {missing[0]}")
    if config.profile_steps and not storage.is_local(output):
        raise UserError("profile_steps needs a local output_dir.")
    trackers = {"tensorboard": lambda: _TensorBoard(output), "wandb": lambda: _Wandb(output)}
    chosen = [make() for name, make in trackers.items() if asked & {name, "all"} and util.find_spec(name)]
    return [_Plot(output), *chosen, *([_Profiler(output)] if config.profile_steps else [])] if is_first else []


def _scalars(line: Line) -> dict[str, float]:
    """Under the names that transformers' Trainer gives them."""
    named = {name: value for name, value in line.items() if name != "step" and value is not None}
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in named.items()
    }


class _Plot(Hook):
    def __init__(self, output: UPath) -> None:
        self._output = output

    @contextmanager
    def following(self, backend: Backend, schedule: Schedule, done: int, history: Sequence[Line]) -> Iterator[None]:
        yield
        with storage.writing_to(self._output):
            storage.replace(self._output / PLOT, loss_plot(history).encode())


class _TensorBoard(Hook):
    def __init__(self, output: UPath) -> None:
        self._folder = output / "tensorboard"

    @contextmanager
    def following(self, backend: Backend, schedule: Schedule, done: int, history: Sequence[Line]) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that a cut-off sitting logged after its last checkpoint.
        with SummaryWriter(str(self._folder), purge_step=done + 1 if done else 0) as self._writer:
            yield

    def recorded(self, line: Line) -> None:
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])


class _Wandb(Hook):
    def __init__(self, output: UPath) -> None:
        self._output = output

    @contextmanager
    def following(self, backend: Backend, schedule: Schedule, done: int, history: Sequence[Line]) -> Iterator[None]:
        import wandb

        with ExitStack() as ours:
            self._run: Any = wandb.run  # one that the script has opened
            if self._run is None:
                options = {"name": backend.config.run_name or self._output.name, "config": asdict(backend.config)}
                try:
                    self._run = ours.enter_context(wandb.init(group=self._output.name, **options))  # type: ignore[arg-type]
                except wandb.errors.Error as error:
                    raise UserError(f"Weights & Biases did not start: {error} Set WANDB_API_KEY.") from None
            self._run.define_metric("*", step_metric="train/global_step")
            yield

    def recorded(self, line: Line) -> None:
        self._run.log(_scalars(line) | {"train/global_step": line["step"]})


class _Profiler(Hook):
    def __init__(self, output: UPath) -> None:
        self._folder, self._open = output / "profile", ExitStack()

    @contextmanager
    def following(self, backend: Backend, schedule: Schedule, done: int, history: Sequence[Line]) -> Iterator[None]:
        steps = backend.config.profile_steps or [0]
        if steps[0] > schedule.total:
            raise UserError(f"profile_steps begins at {steps[0]}, but the run has {schedule.total} steps.")
        self._backend, self._first, self._last = backend, max(steps[0], done + 1), steps[-1]
        with self._open:
            yield

    def before_step(self, step: int) -> None:
        if step == self._first <= self._last:
            self._open.callback(say, f"The profile is in {self._folder}.")
            self._open.enter_context(self._backend.profiling(self._folder.path))

    def after_step(self, step: int) -> None:
        if step == self._last:
            self._open.close()
