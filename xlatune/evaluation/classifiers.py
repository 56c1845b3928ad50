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


def score(pair: Pair, options: EvalOptions) -> dict[str, Any]:
    """What evaluation.json holds. Folds are scored out of fold, and on other data by their mean."""
    if options.generate:
        raise UserError("--generate would have no effect: this model is judged by its labels.")
    ensemble = Ensemble(pair, options.folds or [str(pair.source)])
    if not isinstance(pair.config, ScoringConfig):
        pair.config = _for_task(pair.config, ensemble.task, options.changes)
    is_own, task = "eval_dataset_name" not in options.changes, ensemble.task
    found = [held_out.read(one, options) for one in (ensemble.pairs if is_own else [pair])]
    ensemble.prepare(max(len(tokens) for one in found for tokens in inputs_of(one.data.examples, task)))
    parts = [_part(ensemble, one, number if is_own else None) for number, one in enumerate(found)]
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


def _part(ensemble: Ensemble, found: held_out.HeldOut, fold: int | None) -> _Part:
    task, examples, group = ensemble.task, found.data.examples, ensemble.pairs[0].backend.process_group
    pairs, inputs = ensemble.pairs if fold is None else [ensemble.pairs[fold]], inputs_of(examples, task)
    heartbeat.stop()
    say(f"Scoring {len(examples):,} examples.")
    tuned = ensemble.predictions(inputs) if fold is None else predictions_of(ensemble.outputs(fold, inputs), task)
    runs = [held_out.run_of(one, found) for one in pairs]
    each = [seen_in_training(one, found._replace(run=run)) for one, run in zip(pairs, runs, strict=True)]
    predictions = {"tuned": tuned}
    if (own := Task.of_run(runs[0].facts)) and (own.means or own.is_reward):
        predictions["majority"] = baselines.majority(own, len(examples))
    if training := pairs[0].is_run and runs[0].training:
        trained_on = training[0].as_read if len(pairs) > 1 else training[0].train.examples
        if shares := group.first(partial(_tfidf, task, trained_on, examples, pairs[0])):
            predictions["tfidf"] = np.array(shares)
    else:
        say(
            "There is no TF-IDF baseline, as the training data is gone or has changed."
            + " Give it as it was, as --dataset_name." * pairs[0].is_run
        )
    seen = None if any(one is None for one in each) else np.any(np.array(each), 0)
    return _Part(examples, seen, held_out.set_names(found.data), predictions)


def _tfidf(task: Task, trained_on: Examples, examples: Examples, pair: Pair) -> list[Any] | None:
    trained_on = trained_on.where(np.sort(shuffled(len(trained_on), 0, "tfidf")[: baselines.MOST_TEXTS]))
    say(f"Fitting TF-IDF to {len(trained_on):,} training examples.")
    known, asked = (texts_of(one, task, pair.tokenizer) for one in (trained_on, examples))
    found = baselines.tfidf(task, known, targets_of(trained_on, task), asked)
    return None if found is None else found.tolist()


def _summary(models: Mapping[str, Predicted]) -> dict[str, Any]:
    """A baseline's `difference` is the tuned model's figure less its own."""
    tuned, count = models["tuned"], len(models["tuned"].examples)
    if not count:
        return {"base": None, "tuned": {"examples": 0, "difference": {}}, "baselines": {}}
    blocks, targets = intervals.blocks_of(groups_of(tuned.examples)), targets_of(tuned.examples, tuned.task)

    def without_each(one: Predicted) -> list[dict[str, float]]:
        kept = (blocks != block for block in np.unique(blocks))
        return [metrics.figures(one.task, targets[own], one.predictions[own]) for own in kept if own.any()]

    whole = {name: one.figures() for name, one in models.items()}
    parts = {name: without_each(one) for name, one in models.items()}

    def interval(name: str, other: str | None = None) -> intervals.Difference:
        """Of the tuned model's figure, or of its lead."""
        if name == "accuracy":
            hits = {k: metrics.hits(one.task, targets, one.predictions) for k, one in models.items()}
            return intervals.of_accuracy(hits["tuned"], hits[other] if other else None, groups_of(tuned.examples))
        values = [np.array([one.get(name, np.nan) for one in (whole[k], *parts[k])]) for k in ("tuned", other) if k]
        value, *others = values[0] - values[1] if other else values[0]
        return intervals.by_jackknife(value, np.array(others), None if other else metrics.RANGES.get(name, (0, np.inf)))

    result = {"examples": count, **whole["tuned"], "difference": {}}
    result["intervals"] = {name: interval(name) for name in whole["tuned"]}
    others = {
        other: own | {"difference": {name: interval(name, other) for name in own if name in whole["tuned"]}}
        for other, own in whole.items()
        if other != "tuned"
    }
    return {"base": None, "tuned": result, "baselines": others}
