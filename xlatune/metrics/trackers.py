"""Where `report_to` sends the log's lines. Each metric has the name that transformers' Trainer gives it there."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from importlib import util
from typing import Any

from upath import UPath

from xlatune.config import RunConfig
from xlatune.errors import UserError, first_line
from xlatune.metrics.hooks import Followed, Hook, Line, Plot, Profiler
from xlatune.utils import storage
from xlatune.utils.console import warn

Send = Callable[[Line], None]


class Tracker(Hook, ABC):
    def __init__(self, output: UPath, is_named: bool) -> None:
        self._output, self._is_named = output, is_named
        self._send: Send | None = None

    @abstractmethod
    def opened(self, config: RunConfig, done: int) -> AbstractContextManager[Send]:
        """A run for this attempt, or the one that the user's script has open. Raises UserError if there is none."""

    @contextmanager
    def following(self, run: Followed) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self._send = stack.enter_context(self.opened(run.config, run.done))
            except UserError as error:
                if self._is_named:
                    raise
                warn(f"{error} The run goes on without it.")  # `all` takes whatever happens to be installed
            yield

    def recorded(self, line: Line) -> None:
        if self._send:
            self._send(line)

    def _name(self, config: RunConfig) -> str:
        return config.run_name or self._output.name


def _numbers(line: Line) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and value is not None}


def _in_sections(line: Line) -> dict[str, float]:
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in _numbers(line).items()
    }


class _TensorBoard(Tracker):
    @contextmanager
    def opened(self, config: RunConfig, done: int) -> Iterator[Send]:
        from torch.utils.tensorboard import SummaryWriter

        def send(line: Line) -> None:
            for name, value in _in_sections(line).items():
                writer.add_scalar(name, value, line["step"])

        # Purging hides the steps that a cut-off attempt logged after its last checkpoint.
        with SummaryWriter(str(self._output / "tensorboard"), purge_step=done + 1 if done else 0) as writer:
            yield send


class _Wandb(Tracker):
    @contextmanager
    def opened(self, config: RunConfig, done: int) -> Iterator[Send]:
        import wandb

        with ExitStack() as ours:
            try:
                run = wandb.run or ours.enter_context(
                    wandb.init(group=self._output.name, name=self._name(config), config=asdict(config))
                )
            except wandb.errors.Error as error:
                raise UserError(f"Weights & Biases did not start: {error} Set WANDB_API_KEY.") from None
            run.define_metric("*", step_metric="train/global_step")
            yield lambda line: run.log(_in_sections(line) | {"train/global_step": line["step"]})


class _Trackio(Tracker):
    @contextmanager
    def opened(self, config: RunConfig, done: int) -> Iterator[Send]:
        with ExitStack() as ours:
            try:
                import trackio

                if (run := trackio.context_vars.current_run.get()) is None:
                    project = os.environ.get("TRACKIO_PROJECT") or "huggingface"
                    run = trackio.init(project, self._name(config), group=self._output.name, config=asdict(config))
                    ours.callback(trackio.finish)
            except Exception as error:  # of its database, its server or the hub
                raise UserError(f"Trackio did not start: {first_line(error)} Check the TRACKIO_ variables.") from None
            yield lambda line: run.log(_in_sections(line) | {"train/global_step": line["step"]}, step=line["step"])


class _MLflow(Tracker):
    _LONGEST_PARAMETER = 6000
    _FORBIDDEN = re.compile(r"[^\w\- ]")  # it takes a name for a path, so it refuses some with a dot or a slash too

    @contextmanager
    def opened(self, config: RunConfig, done: int) -> Iterator[Send]:
        def send(line: Line) -> None:
            metrics = {self._FORBIDDEN.sub("_", name): value for name, value in _numbers(line).items()}
            # In the background, so that a server that is slow or gone does not stop the steps.
            mlflow.log_metrics(metrics, line["step"], synchronous=False, run_id=run.info.run_id)

        with ExitStack() as ours:
            try:
                import mlflow

                run = mlflow.active_run() or ours.enter_context(mlflow.start_run(run_name=self._name(config)))
                logged = mlflow.get_run(run.info.run_id).data.params  # it refuses to change one
                settings = {name: str(value) for name, value in asdict(config).items() if name not in logged}
                mlflow.log_params({name: text[: self._LONGEST_PARAMETER] for name, text in settings.items()})
            except Exception as error:  # of whichever store it was given
                raise UserError(
                    f"MLflow did not start: {first_line(error)} Set MLFLOW_TRACKING_URI to its server, or for a "
                    "local database run: pip install mlflow"
                ) from None
            ours.callback(mlflow.flush_async_logging)
            yield send


_TRACKERS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "trackio": _Trackio, "mlflow": _MLflow}


def trackers_for(config: RunConfig, output: UPath) -> list[Tracker]:
    asked = set(config.report_to or ())
    if missing := [name for name in sorted(asked - {"all"}) if not util.find_spec(name)]:
        raise UserError(f"report_to names {missing[0]}, which is not installed. Run: pip install {missing[0]}")
    chosen = [name for name in _TRACKERS if asked & {name, "all"} and util.find_spec(name)]
    return [_TRACKERS[name](output, name in asked) for name in chosen]


def hooks_for(config: RunConfig, output: UPath, is_first: bool) -> list[Hook]:
    trackers = trackers_for(config, output)
    if config.profile_steps and not storage.is_local(output):
        raise UserError("profile_steps needs a local output_dir.")
    return [Plot(output), *trackers, *([Profiler(output)] if config.profile_steps else [])] if is_first else []
