"""95% intervals for a model's figure, and for the difference between two models that were given the same examples."""

import math
from typing import TypedDict

import numpy as np
from scipy.special import ndtri, stdtrit

from xlatune.data.sampler import shuffled

_UPPER = 0.975
_BLOCKS = 30
_ROUNDING = 1e-5  # a smaller change says nothing, however steady it is


class Difference(TypedDict):
    value: float
    low: float | None  # None if one example is all there is
    high: float | None


def of_means(before: np.ndarray, after: np.ndarray, counts: np.ndarray) -> Difference:
    """Of a mean over tokens, from each example's sum and count. Examples are the draws, since their tokens are not.

    It is Student's interval around a ratio, with the error of its first-order expansion.
    """
    value, size = float((after - before).sum() / counts.sum()), len(counts)
    if size < 2:
        return {"value": value, "low": None, "high": None}
    error = math.sqrt(size * np.var(after - before - value * counts, ddof=1)) / counts.sum()
    margin = max(float(stdtrit(size - 1, _UPPER) * error), _ROUNDING)
    return {"value": value, "low": value - margin, "high": value + margin}


def within_one(difference: Difference) -> Difference:
    low, high = difference["low"], difference["high"]
    return {"value": difference["value"], "low": low and max(low, -1.0), "high": high and min(high, 1.0)}


def of_shares(before: np.ndarray, after: np.ndarray, examples: np.ndarray) -> Difference:
    """Of a share of successes, by Bonett and Price's interval for pairs.

    It adds a gain and a loss, so that a few answers that all agree do not give it the width 0. Answers of one
    example are taken as one draw, with their mean change.
    """
    change = after.astype(float) - before
    groups = np.unique(examples, return_inverse=True)[1]
    counts = np.bincount(groups)
    sums, weights = np.bincount(groups, change) / counts.mean(), counts / counts.mean()
    sums, weights = np.append(sums, [1, -1]), np.append(weights, [1, 1])
    centre = sums.sum() / weights.sum()
    margin = float(ndtri(_UPPER)) * math.sqrt(((sums - centre * weights) ** 2).sum()) / weights.sum()
    value = float(change.mean())
    low, high = min(value, centre - margin), max(value, centre + margin)
    return {"value": value, "low": max(-1.0, low), "high": min(1.0, high)}


def of_accuracy(hits: np.ndarray, other: np.ndarray | None, groups: np.ndarray) -> Difference:
    """Wilson's, or that of its lead over `other`. Groups whose members agree count as fewer examples."""
    if other is not None:
        return of_shares(other, hits, groups)
    share, z, sums = float(hits.mean()), float(ndtri(_UPPER)), np.bincount(groups, hits - hits.mean())
    spread = share * (1 - share)
    size = min(len(hits), spread * len(hits) ** 2 / (sums**2).sum()) if sums.any() else len(np.unique(groups))
    centre, margin = share + z**2 / (2 * size), z * math.sqrt(spread / size + z**2 / (4 * size**2))
    low, high = ((centre + sign * margin) / (1 + z**2 / size) for sign in (-1, 1))
    return {"value": share, "low": max(0.0, min(low, share)), "high": min(1.0, max(high, share))}


def blocks_of(groups: np.ndarray) -> np.ndarray:
    """Each example's, for `by_jackknife`. A group lies in one."""
    return shuffled(groups.max() + 1, 0, "blocks")[groups] % _BLOCKS


def by_jackknife(value: float, without_each: np.ndarray, limits: tuple[float, float] | None) -> Difference:
    """Of any figure, from its values with each block of the examples left out in turn."""
    count, (least, most) = len(without_each), limits or (-math.inf, math.inf)
    if count < 2 or np.isnan(without_each).any():
        return {"value": float(value), "low": None, "high": None}
    margin = max(float(stdtrit(count - 1, _UPPER)) * math.sqrt((count - 1) * np.var(without_each)), _ROUNDING)
    return {"value": float(value), "low": float(max(least, value - margin)), "high": float(min(most, value + margin))}
