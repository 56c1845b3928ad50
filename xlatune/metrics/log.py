"""What a run shows and records: the progress bar, metrics.jsonl and run.json."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from tqdm.auto import tqdm
from upath import UPath

from xlatune.backends.contract import Backend, StepMetrics
from xlatune.config import RunConfig
from xlatune.data.collate import Work
from xlatune.metrics.hooks import Hook, Schedule, added_by
from xlatune.metrics.plot import loss_plot
from xlatune.model.flops import Flops
from xlatune.result import METRICS
from xlatune.utils import storage
from xlatune.utils.console import can_redraw, heartbeat, progress, say, warnings_so_far
from xlatune.utils.filenames import PLOT, RUN
from xlatune.utils.versions import installed

_MICRO_BATCH_PLAN = ("per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing")
_DETAIL = re.compile(r"(/std|_std|/(min|max)_length|_terminated_length)$")  # too much for a terminal
_SAMPLED = "completions/mean_length"
_UPLOAD_SECONDS = 30  # an object store cannot append, and limits how often one object changes


class StepLine(TypedDict):
    """A line of metrics.jsonl, before the objective's own metrics."""

    step: int
    epoch: float
    loss: float
    grad_norm: float | None
    learning_rate: float
    seconds: float
    tokens_per_second: float
    trained_tokens_per_second: float
    mfu: float | None


STEP_KEYS = tuple(StepLine.__annotations__)


class Log:
    def __init__(
        self,
        output: UPath,
        backend: Backend,
        schedule: Schedule,
        flops: Flops,
        history: list[dict[str, Any]],
        hooks: Sequence[Hook],
    ) -> None:
        self._hooks = hooks
        self._path, self._backend, self._schedule, self._flops = output / METRICS, backend, schedule, flops
        self.history = history
        self._work = Work(0, 0, 0)
        self._since = self._uploaded = time.perf_counter()
        self._bar: tqdm | None = None
        self.flush()

    def stepped(self, step: int, work: Work) -> None:
        self._work = Work(*(before + now for before, now in zip(self._work, work, strict=True)))
        if self._bar is None:  # made late, so that compilation does not count toward the time left
            heartbeat.stop()
            self._bar = progress("Training", self._schedule.total, initial=step - 1, unit="step")
        self._bar.update()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time that the speed figures leave out."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def log_steps(self, step: int, steps: Sequence[StepMetrics], means: Mapping[str, float]) -> None:
        """`steps` were timed since the last line. `means` are of all since then, those before a resume too."""
        seconds, work, peak = time.perf_counter() - self._since, self._work, self._backend.peak_flops
        self._since, self._work = time.perf_counter(), Work(0, 0, 0)
        line: StepLine = {
            "step": step,
            "epoch": round(step / self._schedule.steps_per_epoch, 4),
            "loss": means["loss"],
            "grad_norm": steps[-1].grad_norm if math.isfinite(steps[-1].grad_norm) else None,  # fp16 skipped it
            "learning_rate": self._schedule.learning_rate(step),
            "seconds": seconds,
            "tokens_per_second": work.tokens / seconds,
            "trained_tokens_per_second": work.trained_tokens / seconds,
            "mfu": self._flops.of(*work) / seconds / (peak * self._backend.mesh.size) if peak else None,
        }
        lead = {"reward": means["reward"]} if _SAMPLED in means and "reward" in means else {}
        self._record({"step": step, **lead, **line, **means})
        if lead:  # a policy's loss is near 0 while it learns
            text = f"reward {means['reward']:.4f}, {means[_SAMPLED]:,.0f} tokens an answer, "
            text += f"{means['frac_reward_zero_std']:.0%} of groups equal, entropy {means['entropy']:.3f}"
        else:
            text = f"loss {line['loss']:.4f}, {line['tokens_per_second']:,.0f} tokens/s"
            text += f", MFU {line['mfu']:.1%}" if peak else ""
        if self._bar is not None and can_redraw():
            self._bar.set_postfix_str(text)
        else:
            left = tqdm.format_interval(seconds / len(steps) * (self._schedule.total - step))
            say(f"step {step}/{self._schedule.total}: {text}, {left} left")

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> dict[str, float]:
        """Returns them with what hooks add."""
        self._log_figures(step, metrics)
        for hook in self._hooks:
            hook.after_evaluation({"step": step} | metrics)
        return metrics | self.log_added(step)

    def log_added(self, step: int) -> dict[str, float]:
        added = added_by(self._hooks, self._backend.process_group)
        if figures := {name: value for name, value in added.items() if math.isfinite(value)}:
            self._log_figures(step, figures)
        return added

    def _log_figures(self, step: int, figures: dict[str, float]) -> None:
        self._record({"step": step} | figures)
        shown = (f"{name} {value:.4f}" for name, value in figures.items() if not _DETAIL.search(name))
        say(f"step {step}/{self._schedule.total}: {', '.join(shown)}")

    def _record(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        if self._backend.process_group.is_first and storage.is_local(self._path):
            with storage.writing_to(self._path.parent), self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        elif time.perf_counter() - self._uploaded > _UPLOAD_SECONDS:
            self.flush()
        for hook in self._hooks:
            hook.recorded(line)

    def flush(self) -> None:
        self._uploaded = time.perf_counter()
        if self._backend.process_group.is_first:
            with storage.writing_to(self._path.parent):
                storage.replace(self._path, _as_lines(self.history))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if not storage.is_local(self._path):
            self.flush()


def _as_lines(history: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in history).encode()


def rewrite_logs(output: UPath, history: Sequence[dict[str, Any]], run: dict[str, Any]) -> None:
    with storage.writing_to(output):
        storage.replace(output / METRICS, _as_lines(history))
        storage.replace(output / PLOT, loss_plot(history).encode())
        storage.replace(output / RUN, json.dumps(run, indent=2).encode())


def write_run(output: UPath, backend: Backend, config: RunConfig, facts: dict[str, Any]) -> None:
    hardware = {
        "backend": backend.name,
        "device": backend.device_kind,
        "num_devices": backend.mesh.size,
        "mesh": backend.mesh.sizes,
        "pace": {name: getattr(config, name) for name in _MICRO_BATCH_PLAN},
    }
    content = json.dumps(
        hardware | backend.facts() | facts | {"warnings": warnings_so_far(), "versions": installed()}, indent=2
    )

    def write() -> None:
        with storage.writing_to(output):
            storage.replace(output / RUN, content.encode())

    backend.process_group.first(write)
