"""What is done on a backend: see which records each model has, and measure one model on those that all have."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xlatune.backends.contract import Backend
from xlatune.classification.held_out import targets_of, texts_of
from xlatune.classification.predictions import columns_of
from xlatune.comparison.contenders import Contender
from xlatune.config import RunConfig
from xlatune.data.classification.splits import groups_of
from xlatune.data.examples import Examples
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.evaluation import classifiers, held_out
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.language_models import measured, sampled_prompts
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.published import open_pair
from xlatune.evaluation.seen import seen_in_training
from xlatune.evaluation.summary import Figure, Figures, Line
from xlatune.utils.console import silence

_SHOWN = 1000  # of a classifier's examples, those whose texts are kept


class Survey(NamedTuple):
    """A record is known by its source and its row, whatever tokens a model makes of it."""

    records: np.ndarray
    seen: np.ndarray | None  # those that it was trained on, if that is known
    task: Task | None


class Measured(NamedTuple):
    records: np.ndarray  # sorted. Each array has an entry for each
    sets: np.ndarray
    figures: Figures
    lines: list[Line]  # with a record as their example
    step: int | None
    labelled: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # a classifier's targets, groups and predictions


def survey(backend: Backend, _: RunConfig, contenders: Sequence[Contender]) -> list[Survey]:
    """No weights are loaded."""
    pairs = [open_pair(backend, backend.settings_for(c.config), c.options.adapter, True) for c in contenders]
    tasks, found = [Task.of_run(pair.trained.facts) for pair in pairs], []
    kinds = [task and (task.problem_type, task.labels, task.is_reward) for task in tasks]
    for one, kind in zip(contenders, kinds, strict=True):
        if kind != kinds[0]:
            cause = "have other labels" if kind and kinds[0] else "are of two kinds: one gives scores, and one answers"
            raise UserError(f"{contenders[0].name} and {one.name} cannot be compared, as they {cause}.")
    for one, pair, task in zip(contenders, pairs, tasks, strict=True):
        if task:
            ensemble, parts = classifiers.held_out_parts(pair, one.options)
            seen = [classifiers.seen_in_part(ensemble, parts, number) for number in range(len(parts))]
        else:
            parts = [held_out.read(pair, one.options)]
            seen = [seen_in_training(pair, parts[0])]
        records = np.concatenate([part.data.examples.record_keys() for part in parts])
        is_known = all(own is not None for own in seen)
        found.append(Survey(np.unique(records), records[np.concatenate(seen)] if is_known else None, task))  # type: ignore[arg-type]
    return found


def measure(
    backend: Backend, config: RunConfig, options: EvalOptions, records: np.ndarray, asked: Collection[Any] | None
) -> Measured:
    """`asked` are the questions that the first model was given, each as its record and its `later`."""
    with silence():  # the survey has said it all
        pair = open_pair(backend, config, options.adapter, is_for_scores=True)
        data = None if Task.of_run(pair.trained.facts) else held_out.read(pair, options).data
    if data is None:
        return _labelled(pair, options, records)
    keys, options = data.examples.record_keys(), options if asked is None else replace(options, num_answers=None)
    chosen = sampled_prompts(pair, np.flatnonzero(np.isin(keys, records)), options)
    scores, lines = measured(
        pair, data, chosen, ("tuned",), options, lambda one: asked is None or (keys[one.example], one.later) in asked
    )
    own, firsts, places = np.unique(keys[chosen], return_index=True, return_inverse=True)
    figures = {name: _by_record(figure, places) for name, figure in scores["tuned"].items()}
    lines = [line | {"example": int(keys[line["example"]])} for line in lines]
    return Measured(own, data.set_names()[chosen][firsts], figures, lines, pair.trained.facts["step"])


def _by_record(figure: Figure, places: np.ndarray) -> Figure:
    """A long text is several examples."""
    counts = np.bincount(places, figure.counts)
    return Figure(np.bincount(places, figure.sums), None if figure.counts is None and counts.max() == 1 else counts)


def _labelled(pair: Pair, options: EvalOptions, records: np.ndarray) -> Measured:
    with silence():
        ensemble, found = classifiers.held_out_parts(pair, options)
    task, masks = ensemble.task, [np.isin(one.data.examples.record_keys(), records) for one in found]
    parts = [one.data.examples.where(mask) for one, mask in zip(found, masks, strict=True)]
    keys, order = np.unique(np.concatenate([one.record_keys() for one in parts]), return_index=True)
    examples, predictions = (
        Examples.joined(parts).where(order),
        np.concatenate(classifiers.predictions_for(ensemble, parts))[order],
    )
    sets = np.concatenate([one.data.set_names()[mask] for one, mask in zip(found, masks, strict=True)])[order]
    targets, lines = targets_of(examples, task), []
    texts = [] if task.is_reward else texts_of(examples.where(np.arange(min(len(keys), _SHOWN))), task, pair.tokenizer)
    for at, text in enumerate(texts):
        label, given = (
            ", ".join(str(v) for k, v in columns_of(task, own[at], True).items() if k.startswith("prediction"))
            for own in (targets, predictions)
        )
        lines.append({"example": int(keys[at]), "prompt": text, "reference": label, "tuned": {"answer": given}})
    return Measured(keys, sets, {}, lines, pair.trained.facts["step"], (targets, groups_of(examples), predictions))
