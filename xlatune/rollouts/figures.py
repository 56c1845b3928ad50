"""What is logged of some scored rollouts, under TRL's names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlatune.grading.rollout import Rollout
from xlatune.objectives.advantages import deviation, mean, total
from xlatune.rollouts.rewards import Scores


@dataclass(frozen=True)
class Scored:
    """Each array has the groups first, and their answers second."""

    names: Sequence[str]
    weights: np.ndarray
    rewards: np.ndarray  # with the functions last. NaN where one does not apply
    lengths: np.ndarray  # in drawn tokens
    entropies: np.ndarray  # summed over those
    has_stopped: np.ndarray
    logged: list[dict[str, float]] = field(default_factory=list)  # by each call of the rewards
    marks: dict[str, np.ndarray] = field(default_factory=dict)  # by the user's metrics. NaN where one does not apply

    @classmethod
    def of(
        cls, names: Sequence[str], weights: np.ndarray, rollouts: Sequence[Rollout], scores: Scores, count: int
    ) -> "Scored":
        rewards = np.array(scores.rewards, float).reshape(-1, count, len(names))
        each = [(sum(one.drawn), sum(one.answer.entropies), one.has_stopped) for one in rollouts]
        lengths, entropies, has_stopped = (np.array(own).reshape(-1, count) for own in zip(*each, strict=True))
        return cls(names, weights, rewards, lengths, entropies, has_stopped, [scores.metrics])

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        arrays: Any = (np.concatenate([vars(one)[name] for one in parts]) for name in _ARRAYS)
        marks = {name: np.concatenate([one.marks[name] for one in parts]) for name in parts[0].marks}
        logged = [own for one in parts for own in one.logged]
        return cls(parts[0].names, parts[0].weights, *arrays, logged, marks)  # type: ignore[call-arg]

    @classmethod
    def made_up(cls, names: Sequence[str]) -> "Scored":
        """One that has every figure."""
        ones = np.ones((1, 2))
        return cls(names, np.ones(len(names)), np.ones((1, 2, len(names))), ones, ones, ones > 0)

    @property
    def totals(self) -> np.ndarray:
        return total(self.rewards, self.weights)

    @property
    def equal_share(self) -> float:
        """Of the groups, those whose answers all have one reward."""
        return float((deviation(self.totals, 1) == 0).mean())

    @property
    def cut_share(self) -> float:
        return float(1 - self.has_stopped.mean())

    def figures(self) -> dict[str, float]:
        found: dict[str, Any] = {"reward": mean(self.totals), "reward_std": deviation(self.totals)}
        for number, name in enumerate(self.names):
            if not np.isnan(own := self.rewards[..., number]).all():
                found |= {f"rewards/{name}/mean": mean(own), f"rewards/{name}/std": deviation(own)}
        found["frac_reward_zero_std"] = self.equal_share
        ended = self.lengths[self.has_stopped] if self.has_stopped.any() else np.zeros(1)
        for kind, lengths in (("length", self.lengths), ("terminated_length", ended)):
            found |= {f"completions/{how}_{kind}": getattr(lengths, how)() for how in ("mean", "min", "max")}
        found |= {"completions/clipped_ratio": self.cut_share, "entropy": self.entropies.sum() / self.lengths.sum()}
        found |= {name: mean(own) for name, own in self.marks.items()}
        for name in dict.fromkeys(name for own in self.logged for name in own):
            found.setdefault(name, np.mean([own[name] for own in self.logged if name in own]))
        return {name: float(np.ravel(value)[0]) for name, value in found.items() if not np.isnan(value)}


OF_TOOLS = "tools/call_frequency", "tools/failure_frequency"
_ARRAYS = ("rewards", "lengths", "entropies", "has_stopped")


def tool_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """In the first process."""
    calls, failures = sum(one.tool_calls for one in rollouts), sum(one.tool_failures for one in rollouts)
    return dict(zip(OF_TOOLS, (calls / len(rollouts), failures / max(calls, 1)), strict=True))
