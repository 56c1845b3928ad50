"""How good predictions are, by scikit-learn. Targets and predictions are [examples, labels]."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics

from xlatune.data.task import MULTI, SINGLE, Task

RANGES = {"macro_f1": (0, 1), "auc": (0, 1), "pearson": (-1, 1), "spearman": (-1, 1)}
_LEAST = 1e-15  # of a probability
_BINS, _MISTAKES, _CLASSES_SHOWN, _POINTS = 10, 12, 20, 400


def figures(task: Task, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """One that the data leaves undefined, as AUC is with one class, is left out."""
    with warnings.catch_warnings(action="ignore"):
        if task.is_reward:
            found = _of_pairs(predictions[:, 0])
        else:
            found = {SINGLE: _of_classes, MULTI: _of_labels}.get(task.problem_type, _of_numbers)(targets, predictions)
    return {name: float(value) for name, value in found.items() if np.isfinite(value)}


def hits(task: Task, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Each example's part in the accuracy."""
    if task.is_reward:
        return (1 + np.sign(predictions[:, 0])) / 2
    if task.problem_type == MULTI:
        return ((targets >= 0.5) == (predictions >= 0.5)).all(1).astype(float)
    return (targets.argmax(1) == predictions.argmax(1)).astype(float)


def _of_pairs(margins: np.ndarray) -> dict[str, Any]:
    """A tie counts half."""
    return {"accuracy": (1 + np.sign(margins).mean()) / 2, "log_loss": np.logaddexp(0, -margins).mean()}


def _of_classes(targets: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    """Soft labels count as they are in the log loss, and elsewhere as their likeliest class."""
    true, given = targets.argmax(1), shares.argmax(1)
    rows, classes = np.nonzero(targets)
    labels, weights = np.arange(targets.shape[1]), targets[rows, classes]
    scored = labels[-1:] if len(labels) == 2 else labels
    return {
        "accuracy": metrics.accuracy_score(true, given),
        "macro_f1": metrics.f1_score(true, given, average="macro"),
        "log_loss": metrics.log_loss(classes, shares[rows].clip(_LEAST), labels=labels, sample_weight=weights),
        "auc": _auc(true[:, None] == scored, shares[:, scored]),
    }


def _of_labels(targets: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    """The accuracy is that of a record's whole set of labels."""
    true, given, shares = targets >= 0.5, shares >= 0.5, shares.clip(_LEAST, 1 - _LEAST)
    each = [metrics.f1_score(true[:, n], given[:, n]) for n in np.flatnonzero((true | given).any(0))]
    return {
        "accuracy": metrics.accuracy_score(true, given),
        "macro_f1": np.mean(each),
        "log_loss": -(targets * np.log(shares) + (1 - targets) * np.log1p(-shares)).mean(),
        "auc": _auc(true, shares),
    }


def _auc(true: np.ndarray, shares: np.ndarray) -> Any:
    """Each label against the rest, and their mean, over those that some examples have and some lack."""
    varied = np.flatnonzero(true.any(0) & ~true.all(0))
    return np.mean([metrics.roc_auc_score(true[:, number], shares[:, number]) for number in varied])


def _of_numbers(targets: np.ndarray, given: np.ndarray) -> dict[str, Any]:
    """With several targets, each figure is their mean."""

    def correlation(function: Callable[..., Any]) -> Any:
        pairs = zip(targets.T.astype(float), given.T, strict=True)
        return np.mean([function(*pair).statistic for pair in pairs]) if len(targets) > 1 else np.nan

    return {
        "rmse": metrics.root_mean_squared_error(targets, given),
        "mae": metrics.mean_absolute_error(targets, given),
        "pearson": correlation(stats.pearsonr),
        "spearman": correlation(stats.spearmanr),
    }


def diagnosis(
    task: Task, targets: np.ndarray, predictions: np.ndarray, about: Callable[[int], dict[str, str]]
) -> dict[str, Any]:
    """For the report. `about` gives an example's place and text. A pair's prediction is its difference of rewards."""
    found: dict[str, Any] = {}
    if task.is_reward:
        shares = np.exp(-np.logaddexp(0, -np.abs(predictions[:, 0])))
        found["calibration"] = _calibration(shares, predictions[:, 0] > 0)
        errors, is_wrong = -predictions[:, 0], predictions[:, 0] <= 0
    elif task.problem_type == SINGLE:
        true, given = targets.argmax(1), predictions.argmax(1)
        found["confusion"] = _confusion(task, true, given)
        found["calibration"] = _calibration(predictions.max(1), targets[np.arange(len(given)), given])
        errors, is_wrong = -(targets * np.log(predictions.clip(_LEAST))).sum(1), true != given
    else:
        errors, is_wrong = np.abs(predictions - targets).sum(1), np.full(len(targets), True)
        if task.problem_type == MULTI:
            found["calibration"] = _calibration(predictions.ravel(), targets.ravel())
            found["by_label"] = _by_label(task, targets >= 0.5, predictions >= 0.5)
            is_wrong = ((targets >= 0.5) != (predictions >= 0.5)).any(1)
        else:
            shown = np.unique(np.linspace(0, len(targets) - 1, _POINTS).astype(int))
            found["points"] = np.stack([targets[shown, 0], predictions[shown, 0]], 1).round(4).tolist()
    worst = [number for number in np.argsort(-errors, kind="stable").tolist() if is_wrong[number]][:_MISTAKES]
    said = ({"label": _said(task, targets[n], False), "prediction": _said(task, predictions[n], True)} for n in worst)
    return found | {"examples": len(targets), "mistakes": [about(n) | one for n, one in zip(worst, said, strict=True)]}


def _said(task: Task, values: np.ndarray, is_predicted: bool) -> str:
    if task.is_reward:
        return f"the rejected answer leads by {-values[0]:.3g}" if is_predicted else "the chosen answer"
    if task.problem_type == SINGLE:
        return task.labels[values.argmax()] + f" ({values.max():.0%})" * is_predicted
    if task.problem_type == MULTI:
        return ", ".join(task.labels[number] for number in np.flatnonzero(values >= 0.5)) or "none"
    return ", ".join(f"{value:.4g}" for value in values)


def _confusion(task: Task, true: np.ndarray, given: np.ndarray) -> dict[str, Any]:
    """Of many classes, those with a part in the most mistakes."""
    counts = metrics.confusion_matrix(true, given, labels=range(len(task.labels)))
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_CLASSES_SHOWN])
    table = {"labels": [task.labels[n] for n in shown], "counts": counts[np.ix_(shown, shown)].tolist()}
    return table | {"totals": counts.sum(1)[shown].tolist(), "of": len(counts)}


def _by_label(task: Task, true: np.ndarray, given: np.ndarray) -> list[list[Any]]:
    """Each with the examples in which it is found, missed, and given wrongly."""
    counts = np.stack([(true & given).sum(0), (true & ~given).sum(0), (~true & given).sum(0)], 1)
    shown = np.argsort(-counts[:, 1:].sum(1), kind="stable")[:_CLASSES_SHOWN]
    return [[task.labels[number], *counts[number].tolist()] for number in shown]


def _calibration(stated: np.ndarray, happened: np.ndarray) -> list[list[float]]:
    """For each tenth of the probabilities that has any: their mean, how often they came true, and their count."""
    bins = np.minimum((stated * _BINS).astype(int), _BINS - 1)
    parts = (bins == number for number in np.unique(bins))
    return [[float(stated[own].mean()), float(happened[own].mean()), int(own.sum())] for own in parts]
