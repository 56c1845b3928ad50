import math

import numpy as np
import pytest
from scipy import stats

from xlatune.evaluation import intervals


@pytest.mark.parametrize("size", [2, 3, 5, 20, 400, 100_000])
def test_with_examples_of_one_length_it_is_the_paired_t_interval(size):
    before, after = np.random.default_rng(size).normal(size=(2, size))
    found, wanted = intervals.of_means(7 * before, 7 * after, np.full(size, 7)), stats.ttest_rel(after, before)
    assert (found["low"], found["high"]) == pytest.approx(wanted.confidence_interval(), rel=2e-3, abs=1e-5)


def test_one_example_gives_no_interval():
    assert intervals.of_means(np.array([4.0]), np.array([2.0]), np.array([2])) == {
        "value": -1,
        "low": None,
        "high": None,
    }


def test_a_share_has_bonett_and_prices_interval():
    before, after = np.array([0] * 5 + [1] * 2 + [1] * 13), np.array([1] * 5 + [0] * 2 + [1] * 13)
    gains, losses = 6 / 22, 3 / 22
    margin = 1.959964 * math.sqrt((gains + losses - (gains - losses) ** 2) / 22)
    wanted = {"value": 0.15, "low": gains - losses - margin, "high": gains - losses + margin}
    assert intervals.of_shares(before, after, np.arange(20)) == pytest.approx(wanted)
    # Three copies of each answer are no more evidence.
    assert intervals.of_shares(*(np.repeat(a, 3) for a in (before, after, np.arange(20)))) == pytest.approx(wanted)


def test_on_20_examples_the_intervals_hold_the_truth_19_times_in_20():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        counts = rng.integers(5, 60, 20)
        means = intervals.of_means(np.zeros(20), counts * rng.normal(-0.1, 0.3, 20), counts)
        shares = intervals.of_shares(rng.random(20) < 0.1, rng.random(20) < 0.2, np.arange(20))
        held.append([means["low"] <= -0.1 <= means["high"], shares["low"] <= 0.1 <= shares["high"]])
    assert all(0.92 < share < 0.995 for share in np.mean(held, 0))
