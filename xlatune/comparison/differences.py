"""Each model's figures, and how they differ from the first one's."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from xlatune.comparison.contenders import Contender
from xlatune.comparison.measuring import Measured
from xlatune.config import DPOConfig
from xlatune.config.dpo import PreferenceSettings
from xlatune.data.task import Task
from xlatune.evaluation import classifiers
from xlatune.evaluation.summary import Figure, Line, summary_of

_BY_A_REFERENCE = ("loss", "rewards/margins", "rewards/accuracies")


def question_of(line: Line) -> tuple[int, int]:
    return line["example"], line.get("later_answers", 0)


def aligned(models: Sequence[Measured]) -> list[Measured]:
    """With the figures and the questions that all have, in one order."""
    names = [name for name in models[0].figures if all(name in one.figures for one in models)]
    lines = [{question_of(line): line for line in one.lines} for one in models]
    asked = [key for key in lines[0] if all(key in own for own in lines)]
    return [
        one._replace(figures={name: one.figures[name] for name in names}, lines=[own[key] for key in asked])
        for one, own in zip(models, lines, strict=True)
    ]


def figures_of(
    contenders: Sequence[Contender], models: Sequence[Measured], task: Task | None, chosen: np.ndarray
) -> list[dict[str, Any]]:
    """Of the chosen records."""
    found: list[dict[str, Any]] = []
    for contender, own in zip(contenders, models, strict=True):
        figures = _of_labels(task, models[0], own, chosen) if task else _of_answers(models[0], own, chosen, contender)
        unlike = _unlike(contenders[0], contender)
        figures["difference"] = {k: v for k, v in figures["difference"].items() if k not in unlike and found}
        found.append({"name": contender.name, "step": own.step} | figures)
    return found


def _of_labels(task: Task, first: Measured, own: Measured, chosen: np.ndarray) -> dict[str, Any]:
    assert first.labelled and own.labelled
    (targets, groups, theirs), predictions = (part[chosen] for part in first.labelled), own.labelled[2][chosen]
    groups = np.unique(groups, return_inverse=True)[1]
    summary = classifiers.summary_of(task, targets, groups, {"tuned": predictions, "first": theirs})
    return summary["tuned"] | {"difference": summary["baselines"]["first"]["difference"]}


def _of_answers(first: Measured, own: Measured, chosen: np.ndarray, contender: Contender) -> dict[str, Any]:
    kept = set(own.records[chosen].tolist())
    pairs = zip(first.lines, own.lines, strict=True)
    lines = [line | {"base": other["tuned"]} for other, line in pairs if line["example"] in kept]
    alone = summary_of({"tuned": own.figures}, chosen, lines, contender.options)["tuned"]
    both = {name: _where_both_apply(first.figures[name], figure) for name, figure in own.figures.items()}
    sides = {side: {name: pair[at] for name, pair in both.items()} for at, side in enumerate(("base", "tuned"))}
    return alone | {"difference": summary_of(sides, chosen, lines, contender.options)["tuned"]["difference"]}


def _where_both_apply(*figures: Figure) -> Sequence[Figure]:
    """A reward may be None for one model's answers alone."""
    counts = [np.ones(len(one.sums)) if one.counts is None else one.counts for one in figures]
    if (applies := np.all(counts, 0)).all():
        return figures
    return [Figure(one.sums * applies, own * applies) for one, own in zip(figures, counts, strict=True)]


def _unlike(first: Contender, other: Contender) -> Sequence[str]:
    """The figures that each of two runs on preferences measures on a scale of its own."""
    if not (isinstance(first.config, DPOConfig) and first.record and other.record):
        return ()
    prints = [one.record["fingerprints"] for one in (first, other) if one.record]
    references = [own.get("reference") or [own["model"], own["adapter"]] for own in prints]
    if references[0] != references[1] or first.config.needs_reference != other.config.needs_reference:  # type: ignore[attr-defined]
        return _BY_A_REFERENCE
    names = [
        entry.name
        for entry in fields(PreferenceSettings)
        if not entry.name.startswith(("dataset_", "ref_", "disable_"))
    ]
    return _BY_A_REFERENCE[:2] * any(getattr(first.config, name) != getattr(other.config, name) for name in names)
