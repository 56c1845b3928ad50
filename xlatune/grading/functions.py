"""Rewards and metrics, called as TRL calls rewards: each once for a batch, with the records' columns as keywords."""

import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from xlatune.config.functions import Function
from xlatune.config.values import shown
from xlatune.errors import UserError, did_you_mean
from xlatune.grading.rollout import Rollout
from xlatune.grading.user_code import Outcome, TimedOut, outcomes_of

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_PASSED = ("prompt", "completion")
_ALONE_SECONDS = 10  # for one answer, while the one that hangs is sought
_NO_LOGS = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)


class Scorer(NamedTuple):
    name: str
    function: Callable[..., Any]
    references_as: tuple[str, ...] = ()  # the keywords under which it gets each record's right answer


def loaded(given: Function, columns: Iterable[str], most_tokens: int) -> Scorer:
    """`most_tokens` are those of an answer."""
    function = given.load()
    if not given.isidentifier():
        return Scorer(given.name, function)
    if given.startswith("get_"):  # one of trl's that makes a function, here for this run's lengths
        lengths = dict.fromkeys(("max_len", "max_completion_len"), most_tokens)
        lengths["soft_punish_cache"] = max(1, most_tokens // 5)
        function = function(**{k: v for k, v in lengths.items() if k in inspect.signature(function).parameters})
    try:
        function(completions=[], completion_ids=[], solution=[])
    except ImportError as error:
        raise UserError(str(error)) from None
    lacks = "solution" in inspect.signature(function).parameters and "solution" not in columns
    return Scorer(function.__name__, function, ("solution",) * lacks)


class Functions:
    """`kind` is what messages call them. Their signatures are checked at once."""

    def __init__(
        self, kind: str, scorers: Sequence[Scorer], columns: Iterable[str], limit: float, has_environments: bool = False
    ) -> None:
        self._kind, self.scorers, self._limit, self._has_environments = kind, scorers, limit, has_environments
        self._columns, names = sorted({*columns} - {*_NOT_PASSED, *_GIVEN}), [one.name for one in scorers]
        self.names = [name + f"_{names[: at + 1].count(name)}" * (name in names[:at]) for at, name in enumerate(names)]
        for scorer in scorers:
            self._check_signature(scorer)

    def _check_signature(self, scorer: Scorer) -> None:
        names = [*_GIVEN, *self._columns, *scorer.references_as, *["environments"] * self._has_environments]
        try:
            signature = inspect.signature(scorer.function)
        except ValueError:  # a function in C tells none
            return
        required = [k for k, p in signature.parameters.items() if p.default is p.empty and "*" not in str(p)[:1]]
        if missing := [name for name in required if name not in names]:
            raise UserError(
                f"The {self._kind} {scorer.name} takes {missing[0]}, and the data has no such column to give it. "
                f"A {self._kind} is given {', '.join(names)}.{did_you_mean(missing[0], names)}"
            )
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise UserError(f"The {self._kind} {scorer.name} {error}. Give it **kwargs.") from None

    def score(
        self, rollouts: Sequence[Rollout], state: Any, logs: dict[str, Any] = _NO_LOGS
    ) -> tuple[list[list[float | None]], list[float]]:
        """Each answer's score by each function, and the seconds that each function took."""
        outcomes = outcomes_of([self._call(one, rollouts, state, logs) for one in self.scorers], self._limit)
        for scorer, name, outcome in zip(self.scorers, self.names, outcomes, strict=True):
            if outcome.error:
                culprit = self._culprit(scorer, outcome, rollouts, state)
                raise UserError(f"The {self._kind} {name} {outcome.failure(self._limit)}, for {culprit}.")
        columns = [self._checked(name, one.value, rollouts) for name, one in zip(self.names, outcomes, strict=True)]
        return [[own[at] for own in columns] for at in range(len(rollouts))], [one.seconds for one in outcomes]

    def _call(self, scorer: Scorer, rollouts: Sequence[Rollout], state: Any, logs: dict[str, Any]) -> partial[Any]:
        given: dict[str, Any] = {name: [one.record.columns.get(name) for one in rollouts] for name in self._columns}
        given["prompts"], given["completions"] = [r.record.prompt for r in rollouts], [r.completion for r in rollouts]
        given |= {"completion_ids": [list(one.answer) for one in rollouts], "trainer_state": state, **logs}
        references = [one.record.reference for one in rollouts]
        given |= {
            name: list(map(str, references) if name == "solution" else references) for name in scorer.references_as
        }
        if self._has_environments:
            given["environments"] = [one.environment for one in rollouts]
        return partial(scorer.function, **given)

    def _culprit(self, scorer: Scorer, failed: Outcome, rollouts: Sequence[Rollout], state: Any) -> str:
        """The first answer on which it fails alike when it is given no other."""
        deadline, hangs = time.monotonic() + self._limit, isinstance(failed.error, TimedOut)
        for rollout in rollouts:
            limit = min(self._limit, _ALONE_SECONDS) if hangs else self._limit
            alone = outcomes_of([self._call(scorer, [rollout], state, _NO_LOGS)], limit)[0]
            if type(alone.error) is type(failed.error):
                return str(rollout)
            if time.monotonic() > deadline:
                break
        return _batch(rollouts)

    def _checked(self, name: str, returned: Any, rollouts: Sequence[Rollout]) -> list[float | None]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(rollouts):
            what = f"{len(values)} {self._kind}s" if isinstance(values, list | tuple) else shown(values)
            raise UserError(
                f"The {self._kind} {name} returned {what} for the {len(rollouts)} answers in {_batch(rollouts)}. "
                "It must return a list with one for each."
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for value, rollout in zip(values, rollouts, strict=True):
            if value is not None and not (isinstance(value, Real) and abs(value) < 1e30):  # type: ignore[operator]
                raise UserError(
                    f"The {self._kind} {name} gave {shown(value)} for {rollout}. It must give a finite number, or "
                    "None where it does not apply."
                )
        return [None if value is None else float(value) for value in values]


def _batch(rollouts: Sequence[Rollout]) -> str:
    places = list(dict.fromkeys(one.place for one in rollouts))
    return f"the batch of {'; '.join(places[:3])}" + f"; and {len(places) - 3} more" * (len(places) > 3)


# What an evaluation's line, evaluation.json or answers.jsonl has under that name.
_TAKEN: tuple[str, ...] = (
    "loss",
    "mean_token_accuracy",
    "stopped",
    "answer",
    "final_answer",
    "answers",
    "examples",
    "tool_calls",
)
_TAKEN += ("step", "sets", "difference", "seen_in_training", "metric_funcs", "name", "chosen_is_likelier", "kl")


def metrics(
    given: Sequence[Function], columns: Iterable[str], most_tokens: int, limit: float, has_environments: bool = False
) -> Functions:
    """A record's right answer is the column reference, unless the data has one of that name."""
    columns, scorers = set(columns), []
    for one in given:
        if one.is_model:
            raise UserError(f"metric_funcs takes functions, and {one} would be a model. Give FILE.py:function.")
        if (scorer := loaded(one, columns, most_tokens)).name in _TAKEN:
            raise UserError(f"An evaluation has a use of its own for the name {scorer.name}. Rename that metric.")
        reference = ("reference",) * ("reference" not in columns)
        scorers.append(scorer._replace(references_as=scorer.references_as + reference))
    return Functions("metric", scorers, columns, limit, has_environments)
