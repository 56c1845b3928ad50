"""The logged figure by which the best step of a run, and the best trial of a sweep, is chosen."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xlatune.errors import UserError, did_you_mean

OF_ANSWERS = ("exact_match", "stopped", "tool_calls_parsed", "tool_calls_matched")
_ERRORS = re.compile(r"(loss|(^|[_/])(r?mse|mae|perplexity|ppl|errors?|error_rate|[wc]er|kl|distance))$", re.I)
_IN_EVERY_EVALUATION = ("eval_loss", "eval_reward")


def is_an_error(name: str) -> bool:
    """Whether less of it is better, as far as its name tells."""
    return bool(_ERRORS.search(name))


class Criterion(NamedTuple):
    name: str  # without eval_
    sign: int  # the figure times this is lowest at the best step

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Criterion":
        """Of a config's, or of a stored run's."""
        name = settings.get("metric_for_best_model") or ("reward" if "num_generations" in settings else "loss")
        is_greater = settings.get("greater_is_better")
        is_greater = not is_an_error(name) if is_greater is None else is_greater
        return cls(name.removeprefix("eval_"), -1 if is_greater else 1)

    @property
    def is_usual(self) -> bool:
        return f"eval_{self.name}" in _IN_EVERY_EVALUATION

    @property
    def words(self) -> str:
        return f"the {'lowest' if self.sign > 0 else 'highest'} evaluation {self.name}"

    def key_in(self, names: Iterable[str]) -> str | None:
        """A callback may log it with no prefix, and a reward goes by its function's name."""
        known = set(names)
        return next(
            filter(known.__contains__, (f"eval_{self.name}", self.name, f"eval_rewards/{self.name}/mean")), None
        )

    def figure_in(self, figures: Mapping[str, Any]) -> float | None:
        value = figures.get(self.key_in(figures) or "")
        return value if value is not None and math.isfinite(value) else None

    def curve(self, history: Sequence[Mapping[str, Any]]) -> dict[int, float | None]:
        """By the step of each evaluation. What a callback adds to one has a line of its own."""
        found: dict[int, dict[str, Any]] = {line["step"]: {} for line in history if line.keys() & _IN_EVERY_EVALUATION}
        for line in history:
            if line["step"] in found and "learning_rate" not in line:
                found[line["step"]] |= line
        return {step: self.figure_in(figures) for step, figures in found.items()}

    def refusal(self, names: Iterable[str]) -> UserError:
        known = [name.removeprefix("eval_") for name in names if name not in ("step", "epoch")]
        return UserError(
            f"metric_for_best_model is {self.name}, and no evaluation of this run logs that."
            f"{did_you_mean(self.name, known)} It logs {', '.join(known)}."
        )
