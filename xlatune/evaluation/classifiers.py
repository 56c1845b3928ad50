"""`xlatune eval` of a classifier, a regressor or a reward model: beside two baselines, on the same split."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xlatune.classification import metrics
from xlatune.classification.held_out import Predicted, predictions_of, targets_of, texts_of
from xlatune.classification.scoring import inputs_of
from xlatune.config import ClassificationConfig, RewardConfig, RunConfig, ScoringConfig
from xlatune.data.classification.splits import groups_of
from xlatune.data.examples import Examples
from xlatune.data.sampler import shuffled
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.evaluation import baselines, held_out, intervals
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.ensemble import Ensemble
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.seen import seen_in_training
from xlatune.utils.console import heartbeat, say


class _Part(NamedTuple):
    """Examples on which the same models are scored."""

    examples: Examples
    seen: np.ndarray | None
    sets: np.ndarray
    predictions: dict[str, np.ndarray]


def held_out_parts(pair: Pair, options: EvalOptions) -> tuple[Ensemble, list[held_out.HeldOut]]:
    """Folds are scored out of fold, and on other data by their mean."""
    if options.generate:
        raise UserError("--generate would have no effect: this model is judged by its labels.")
    ensemble = Ensemble(pair, options.folds or [str(pair.source)])
    if not isinstance(pair.config, ScoringConfig):
        pair.config = _for_task(pair.config, ensemble.task, options.changes)
    is_own = "eval_dataset_name" not in options.changes
    return ensemble, [held_out.read(one, options) for one in (ensemble.pairs if is_own else [pair])]


def _pairs_for(ensemble: Ensemble, found: Sequence[held_out.HeldOut], number: int) -> list[Pair]:
    return ensemble.pairs if len(found) == 1 else [ensemble.pairs[number]]


def seen_in_part(ensemble: Ensemble, found: Sequence[held_out.HeldOut], number: int) -> np.ndarray | None:
    pairs, part = _pairs_for(ensemble, found, number), found[number]
    each = [seen_in_training(one, part._replace(run=held_out.run_of(one, part))) for one in pairs]
    return None if any(one is None for one in each) else np.any(np.array(each), 0)


def predictions_for(ensemble: Ensemble, parts: Sequence[Examples]) -> list[np.ndarray]:
    """Several parts are those of the folds."""
    task, inputs = ensemble.task, [inputs_of(one, ensemble.task) for one in parts]
    ensemble.prepare(max(len(tokens) for own in inputs for tokens in own))
    heartbeat.stop()
    say(f"Scoring {sum(map(len, parts)):,} examples.")
    if len(parts) == 1:
        return [ensemble.predictions(inputs[0])]
    return [predictions_of(ensemble.outputs(number, own), task) for number, own in enumerate(inputs)]


def score(pair: Pair, options: EvalOptions) -> dict[str, Any]:
    """What evaluation.json holds."""
    ensemble, found = held_out_parts(pair, options)
    task, tuned = ensemble.task, predictions_for(ensemble, [one.data.examples for one in found])
    parts = [_part(ensemble, found, number, own) for number, own in enumerate(tuned)]
    examples, sets = Examples.joined([one.examples for one in parts]), np.concatenate([one.sets for one in parts])
    is_known = all(one.seen is not None for one in parts)
    seen = np.concatenate([np.zeros(len(one.examples), bool) if one.seen is None else one.seen for one in parts])
    names = [name for name in parts[0].predictions if all(name in one.predictions for one in parts)]
    models = {name: Predicted(task, examples, np.concatenate([p.predictions[name] for p in parts])) for name in names}

    def summary(chosen: np.ndarray) -> dict[str, Any]:
        result = _summary({name: one.where(chosen & ~seen) for name, one in models.items()})
        result["tuned"]["seen_in_training"] = int(seen[chosen].sum()) if is_known else None
        return result

    result = summary(np.full(len(examples), True))
    result["tuned"]["step"] = pair.trained.facts["step"]
    if named := {name: summary(sets == name) for name in found[0].data.sets}:
        result["sets"] = named
    return result | ({"diagnosis": models["tuned"].where(~seen).diagnosis(pair.tokenizer)} if not seen.all() else {})


def _for_task(config: RunConfig, task: Task, changes: Sequence[str]) -> RunConfig:
    """Of a model that has no record of its run."""
    kind = RewardConfig if task.is_reward else ClassificationConfig
    shared: dict[str, Any] = {entry.name: getattr(config, entry.name) for entry in fields(RunConfig)}
    shared |= {"truncation_side": task.truncation_side}
    shared |= {} if "max_length" in changes else {"max_length": task.max_length}
    shared |= {} if task.is_reward else {"dataset_text_field": config.dataset_text_field}
    return kind(**shared)


def _part(ensemble: Ensemble, parts: Sequence[held_out.HeldOut], number: int, tuned: np.ndarray) -> _Part:
    found, pairs, predictions = parts[number], _pairs_for(ensemble, parts, number), {"tuned": tuned}
    task, examples, group = ensemble.task, found.data.examples, pairs[0].backend.process_group
    run = held_out.run_of(pairs[0], found)
    if (own := Task.of_run(run.facts)) and (own.means or own.is_reward):
        predictions["majority"] = baselines.majority(own, len(examples))
    if training := pairs[0].is_run and run.training:
        trained_on = training[0].as_read if len(pairs) > 1 else training[0].train.examples
        if shares := group.first(partial(_tfidf, task, trained_on, examples, pairs[0])):
            predictions["tfidf"] = np.array(shares)
    else:
        say(
            "There is no TF-IDF baseline, as the training data is gone or has changed."
            + " Give it as it was, as --dataset_name." * pairs[0].is_run
        )
    return _Part(examples, seen_in_part(ensemble, parts, number), found.data.set_names(), predictions)


def _tfidf(task: Task, trained_on: Examples, examples: Examples, pair: Pair) -> list[Any] | None:
    trained_on = trained_on.where(np.sort(shuffled(len(trained_on), 0, "tfidf")[: baselines.MOST_TEXTS]))
    say(f"Fitting TF-IDF to {len(trained_on):,} training examples.")
    known, asked = (texts_of(one, task, pair.tokenizer) for one in (trained_on, examples))
    found = baselines.tfidf(task, known, targets_of(trained_on, task), asked)
    return None if found is None else found.tolist()


def _summary(models: Mapping[str, Predicted]) -> dict[str, Any]:
    task, examples = models["tuned"].task, models["tuned"].examples
    if not len(examples):
        return {"base": None, "tuned": {"examples": 0, "difference": {}}, "baselines": {}}
    predictions = {name: one.predictions for name, one in models.items()}
    return summary_of(task, targets_of(examples, task), groups_of(examples), predictions)


def summary_of(task: Task, targets: np.ndarray, groups: np.ndarray, models: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Of each model's predictions. A baseline's `difference` is the tuned model's figure less its own."""
    blocks = intervals.blocks_of(groups)

    def without_each(predictions: np.ndarray) -> list[dict[str, float]]:
        kept = (blocks != block for block in np.unique(blocks))
        return [metrics.figures(task, targets[own], predictions[own]) for own in kept if own.any()]

    whole = {name: metrics.figures(task, targets, one) for name, one in models.items()}
    parts = {name: without_each(one) for name, one in models.items()}

    def interval(name: str, other: str | None = None) -> intervals.Difference:
        """Of the tuned model's figure, or of its lead."""
        if name == "accuracy":
            hits = {k: metrics.hits(task, targets, one) for k, one in models.items()}
            return intervals.of_accuracy(hits["tuned"], hits[other] if other else None, groups)
        values = [np.array([one.get(name, np.nan) for one in (whole[k], *parts[k])]) for k in ("tuned", other) if k]
        value, *others = values[0] - values[1] if other else values[0]
        return intervals.by_jackknife(value, np.array(others), None if other else metrics.RANGES.get(name, (0, np.inf)))

    result = {"examples": len(targets), **whole["tuned"], "difference": {}}
    result["intervals"] = {name: interval(name) for name in whole["tuned"]}
    others = {
        other: own | {"difference": {name: interval(name, other) for name in own if name in whole["tuned"]}}
        for other, own in whole.items()
        if other != "tuned"
    }
    return {"base": None, "tuned": result, "baselines": others}
