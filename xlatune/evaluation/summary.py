"""From each example's figures and each answer's marks to their means, and to the differences of two models."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xlatune.config.criterion import OF_ANSWERS
from xlatune.evaluation import intervals
from xlatune.evaluation.options import EvalOptions

Line = dict[str, Any]
_NO_METRICS = (*OF_ANSWERS, "answer", "final_answer")


class Figure(NamedTuple):
    """With an entry for each example."""

    sums: np.ndarray
    counts: np.ndarray | None  # that the sums are divided by. None for a share of the examples


Figures = dict[str, Figure]


def summary_of(
    scores: Mapping[Any, Figures], chosen: np.ndarray, lines: Sequence[Line], options: EvalOptions
) -> dict[str, dict[str, Any]]:
    """Of the side tuned, and of base if that is there. Means over different tokens get no difference."""
    sides: dict[str, dict[str, Any]] = {
        side: {"examples": int(chosen.sum())} for side in ("base", "tuned") if side in scores
    }
    differences = {}
    for name, (_, counted) in scores["tuned"].items():
        sums = [scores[side][name].sums[chosen] for side in sides]
        counts = [np.ones(len(sums[0])) if (own := scores[k][name].counts) is None else own[chosen] for k in sides]
        if not all(own.any() for own in counts):
            continue
        for figures, values, own in zip(sides.values(), sums, counts, strict=True):
            figures[name] = float(values.sum() / own.sum())
        if "base" not in sides or not np.array_equal(counts[0], counts[1]):
            continue
        if counted is None and scores["base"][name].counts is None:
            differences[name] = intervals.of_shares(sums[0], sums[1], np.arange(len(sums[0])))
        else:
            differences[name] = intervals.of_means(*(own[counts[0] > 0] for own in (*sums, counts[0])))
        if name == "mean_token_accuracy":
            differences[name] = intervals.within_one(differences[name])
    calls = sum("tool_calls_parsed" in line["tuned"] for line in lines)
    answers = sum(line.get("samples", 1) for line in lines)
    for figures in sides.values():
        figures |= {name: count for name, count in (("answers", answers), ("tool_calls", calls)) if count}
    is_rewarded = any("samples" in line for line in lines)  # its lines have only each prompt's first answer
    own_marks = [] if is_rewarded else [k for line in lines[:1] for k in line["tuned"] if k not in _NO_METRICS]
    for name in (*OF_ANSWERS, *own_marks):
        differences |= _add_mark(name, sides, lines)
    sides["tuned"]["difference"] = differences
    if metrics := [name for name in sides["tuned"] if options.is_own_metric(name) or name in own_marks]:
        sides["tuned"]["metric_funcs"] = {name: {"greater_is_better": options.is_maximised(name)} for name in metrics}
    return sides


def _add_mark(name: str, sides: dict[str, dict[str, Any]], lines: Sequence[Line]) -> dict[str, intervals.Difference]:
    """A side's mean is over the answers to which it applies, and the difference over those of both."""
    marks = np.array([[line[side].get(name) for line in lines] for side in sides], float)
    for figures, own in zip(sides.values(), marks, strict=True):
        figures |= {} if np.isnan(own).all() else {name: float(np.nanmean(own))}
    if len(sides) < 2 or not (is_paired := ~np.isnan(marks).any(0)).any():
        return {}
    (before, after), examples = marks[:, is_paired], np.array([line["example"] for line in lines])[is_paired]
    if np.isin([before, after], (0, 1)).all():
        return {name: intervals.of_shares(before, after, examples)}
    groups = np.unique(examples, return_inverse=True)[1]
    return {name: intervals.of_means(np.bincount(groups, before), np.bincount(groups, after), np.bincount(groups))}
