"""A run's rewards, called as TRL calls them: each once for a whole batch, with the records' columns as keywords."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from xlatune.config import RolloutConfig
from xlatune.config.functions import Function
from xlatune.config.values import shown
from xlatune.data.prompt_sets import Prompts
from xlatune.errors import UserError, did_you_mean
from xlatune.metrics.log import STEP_KEYS
from xlatune.rollouts.reward_models import ModelReward
from xlatune.rollouts.reward_sources import ExactMatch, of_environments
from xlatune.rollouts.rollout import Rollout
from xlatune.rollouts.user_code import Outcome, TimedOut, outcomes_of
from xlatune.utils.console import warn

EXACT_MATCH = "exact_match"
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_PASSED = ("prompt", "completion")
_CHECKED_RECORDS = 1000
_ALONE_SECONDS = 10  # for one answer, while the one that hangs is sought


class Reward(NamedTuple):
    name: str
    function: Callable[..., Any]
    reference_as: str | None = None  # the keyword under which it gets each record's right answer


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
        self._limit, environments = config.reward_timeout, sets[0].encoder.toolbox.environments
        self._columns = sorted({name for one in sets for name in one.columns} - {*_NOT_PASSED, *_GIVEN})
        self._has_environments = bool(environments)
        given = dict(enumerate(tokenizers))
        found = [self._of(one, config, given.get(number)) for number, one in enumerate(config.reward_funcs or ())]
        if config.answer_pattern:
            found.append(self._of_pattern(config.answer_pattern, sets))
        kinds = dict.fromkeys(type(one) for one in environments.values() if hasattr(one, "get_reward"))
        self.weights = np.array([*(config.reward_weights or [1.0] * len(found)), *[1.0] * len(kinds)])
        found += [Reward(kind.__name__, of_environments(kind)) for kind in kinds]
        if not found:
            raise UserError(
                "There is no reward. Give --reward_funcs FILE.py:function. Or, to reward answers whose last number "
                "is the record's: --answer_pattern '(-?\\d[\\d,]*\\.?\\d*)'"
            )
        names = [one.name for one in found]
        self.names = [name + f"_{names[: at + 1].count(name)}" * (name in names[:at]) for at, name in enumerate(names)]
        self._rewards, self._has_warned = found, False
        for reward in found:
            self._check_signature(reward)

    def _of(self, given: Function, config: RolloutConfig, tokenizer: Any) -> Reward:
        function = str(given) if given.is_model else given.load()
        if isinstance(function, str | nn.Module):
            return Reward(given.name, ModelReward(function, tokenizer, config))
        if not given.isidentifier():
            return Reward(given.name, function)
        if given.startswith("get_"):  # it makes one, here for this run's lengths
            most = config.max_completion_length
            lengths = {"max_len": most, "max_completion_len": most, "soft_punish_cache": max(1, most // 5)}
            function = function(**{k: v for k, v in lengths.items() if k in inspect.signature(function).parameters})
        try:
            function(completions=[], completion_ids=[], solution=[])
        except ImportError as error:
            raise UserError(str(error)) from None
        lacks = "solution" in inspect.signature(function).parameters and "solution" not in self._columns
        return Reward(function.__name__, function, "solution" if lacks else None)

    def _of_pattern(self, pattern: str, sets: Sequence[Prompts]) -> Reward:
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
        return Reward(EXACT_MATCH, lambda completions, references, **_: match(completions, references), "references")

    def _check_signature(self, reward: Reward) -> None:
        names = [
            *_GIVEN,
            *self._columns,
            *filter(None, [reward.reference_as]),
            *["environments"] * self._has_environments,
        ]
        try:
            signature = inspect.signature(reward.function)
        except ValueError:  # a function in C tells none
            return
        required = [k for k, p in signature.parameters.items() if p.default is p.empty and "*" not in str(p)[:1]]
        if missing := [name for name in required if name not in names]:
            raise UserError(
                f"The reward {reward.name} takes {missing[0]}, and the data has no such column to give it. "
                f"A reward is given {', '.join(names)}."
                f"{did_you_mean(missing[0], names)}"
            )
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise UserError(f"The reward {reward.name} {error}. Give it **kwargs.") from None

    @property
    def models(self) -> list[ModelReward]:
        return [reward.function for reward in self._rewards if isinstance(reward.function, ModelReward)]

    def score(self, rollouts: Sequence[Rollout], state: Any) -> Scores:
        """In the first process."""
        metrics: dict[str, list[float]] = {}
        extra: dict[str, list[Any]] = {}

        def log_metric(name: str, value: float) -> None:
            if name in STEP_KEYS or name.startswith("eval_"):
                raise ValueError(f"the log has a use of its own for the name {name}")
            metrics.setdefault(name, []).extend(filter(math.isfinite, [float(value)]))

        logs = {"log_metric": log_metric, "log_extra": lambda name, values: extra.setdefault(name, []).extend(values)}
        outcomes = outcomes_of([self._call(one, rollouts, state, logs) for one in self._rewards], self._limit)
        for reward, name, outcome in zip(self._rewards, self.names, outcomes, strict=True):
            if outcome.error:
                culprit = self._culprit(reward, outcome, rollouts, state)
                raise UserError(f"The reward {name} {outcome.failure(self._limit)}, for {culprit}.")
        columns = [_checked(name, outcome.value, rollouts) for name, outcome in zip(self.names, outcomes, strict=True)]
        rewards = list(map(list, zip(*columns, strict=True)))
        unscored = [one for one, own in zip(rollouts, rewards, strict=True) if all(value is None for value in own)]
        if unscored and not self._has_warned:
            self._has_warned = True
            warn(f"Every reward is None for {unscored[0].place}. Such an answer gets the advantage 0.")
        means = {name: sum(values) / len(values) for name, values in metrics.items() if values}
        kept = {name: list(map(_as_json, values)) for name, values in extra.items() if len(values) == len(rollouts)}
        elsewhere = (one.function.seconds if isinstance(one.function, ModelReward) else 0 for one in self._rewards)
        return Scores(rewards, [one.seconds + more for one, more in zip(outcomes, elsewhere, strict=True)], means, kept)

    def _call(self, reward: Reward, rollouts: Sequence[Rollout], state: Any, logs: dict[str, Any]) -> partial[Any]:
        given: dict[str, Any] = {name: [one.record.columns.get(name) for one in rollouts] for name in self._columns}
        given["prompts"], given["completions"] = [r.record.prompt for r in rollouts], [r.completion for r in rollouts]
        given |= {"completion_ids": [list(one.answer) for one in rollouts], "trainer_state": state, **logs}
        if reward.reference_as:
            references = [one.record.reference for one in rollouts]
            given[reward.reference_as] = list(map(str, references)) if reward.reference_as == "solution" else references
        if self._has_environments:
            given["environments"] = [one.environment for one in rollouts]
        return partial(reward.function, **given)

    def _culprit(self, reward: Reward, failed: Outcome, rollouts: Sequence[Rollout], state: Any) -> str:
        """The first answer on which it fails alike when it is given no other."""
        logs = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
        deadline, hangs = time.monotonic() + self._limit, isinstance(failed.error, TimedOut)
        for rollout in rollouts:
            limit = min(self._limit, _ALONE_SECONDS) if hangs else self._limit
            if type(outcomes_of([self._call(reward, [rollout], state, logs)], limit)[0].error) is type(failed.error):
                return str(rollout)
            if time.monotonic() > deadline:
                break
        return _batch(rollouts)


def _batch(rollouts: Sequence[Rollout]) -> str:
    places = list(dict.fromkeys(one.place for one in rollouts))
    return f"the batch of {'; '.join(places[:3])}" + f"; and {len(places) - 3} more" * (len(places) > 3)


def _checked(name: str, returned: Any, rollouts: Sequence[Rollout]) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(rollouts):
        what = f"{len(values)} rewards" if isinstance(values, list | tuple) else shown(values)
        raise UserError(
            f"The reward {name} returned {what} for the {len(rollouts)} answers in {_batch(rollouts)}. "
            "It must return a list with one for each."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value, rollout in zip(values, rollouts, strict=True):
        if value is not None and not (isinstance(value, Real) and abs(value) < 1e30):  # type: ignore[operator]
            raise UserError(
                f"The reward {name} gave {shown(value)} for {rollout}. It must give a finite number, or None where "
                "it does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _as_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
