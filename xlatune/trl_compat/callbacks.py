"""transformers' TrainerCallbacks, told of the loop's events."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from xlatune.config import RunConfig
from xlatune.config.refusals import refuse
from xlatune.errors import UserError
from xlatune.metrics.hooks import Followed, Hook, Line
from xlatune.metrics.log import STEP_KEYS
from xlatune.training.engine import Engine
from xlatune.trl_compat.model_sync.loaded import bare
from xlatune.trl_compat.running import Absent, RunningModel
from xlatune.utils.console import warn
from xlatune.utils.patching import replaced

# They fall inside one compiled step.
_NEVER = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")
_SILENT = (EarlyStoppingCallback, PrinterCallback, ProgressCallback)  # they log nothing
_FLAGS = {"log": "should_log", "evaluate": "should_evaluate", "save": "should_save", "end": "should_training_stop"}


class _Arguments:
    """Our settings, and transformers' defaults for the rest."""

    def __init__(self, config: RunConfig) -> None:
        vars(self).update(vars(config))
        self.metric_for_best_model, self.greater_is_better = f"eval_{config.criterion.name}", config.criterion.sign < 0

    def __getattr__(self, name: str) -> Any:
        defaults = {entry.name: entry.default for entry in dataclasses.fields(TrainingArguments)}
        if name not in defaults:
            raise AttributeError(name)
        return defaults[name]


def checked(callback: Any) -> Any:
    callback = callback() if isinstance(callback, type) else callback
    for event in () if isinstance(callback, ProgressCallback | PrinterCallback) else _NEVER:
        if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event)):
            refuse(f"{type(callback).__name__} has {event}, an event that xlatune's step does not have.")
    return callback


def with_epoch(line: Line, steps_per_epoch: int | None) -> Line:
    """In transformers every line has one, and scripts plot by it."""
    return {"epoch": round(line["step"] / steps_per_epoch, 4)} | line if steps_per_epoch else line


class Callbacks(Hook):
    def __init__(self, callbacks: list[Any], args: Any, state: TrainerState, tokenizer: Any) -> None:
        self._callbacks, self._args, self._state, self._control = callbacks, args, state, TrainerControl()
        self.makes_requests = bool(callbacks)
        self.may_log_more = any(type(one) not in _SILENT for one in callbacks)
        self._shown: Line = {}  # the figures that the callbacks have at this moment
        self._added: dict[str, float] = {}
        self._skipped: set[str] = set()
        absent = ("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
        self._context: dict[str, Any] = {name: Absent(name) for name in absent} | {"processing_class": tokenizer}
        self.steps_per_epoch = 0  # until the run has its folder, and is about to take a step
        self._held: list[Any] = []
        self._redirections: ExitStack | None = None

    def redirect(self, model: Any) -> None:
        """A callback often uses the script's own model, whose weights are those from before the run."""
        for held in () if not hasattr(bare(model), "generate") else {model, bare(model)} - {*self._held}:
            self._held.append(held)
            if self._redirections:
                self._redirections.enter_context(replaced(held, "generate", self._model.generate))

    def setup(self, engine: Engine) -> None:
        self._model, self._criterion = RunningModel(engine), engine.config.criterion
        if not isinstance(self._args, TrainingArguments):
            self._args = _Arguments(engine.config)
        self._context["model"] = self._model
        if self._context["processing_class"] is None:
            self._context["processing_class"] = copy.deepcopy(engine.tokenizer)

    def _tell(self, event: str, **more: Any) -> None:
        for callback in self._callbacks:
            changed = getattr(callback, event)(self._args, self._state, self._control, **self._context, **more)
            self._control = changed or self._control
        if self._callbacks:
            self._model.serve_the_others()

    @contextmanager
    def following(self, run: Followed) -> Iterator[None]:
        backend, config, schedule, done, history = run
        if self._args.output_dir != config.output_dir:  # a callback looks there for the checkpoints
            self._args = copy.copy(self._args)
            self._args.output_dir = config.output_dir
        state, self.steps_per_epoch = self._state, schedule.steps_per_epoch
        state.max_steps, state.num_train_epochs = schedule.total, math.ceil(schedule.total / self.steps_per_epoch)
        state.global_step, state.epoch, state.log_history = done, done / self.steps_per_epoch, list(history)
        state.is_world_process_zero = state.is_local_process_zero = backend.process_group.is_first
        state.best_metric = state.best_global_step = None
        for step, figure in self._criterion.curve(history).items():
            self._note_best(step, figure)
        self._in_epoch = False
        with self._redirecting():
            self._tell("on_init_end")
            self._tell("on_train_begin")
            yield
            if self._in_epoch:
                self._tell("on_epoch_end")
            self._tell("on_train_end")

    @contextmanager
    def _redirecting(self) -> Iterator[None]:
        if self._redirections:
            yield
            return
        held, self._held = self._held, []
        with ExitStack() as redirections, replaced(self, "_redirections", redirections):
            for model in held:
                self.redirect(model)
            yield

    def before_step(self, step: int) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._tell("on_epoch_begin")
        self._tell("on_step_begin")

    def after_step(self, step: int) -> None:
        self._state.global_step, self._state.epoch = step, step / self.steps_per_epoch
        self._tell("on_step_end")
        if self._control.should_epoch_stop:
            raise UserError("A callback set should_epoch_stop. xlatune skips no data; set should_training_stop.")
        if step % self.steps_per_epoch == 0:
            self._in_epoch = False
            self._tell("on_epoch_end")

    def recorded(self, line: Line) -> None:
        self._state.log_history.append(line := with_epoch(line, self.steps_per_epoch))
        self._show("on_log", "logs", line)

    def after_evaluation(self, line: Line) -> None:
        self._show("on_evaluate", "metrics", with_epoch(line, self.steps_per_epoch) | self._added)
        self._note_best(line["step"], self._criterion.figure_in(line | self._added))  # after it, as in transformers

    def on_trial(self, figures: Line) -> None:
        with (
            replaced(self, "_callbacks", [one for one in self._callbacks if type(one) not in _SILENT]),
            self._redirecting(),
        ):
            self._show("on_log", "logs", figures)
            self._show("on_evaluate", "metrics", figures | self._added)
        self._control = TrainerControl()

    def _note_best(self, step: int, figure: float | None) -> None:
        state, sign = self._state, self._criterion.sign
        if figure is not None and (state.best_metric is None or sign * figure < sign * state.best_metric):
            state.best_metric, state.best_global_step = figure, step

    def _show(self, event: str, keyword: str, line: Line) -> None:
        """What a callback puts into the figures is logged too."""
        self._shown = {name: value for name, value in line.items() if name != "step"}
        self._tell(event, **{keyword: self._shown})
        shown, self._shown = self._shown, {}
        self.log({name: value for name, value in shown.items() if value is not line.get(name)})

    def log(self, figures: Mapping[str, Any]) -> None:
        """On a line of their own, before the next step."""
        for name, value in figures.items():
            if name in ("step", "epoch") or (name in self._shown and value is self._shown[name]):
                continue
            with suppress(TypeError, ValueError, RuntimeError):
                if name not in STEP_KEYS:
                    self._added[name] = float(value)
                    self._shown |= {name: float(value)} if self._shown else {}  # for the callbacks after this one
                    continue
            if name not in self._skipped:
                self._skipped.add(name)
                warn(f"A callback's {name} is not logged: the log takes numbers, under names that no step has.")

    def added(self) -> dict[str, float]:
        added, self._added = self._added, {}
        return added

    def saved(self, step: int) -> None:
        self._tell("on_save")

    def requests(self, what: str) -> bool:
        wished = getattr(self._control, _FLAGS[what])
        setattr(self._control, _FLAGS[what], False)
        return wished
