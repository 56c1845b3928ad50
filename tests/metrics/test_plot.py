"""The loss curve, read back from its SVG."""

import math
import subprocess
import sys

import numpy as np
import pytest

from tests.support.reports import drawn
from xlatune.metrics.plot import loss_plot


def history_of(name, points):
    return [{"step": step, name: loss} for step, loss in points]


@pytest.mark.parametrize(
    "curves",
    [
        [[(1, 5.5)]],
        [[(1, 0.0), (2, 0.0)]],
        [[(10, 7.25), (20, 7.25)]],
        [[(1, 3.0), (2, 2.5), (3, 2.75)], [(3, 3.5)]],
        [[(step, round(9 / step, 6)) for step in range(1, 800)], [(400, 0.5), (799, 0.25)]],
    ],
)
def test_each_point_stands_at_its_step_and_its_loss(curves):
    named = list(zip(("loss", "eval_loss"), curves, strict=False))
    history = [line for name, points in named for line in history_of(name, points)]
    svg = loss_plot(history)
    for found, points in zip(drawn(svg), curves, strict=True):
        assert found == pytest.approx(np.array(points), abs=1e-3)
    assert f">{', '.join(f'{name} {points[-1][1]:.4f}' for name, points in named)}<" in svg
    assert svg == loss_plot(history)


@pytest.mark.parametrize("loss", [math.nan, math.inf, 1e30])
def test_a_diverged_loss_is_named_and_the_rest_is_drawn(loss):
    points = [(1, 3.0), (2, 2.0)]
    svg = loss_plot(history_of("loss", points) + history_of("eval_loss", [(2, loss)]))
    (found,) = drawn(svg)
    assert found == pytest.approx(np.array(points), abs=1e-3) and f"eval_loss {loss:.4f}" in svg


def test_a_notebook_shows_the_empty_plot_with_no_heavy_import():
    script = """
import builtins, sys
builtins.__IPYTHON__ = True
from IPython.display import SVG
from xlatune.notebook import loss_plot
assert ">step<" in SVG(loss_plot([])).data
assert not {"matplotlib", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
