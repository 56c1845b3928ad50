"""What a sweep's trials are judged by, and which of them are clearly behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from xlatune.config import DistillationConfig, DPOConfig, RunConfig
from xlatune.config.criterion import Criterion
from xlatune.utils.console import say, warn

History = Sequence[Mapping[str, Any]]
_OF_PREFERENCE_LOSS = {"beta", "loss_type", "loss_weights", "label_smoothing", "simpo_gamma"}
_OF_PREFERENCE_LOSS |= {"desirable_weight", "undesirable_weight"}
# They change what a loss or a reward is taken over, or its scale.
_OF_THE_SCALE = {"model_name_or_path", "assistant_only_loss", "completion_only_loss", "class_weights", "reward_funcs"}
_OF_THE_SCALE |= {"reward_weights", "center_rewards_coefficient", "chat_template_path", "chat_template", "max_length"}
_OF_DIVERGENCE, _OF_TEACHING = {"beta", "temperature", "label_loss_weight"}, {"lmbda", "teacher_model_name_or_path"}
_OF_THE_SPLIT = {"seed", "dataset_name", "max_examples", "dataset_filter", "dataset_fractions"}
_LEAST_SHARE, _CLEAR_GAP, _IN_A_ROW = 1 / 3, 1 / 4, 2


def criterion_for(config: RunConfig, swept: set[str]) -> Criterion:
    """The run's own, unless that is a loss whose scale differs between the trials."""
    criterion = config.criterion
    if config.eval_fraction and (names := swept & _OF_THE_SPLIT):
        warn(
            f"{min(names)} also decides what is held out, so the trials are judged on different examples. "
            "To judge them on the same, give eval_dataset_name."
        )
    if criterion.is_usual and isinstance(config, DPOConfig) and swept & _OF_PREFERENCE_LOSS:
        say("The trials' losses have different scales, so they are ranked by rewards/accuracies.")
        return Criterion("rewards/accuracies", -1)
    is_taught = isinstance(config, DistillationConfig)
    if criterion.is_usual and is_taught and swept & _OF_DIVERGENCE:
        say("The trials' losses have different scales, so they are ranked by kl.")
        criterion = Criterion("kl", 1)
    if config.criterion.is_usual and (names := swept & (_OF_THE_SCALE | (_OF_TEACHING if is_taught else set()))):
        warn(
            f"{min(names)} can change what the {criterion.name} measures, and so the ranking. "
            "Name a metric_for_best_model that it leaves alone."
        )
    return criterion


@dataclass(frozen=True)
class Leader:
    """The best trial that has finished."""

    criterion: Criterion
    history: History
    total: int  # the steps that it was to take

    def _best_so_far(self, history: History, total: int) -> list[tuple[float, float]]:
        """At each evaluation: the share of the run, and the lowest figure times its sign."""
        curve = {step: value for step, value in self.criterion.curve(history).items() if step and value is not None}
        lowest = accumulate((self.criterion.sign * value for value in curve.values()), min)
        return [(step / total, value) for step, value in zip(curve, lowest, strict=True)]

    def is_far_ahead_of(self, history: History, total: int) -> bool:
        """At the last two evaluations, by a quarter of the way from the worse first figure to the leader's best."""
        own, other = self._best_so_far(self.history, self.total), self._best_so_far(history, total)
        if not own or len(other) < _IN_A_ROW or other[-1][0] < _LEAST_SHARE:
            return False
        gap = _CLEAR_GAP * (max(own[0][1], other[0][1]) - own[-1][1])
        if own[0][0] > other[-_IN_A_ROW][0]:
            return False
        return all(value - min(v for at, v in own if at <= share) > gap for share, value in other[-_IN_A_ROW:])
