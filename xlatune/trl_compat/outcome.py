"""What a `train()` has left in its folder: a result, or the last checkpoint of a run that stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import TrainerState

from xlatune.checkpoint import retention
from xlatune.checkpoint.format import Checkpoint
from xlatune.checkpoint.record import read_run
from xlatune.config import RunConfig
from xlatune.export import export
from xlatune.export.assets.chat_template import with_run_defaults
from xlatune.export.trained import open_trained
from xlatune.metrics.hooks import Line
from xlatune.result import read_history
from xlatune.trl_compat.callbacks import with_epoch
from xlatune.utils import storage


@dataclass(frozen=True)
class Outcome:
    step: int = 0
    log_history: tuple[Line, ...] = ()
    unlogged_losses: tuple[float, ...] = ()  # of the steps since the last line
    is_finished: bool = False

    @classmethod
    def read(cls, output_dir: str) -> "Outcome":
        output = storage.locate(output_dir)
        if (run := read_run(output)) and run.get("finished"):
            return cls(run["step"], tuple(read_history(output)), (), True)
        if not (sound := [entry for entry in retention.entries(output) if entry.reason]):
            return cls()
        index = Checkpoint(output / sound[-1].name).index
        return cls(index["step"], tuple(index["log_history"]), tuple(index["unlogged_losses"]))

    @property
    def loss(self) -> float:
        """The mean over all steps. A line has the mean of those since the line before."""
        lines = [line for line in self.log_history if "loss" in line]
        ends = [0, *(line["step"] for line in lines)]
        total = sum(line["loss"] * (line["step"] - before) for line, before in zip(lines, ends, strict=False))
        steps = ends[-1] + len(self.unlogged_losses)
        return (total + sum(self.unlogged_losses)) / steps if steps else float("nan")

    def put_into(self, state: TrainerState, metrics: dict[str, float], steps_per_epoch: int | None) -> None:
        last = next((line for line in reversed(self.log_history) if "loss" in line and line["epoch"]), None)
        per_epoch = steps_per_epoch or (last and max(1, round(last["step"] / last["epoch"]))) or None
        history = [*self.log_history, {"step": self.step} | metrics] if self.step else self.log_history
        state.log_history = [with_epoch(line, per_epoch) for line in history]
        state.global_step, state.epoch = self.step, self.step / per_epoch if per_epoch else 0.0


def best_step_of(config: RunConfig) -> int | None:
    facts = facts_of(config.output_dir)
    return facts["exported_step"] if config.load_best_model_at_end else facts.get("best_step")


@contextmanager
def as_folder(output_dir: str, has_weights: bool = True) -> Iterator[str]:
    """A folder on this machine that transformers can load: the run's own, where that is one."""
    output = storage.locate(output_dir)
    if storage.is_local(output) and (read_run(output) or {}).get("finished"):
        yield output.path
        return
    with storage.scratch_folder() as folder:
        if has_weights:
            export.export(output_dir, str(folder), is_scratch=True)
        else:
            trained = open_trained(output)
            for name, content in with_run_defaults(trained.files, trained.facts).items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
        yield str(folder)


def facts_of(output_dir: str) -> dict[str, Any]:
    return read_run(storage.locate(output_dir)) or {}
