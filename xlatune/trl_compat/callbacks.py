"""transformers' TrainerCallbacks, told of the loop's events."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from xlatune.config.refusals import refuse
from xlatune.errors import UserError
from xlatune.metrics.hooks import Followed, Hook, Line
from xlatune.objectives.contract import Criterion
from xlatune.training.engine import Engine
from xlatune.trl_compat.model_sync.loaded import bare
from xlatune.trl_compat.running import Absent, RunningModel
from xlatune.utils.patching import replaced

# They fall inside one compiled step.
_NEVER = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")
_FLAGS = {"log": "should_log", "evaluate": "should_evaluate", "save": "should_save", "end": "should_training_stop"}


class _Arguments:
    """Our settings, and transformers' defaults for the rest."""

    def __init__(self, config: Any, judged_by: Criterion) -> None:
        vars(self).update(vars(config))
        self.metric_for_best_model, self.greater_is_better = judged_by.metric, judged_by.sign < 0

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
        self._model, self._judged_by = RunningModel(engine), engine.objective.judged_by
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
        if not isinstance(self._args, TrainingArguments):
            self._args = _Arguments(config, self._judged_by)
        elif self._args.output_dir != config.output_dir:  # a callback looks there for the checkpoints
            self._args = copy.copy(self._args)
            self._args.output_dir = config.output_dir
        state, self.steps_per_epoch = self._state, schedule.steps_per_epoch
        state.max_steps, state.num_train_epochs = schedule.total, math.ceil(schedule.total / self.steps_per_epoch)
        state.global_step, state.epoch, state.log_history = done, done / self.steps_per_epoch, list(history)
        state.is_world_process_zero = state.is_local_process_zero = backend.process_group.is_first
        name, sign, _ = self._judged_by
        state.best_metric = min((line[name] for line in history if name in line), key=lambda v: sign * v, default=None)
        self._in_epoch = False
        held, self._held = self._held, []
        with ExitStack() as self._redirections:
            for model in held:
                self.redirect(model)
            self._tell("on_init_end")
            self._tell("on_train_begin")
            yield
            if self._in_epoch:
                self._tell("on_epoch_end")
            self._tell("on_train_end")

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
        line = with_epoch(line, self.steps_per_epoch)
        state, logs = self._state, {name: value for name, value in line.items() if name != "step"}
        state.log_history.append(line)
        self._tell("on_log", logs=logs)
        name, sign, _ = self._judged_by
        if name in line:
            self._tell("on_evaluate", metrics=logs)  # before the best is brought up to date, as early stopping expects
            if state.best_metric is None or sign * line[name] < sign * state.best_metric:
                state.best_metric, state.best_global_step = line[name], line["step"]

    def saved(self, step: int) -> None:
        self._tell("on_save")

    def requests(self, what: str) -> bool:
        wished = getattr(self._control, _FLAGS[what])
        setattr(self._control, _FLAGS[what], False)
        return wished
