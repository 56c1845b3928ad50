"""What happens at which step. Steps count from 1."""

import math
from collections.abc import Callable

import torch
from transformers.optimization import get_scheduler

from xlatune.config import RunConfig
from xlatune.errors import UserError, first_line

_FEW_STEPS, _ENOUGH_STEPS = 15, 30


class Schedule:
    def __init__(self, config: RunConfig, steps_per_epoch: int, total: int | None = None) -> None:
        """`total` is the length that the run was begun with, which corrected data must not change."""
        self.steps_per_epoch = steps_per_epoch
        asked = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * steps_per_epoch)
        self.total = total or asked
        self._peak = config.peak_learning_rate
        self._factor = self._curve(config)
        self._log_every = self._steps(config.logging_steps)
        eval_strategy = config.eval_strategy or ("steps" if config.eval_steps else "no")
        self._eval_every = self._interval(eval_strategy, config.eval_steps or config.logging_steps)
        strategy = config.save_strategy
        self._save_every = None if strategy == "no" else self._interval(strategy, config.save_steps)
        self.save_seconds = 60 * (config.save_minutes or (30 if self._save_every else math.inf))

    def learning_rate(self, step: int) -> float:
        return self._peak * self._factor(step - 1)

    def logs(self, step: int) -> bool:
        return step % self._log_every == 0 or step == self.total

    def evaluates(self, step: int) -> bool:
        return step % self._eval_every == 0 or step == self.total

    def saves(self, step: int) -> bool:
        return self._save_every is not None and (step % self._save_every == 0 or step == self.total)

    def count_saves(self, done: int) -> int:
        """Of those that go by steps, after step `done`."""
        return math.ceil(self.total / self._save_every) - done // self._save_every if self._save_every else 0

    def _steps(self, count_or_share: float) -> int:
        return int(count_or_share) if count_or_share >= 1 else math.ceil(count_or_share * self.total)

    def _interval(self, strategy: str, steps: float) -> int:
        return {"epoch": self.steps_per_epoch, "steps": self._steps(steps)}.get(strategy, self.total)

    def _curve(self, config: RunConfig) -> Callable[[int], float]:
        # transformers defines its schedules on an optimizer, so it gets one that is never stepped.
        holder = torch.optim.SGD([torch.zeros(1)], lr=self._peak or 1.0)
        kind, arguments = config.lr_scheduler_type, config.lr_scheduler_kwargs
        if arguments and kind.startswith("constant"):
            raise UserError(f"lr_scheduler_kwargs would have no effect: the {kind} schedule takes none.")
        try:
            scheduler = get_scheduler(kind, holder, self._steps(config.warmup_steps), self.total, arguments)
            curve: Callable[[int], float] = scheduler.lr_lambdas[0]
            curve(self.total - 1)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(
                f"The {kind} schedule refuses lr_scheduler_kwargs={arguments}: {first_line(error)}"
            ) from None
        return curve


def few_steps(config: RunConfig, examples: int, devices: int, total: int) -> str | None:
    """Advice, if the defaults give a small set too few steps. `devices` compute different sequences."""
    if config.max_steps > 0 or total >= _FEW_STEPS:
        return None
    size = max(1, min(config.per_device_train_batch_size, examples // (devices * _ENOUGH_STEPS // 3)))
    each = math.ceil(examples / (devices * size))
    epochs = max(config.num_train_epochs, math.ceil(_ENOUGH_STEPS / each))
    settings = {"packing": False, "per_device_train_batch_size": size, "gradient_accumulation_steps": 1}
    changes: dict[str, object] = {name: value for name, value in settings.items() if value != getattr(config, name)}
    changes |= {"num_train_epochs": f"{epochs:g}"} if epochs != config.num_train_epochs else {}
    flags = " ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())
    more = math.ceil(epochs * each)
    return f"The run has {total} step(s) in all, which teaches a model little. With {flags} it would have {more}."
