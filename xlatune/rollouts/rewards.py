"""A run's rewards: the user's functions, reward models, a final answer's match and environments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from xlatune.config import RolloutConfig
from xlatune.config.functions import Function
from xlatune.data.prompt_sets import Prompts
from xlatune.errors import UserError
from xlatune.grading.exact_match import ExactMatch
from xlatune.grading.functions import Functions, Scorer, loaded
from xlatune.grading.rollout import Rollout
from xlatune.metrics.log import STEP_KEYS
from xlatune.rollouts.environments import of_environments
from xlatune.rollouts.reward_models import ModelReward
from xlatune.utils.console import warn

EXACT_MATCH = "exact_match"
_CHECKED_RECORDS = 1000


class Scores(NamedTuple):
    """As JSON, for the other processes."""

    rewards: list[list[float | None]]  # for each answer, by function
    seconds: list[float]
    metrics: dict[str, float]  # that the functions logged, and those of tools
    extra: dict[str, list[Any]]  # columns that they logged


class Rewards:
    def __init__(self, config: RolloutConfig, sets: Sequence[Prompts], tokenizers: Sequence[Any] = ()) -> None:
        """What can be checked is checked now, before any weights are loaded. `tokenizers` are for reward models."""
        config.check_reward_weights()
        environments = sets[0].encoder.toolbox.environments
        self._columns = {name for one in sets for name in one.columns}
        given = dict(enumerate(tokenizers))
        found = [self._of(one, config, given.get(number)) for number, one in enumerate(config.reward_funcs or ())]
        if config.answer_pattern:
            found.append(self._of_pattern(config.answer_pattern, sets))
        kinds = dict.fromkeys(type(one) for one in environments.values() if hasattr(one, "get_reward"))
        self.weights = np.array([*(config.reward_weights or [1.0] * len(found)), *[1.0] * len(kinds)])
        found += [Scorer(kind.__name__, of_environments(kind)) for kind in kinds]
        if not found:
            raise UserError(
                "There is no reward. Give --reward_funcs FILE.py:function. Or, to reward answers whose last number "
                "is the record's: --answer_pattern '(-?\\d[\\d,]*\\.?\\d*)'"
            )
        self._functions = Functions("reward", found, self._columns, config.reward_timeout, bool(environments))
        self.names, self._has_warned = self._functions.names, False

    def _of(self, given: Function, config: RolloutConfig, tokenizer: Any) -> Scorer:
        function = str(given) if given.is_model else given.load()
        if isinstance(function, str | nn.Module):
            return Scorer(given.name, ModelReward(function, tokenizer, config))
        return loaded(given, self._columns, config.max_completion_length)

    def _of_pattern(self, pattern: str, sets: Sequence[Prompts]) -> Scorer:
        match = ExactMatch(pattern)
        for prompts in sets:
            examples = prompts.examples.where(np.arange(min(len(prompts), _CHECKED_RECORDS)))
            stored = (
                examples.corpora[n].record(at)
                for n, at in zip(examples.table["corpus"], examples.records(), strict=True)
            )
            references = [prompts.encoder.read(record).reference for record in stored]
            if all(reference is None for reference in references):
                raise UserError(
                    f"answer_pattern needs each record's answer, and none of {', '.join(prompts.columns)} is known to "
                    "hold it. Name the column with dataset_completion_field."
                )
            if missed := [reference for reference in references if match.wanted(reference) is None]:
                lead = f"answer_pattern finds no answer in {len(missed):,} of the first {len(references):,} records"
                if len(missed) == len(references):
                    raise UserError(f"{lead}. One ends in {str(missed[0])[-80:]!r}.")
                warn(f"{lead}, so it does not reward those.")
        return Scorer(EXACT_MATCH, lambda completions, references, **_: match(completions, references), ("references",))

    @property
    def models(self) -> list[ModelReward]:
        return [one.function for one in self._functions.scorers if isinstance(one.function, ModelReward)]

    def score(self, rollouts: Sequence[Rollout], state: Any) -> Scores:
        """In the first process."""
        metrics: dict[str, list[float]] = {}
        extra: dict[str, list[Any]] = {}

        def log_metric(name: str, value: float) -> None:
            if name in STEP_KEYS or name.startswith("eval_"):
                raise ValueError(f"the log has a use of its own for the name {name}")
            metrics.setdefault(name, []).extend(filter(math.isfinite, [float(value)]))

        logs = {"log_metric": log_metric, "log_extra": lambda name, values: extra.setdefault(name, []).extend(values)}
        rewards, seconds = self._functions.score(rollouts, state, logs)
        unscored = [one for one, own in zip(rollouts, rewards, strict=True) if all(value is None for value in own)]
        if unscored and not self._has_warned:
            self._has_warned = True
            warn(f"Every reward is None for {unscored[0].place}. Such an answer gets the advantage 0.")
        means = {name: sum(values) / len(values) for name, values in metrics.items() if values}
        kept = {name: list(map(_as_json, values)) for name, values in extra.items() if len(values) == len(rollouts)}
        elsewhere = (s.function.seconds if isinstance(s.function, ModelReward) else 0 for s in self._functions.scorers)
        return Scores(rewards, [own + more for own, more in zip(seconds, elsewhere, strict=True)], means, kept)


def _as_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
