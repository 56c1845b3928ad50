"""What a sweep's trials are judged by, and which of them are clearly behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from xlatune.config import DistillationConfig, DPOConfig, RolloutConfig, RunConfig, ScoringConfig
from xlatune.config.criterion import Criterion
from xlatune.errors import UserError
from xlatune.utils.console import say

History = Sequence[Mapping[str, Any]]
_OF_PREFERENCE_LOSS = {"beta", "loss_type", "loss_weights", "label_smoothing", "simpo_gamma"}
_OF_PREFERENCE_LOSS |= {"desirable_weight", "undesirable_weight"}
_OF_DIVERGENCE = {"beta", "temperature", "label_loss_weight"}
# They change what the usual figure is taken over, or its scale.
_OF_TOKENS = {"model_name_or_path", "assistant_only_loss", "completion_only_loss", "chat_template_path"}
_OF_TOKENS |= {"chat_template", "max_length"}
_OF_THE_SCALE: list[tuple[type[RunConfig], set[str]]] = [
    (RolloutConfig, {"reward_funcs", "reward_weights"}),
    (ScoringConfig, {"class_weights", "center_rewards_coefficient"}),
    (DistillationConfig, _OF_TOKENS - {"model_name_or_path"}),
    (RunConfig, _OF_TOKENS),
]
_OF_TEACHING, _BY_A_TEACHER = {"lmbda", "teacher_model_name_or_path"}, ("loss", "kl", "divergence")
_OF_EVERY_SET, _OF_THE_SPLIT = {"max_examples", "dataset_filter"}, {"dataset_name", "dataset_fractions"}
_LEAST_SHARE, _CLEAR_GAP, _IN_A_ROW = 1 / 3, 1 / 4, 2


def criterion_for(config: RunConfig, swept: set[str]) -> Criterion:
    """The run's own, unless its scale differs between the trials. With no figure that they share, it refuses."""
    if not config.eval_dataset_name and (names := swept & (_OF_THE_SPLIT | _OF_EVERY_SET)):
        raise UserError(
            f"{min(names)} also decides what the trials are judged on, so none could be called the winner. "
            "Give them all one eval_dataset_name."
        )
    criterion = config.criterion
    if criterion.name in _BY_A_TEACHER and (names := swept & _OF_TEACHING):
        raise UserError(
            f"{min(names)} changes what the {criterion.name} measures, so it cannot rank these trials. Judge their "
            "answers: set metric_for_best_model to exact_match, with an answer_pattern, or to one of metric_funcs."
        )
    if criterion.is_usual and isinstance(config, DPOConfig) and swept & _OF_PREFERENCE_LOSS:
        say("The trials' losses have different scales, so they are ranked by rewards/accuracies.")
        criterion = Criterion("rewards/accuracies", -1)
    if criterion.is_usual and isinstance(config, DistillationConfig) and swept & _OF_DIVERGENCE:
        say("The trials' losses have different scales, so they are ranked by kl.")
        criterion = Criterion("kl", 1)
    of_the_scale = _OF_EVERY_SET | next(own for kind, own in _OF_THE_SCALE if isinstance(config, kind))
    if not config.metric_for_best_model and (names := swept & of_the_scale):
        raise UserError(
            f"{min(names)} can change what the {criterion.name} measures, and so which trial wins. Name a "
            f"metric_for_best_model that it leaves alone, such as {'accuracy' if config.has_head else 'exact_match'}. "
            f"To go by the {criterion.name} all the same, name that."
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
