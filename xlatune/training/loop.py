"""The one training loop. It owns steps, the schedule, evaluation and when to save."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from xlatune.backends.contract import StepMetrics, Update
from xlatune.checkpoint.saver import Saver
from xlatune.data.packing import PackedSequences
from xlatune.distributed.signals import Stopper
from xlatune.errors import Diverged, Halt
from xlatune.metrics.hooks import Hook, Line
from xlatune.metrics.log import Log
from xlatune.result import DROPPED
from xlatune.training.batch_source import BatchSource
from xlatune.training.best_step import BestStep
from xlatune.training.engine import Engine
from xlatune.training.evaluation import added_on_trial, figures_of
from xlatune.training.prefetch import prefetched
from xlatune.training.schedule import Schedule
from xlatune.utils.console import say, warn


class Samples(Protocol):
    answers: Any  # so far, for a checkpoint

    def take(self, step: int) -> None: ...


@dataclass
class Loop:
    engine: Engine
    source: BatchSource
    eval_data: PackedSequences | None
    schedule: Schedule
    log: Log
    saver: Saver
    stopper: Stopper
    hooks: Sequence[Hook]
    samples: Samples
    best: BestStep
    step: int = 0  # the last one done
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # the loss and each metric, since the last log line
    source_state: Any = None  # after the last step done
    of_source: dict[str, list[float]] = field(default_factory=dict)  # its metrics, since the last log line
    owes_evaluation: bool = False  # that of this step was cut short
    tries_criterion: bool = False  # only an evaluation can tell whether it is logged
    is_behind: Callable[[Sequence[Line], int], bool] | None = None  # in a sweep, by its log and its length
    failure: Halt | None = None  # for which it stopped
    has_begun: bool = False  # a step is known to have run
    _tickets: list[Any] = field(default_factory=list)  # steps that nobody has read yet
    _timed: list[StepMetrics] = field(default_factory=list)
    _read: int = 0  # steps of this attempt
    _has_updated: bool = False  # in this attempt. float16 skips a step that overflows
    _saved_at: float = field(default_factory=time.monotonic)
    _saved_step: int = 0  # or the one that this attempt began after
    _step_seconds: float = 0.0
    _eval_seconds: float = 0.0

    def run(self, has_new_eval: bool = False) -> str | None:
        """Returns why it stopped early, if it did. Every save is then complete."""
        self.engine.step = self._saved_step = self.step
        try:
            stop = self._run(has_new_eval)
        except Halt as halt:
            stop, self.failure = halt.reason or "an error", None if halt.reason else halt
            if halt.reason:
                warn(str(halt))
            if self.step > self._saved_step:
                self._save("stop")
        self.saver.wait()
        if not stop:
            self.samples.take(self.step)
        return stop

    def _run(self, has_new_eval: bool) -> str | None:
        if self.step == 0:
            with self.log.paused():
                self.samples.take(0)
        is_at_start = self.step == 0 and self.engine.config.eval_on_start
        if is_at_start or self.owes_evaluation or (self.step == self.schedule.total and has_new_eval):
            self.best.takes(self.step, figures := self._evaluate(), is_saved_anyway=True)
        if self.tries_criterion and self.step == 0:
            self._try_criterion(figures if is_at_start else None)
        if self.best.is_out_of_patience(self.log.history):
            return None
        if self._is_dropped():
            return DROPPED
        stop, first, started = None, self.step + 1, time.monotonic()
        steps = prefetched(self.engine, self.source, self.step, self.schedule.total)
        for step, micro_batches, normaliser, work, state, metrics in steps:
            self.step, self.engine.step, self.source_state = step, step, state
            for name, value in metrics.items():
                self.of_source.setdefault(name, []).append(value)
            for hook in self.hooks:
                hook.before_step(step)
            update = Update(self.step, self.schedule.learning_rate(self.step), normaliser)
            self._tickets.append(self.engine.train_step(micro_batches, update))
            self.log.stepped(self.step, work)
            for hook in self.hooks:
                hook.after_step(step)
            ends = self._requested("end")
            if self._requested("log") or ends or self.schedule.logs(self.step):
                self._log()
            if self.step > first:  # the first one's time is its compilation's
                self._step_seconds = max(time.monotonic() - started, 0.9 * self._step_seconds)
            evaluates = self._requested("evaluate") or ends or self.schedule.evaluates(self.step)
            self.log.log_added(self.step)
            figures = self._evaluate() if evaluates else {}
            ends |= self._requested("end") or (evaluates and self.best.is_out_of_patience(self.log.history))
            if ends and self.unlogged:
                self._log()
            stop, is_overdue = self._agree()
            stop = stop or (DROPPED if evaluates and not ends and self._is_dropped() else None)
            is_due = self._requested("save") or self.schedule.saves(self.step)
            is_best = self.best.takes(self.step, figures, is_due)
            reasons = {"steps": is_due, "stop": stop, "best": is_best, "minutes": is_overdue}
            if reason := next((name for name, holds in reasons.items() if holds), None):
                self._save(reason)
            if stop or ends:
                break
            started = time.monotonic()  # a source may take longer to make a step than the device does to train on it
        return stop

    def progress(self, reason: str) -> dict[str, Any]:
        """What a checkpoint records. The learning rate and all randomness follow from the step."""
        unlogged = copy.deepcopy(self.unlogged)
        lists: dict[str, Any] = {"log_history": list(self.log.history), "unlogged_losses": unlogged.pop("loss", [])}
        lists |= {"unlogged_metrics": unlogged, "samples": self.samples.answers, "source_state": self.source_state}
        lists |= {"unlogged_of_source": copy.deepcopy(self.of_source)} if self.of_source else {}
        lists |= {"owes_evaluation": True} if self.owes_evaluation else {}
        lists["total_steps"] = self.schedule.total
        return {"step": self.step, "reason": reason, "best": self.best.kept, **lists}

    def _requested(self, what: str) -> bool:
        answers = [hook.requests(what) for hook in self.hooks if hook.makes_requests]
        return bool(answers) and any(self.engine.backend.process_group.gather(any(answers)))

    def _log(self) -> None:
        self._catch_up()
        # A checkpoint may lack a metric for the steps before it. The others then go without too.
        counts = dict.fromkeys(self.unlogged, min(map(len, self.unlogged.values())))
        counts["loss"] = len(self.unlogged["loss"])
        means = {name: sum(self.unlogged[name][-count:]) / count for name, count in counts.items()}
        own = {k: v[-1] if isinstance(v[-1], int) else sum(v) / len(v) for k, v in self.of_source.items()}
        self.log.log_steps(self.step, self._timed, own | self.engine.objective.reported(means))
        self._timed, self.unlogged, self.of_source = [], {}, {}

    def _agree(self) -> tuple[str | None, bool]:
        """Signals and clocks differ between processes, and all must act at the same step."""
        needed = 2 * (self._step_seconds + self.saver.seconds) + self._eval_seconds
        is_overdue = time.monotonic() - self._saved_at >= self.schedule.save_seconds
        view = self.stopper.reason(needed), is_overdue, self.saver.has_failed()
        views = self.engine.backend.process_group.gather(view)
        stops, overdue, failed = zip(*views, strict=True)
        if any(failed):
            self.saver.wait()
        if self.step == self.schedule.total:
            return None, False
        if stop := next(filter(None, stops), None):
            say(f"Stopping for {stop}: saving step {self.step}.")
        return stop, any(overdue)

    def _save(self, reason: str) -> None:
        self._catch_up()
        with self.log.paused():
            self.source.flush()
            self.engine.save(self.saver, self.progress(reason), self.best.step)
        self._saved_at, self._saved_step = time.monotonic(), self.step
        for hook in (hook for hook in self.hooks if hook.makes_requests):
            self.saver.wait()  # a callback may read the files
            hook.saved(self.step)

    def _catch_up(self) -> None:
        """Wait for the device and read its metrics. Nothing is evaluated or saved without this check."""
        steps, self._tickets = self.engine.read(self._tickets), []
        if steps and steps[-1].first_bad_step:
            raise self._not_finite("The loss or its gradient", steps[-1].first_bad_step)
        self.has_begun |= bool(steps)
        self._has_updated |= any(math.isfinite(step.grad_norm) for step in steps)
        if steps and self.step == self.schedule.total == self._read + len(steps) and not self._has_updated:
            raise self._not_finite("Every step was skipped: the gradient", self.step)
        self._read += len(steps)
        self._timed += steps
        for name, value in (entry for step in steps for entry in ({"loss": step.loss} | step.others).items()):
            self.unlogged.setdefault(name, []).append(value)

    def _evaluate(self) -> dict[str, float]:
        if self.eval_data is None:
            return {}
        self._catch_up()
        started = time.monotonic()
        with self.log.paused():
            self.owes_evaluation = True
            figures = figures_of(self.engine, self.source, self.eval_data, self.hooks, self.step)
            self.owes_evaluation = False
            self.samples.take(self.step)
            if not math.isfinite(figures.get("eval_loss", 0)):
                raise self._not_finite("The evaluation loss", self.step)
            figures = self.log.log_evaluation(self.step, figures)
        self._eval_seconds = time.monotonic() - started
        return figures

    def _try_criterion(self, figures: dict[str, float] | None) -> None:
        criterion = self.engine.config.criterion
        if figures is None and self.eval_data:
            say(f"Evaluating once before training, to see that {criterion.name} is logged.")
            with self.log.paused():
                figures = figures_of(self.engine, self.source, self.eval_data, self.hooks, 0)
                figures |= {} if criterion.key_in(figures) else added_on_trial(self.engine, self.hooks, figures)
        if figures and not criterion.key_in(figures):
            raise criterion.refusal(figures)

    def _is_dropped(self) -> bool:
        return bool(
            self.step < self.schedule.total and self.is_behind and self.is_behind(self.log.history, self.schedule.total)
        )

    def _not_finite(self, what: str, step: int) -> Diverged:
        self.saver.wait()
        remedy = "Lower learning_rate, add warmup_steps or use a wider dtype. At step 1, check the model's weights."
        if self.engine.backend.dtype == torch.float16:
            remedy = "This model overflows float16. Set dtype=float32, or take a GPU that has bfloat16."
        return Diverged(
            f"{what} is not finite at step {step}. The run has stopped, and has saved nothing from then on.\n{remedy}"
        )
