"""The loss curve, read back from its SVG."""

import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from xlatune.metrics.plot import loss_plot


def drawn(svg):
    """Each curve's points, in the units that the axes' labels give."""
    root = ElementTree.fromstring(svg)

    def on_axis(side, coordinate, pixel):
        ticks = root.findall(f".//{{*}}g[@class='axis {side}']/{{*}}g[@class='tick']")
        (start, first), *_, (end, last) = sorted(
            (float(tick.find("{*}line").get(coordinate)), float(tick.find("{*}text").text)) for tick in ticks
        )
        assert start <= float(pixel) <= end
        return round(first + (last - first) * (float(pixel) - start) / (end - start), 6)

    lines = [[part.split() for part in path.get("d")[1:].split("L")] for path in root.findall(".//{*}path")]
    dots = [[(dot.get("cx"), dot.get("cy"))] for dot in root.findall(".//{*}circle")]
    return [[(on_axis("bottom", "x1", x), on_axis("left", "y1", y)) for x, y in curve] for curve in lines + dots]


def history_of(name, points):
    return [{"step": step, name: loss} for step, loss in points]


@pytest.mark.parametrize(
    "curves",
    [
        [[(1, 5.5)]],
        [[(1, 0.0), (2, 0.0)]],
        [[(10, 7.25), (20, 7.25)]],
        [[(1, 3.0), (2, 2.5), (3, 2.75)], [(3, 3.5)]],
        [[(step, round(9 / step, 6)) for step in range(1, 2000)], [(1000, 0.5), (1999, 0.25)]],
    ],
)
def test_each_point_stands_at_its_step_and_its_loss(curves):
    named = list(zip(("loss", "eval_loss"), curves, strict=False))
    history = [line for name, points in named for line in history_of(name, points)]
    svg = loss_plot(history)
    assert drawn(svg) == curves
    assert f">{', '.join(f'{name} {points[-1][1]:.4f}' for name, points in named)}<" in svg
    assert svg == loss_plot(history)


@pytest.mark.parametrize("loss", [math.nan, math.inf, 1e30])
def test_a_diverged_loss_is_named_and_the_rest_is_drawn(loss):
    points = [(1, 3.0), (2, 2.0)]
    svg = loss_plot(history_of("loss", points) + history_of("eval_loss", [(2, loss)]))
    assert drawn(svg) == [points] and f"eval_loss {loss:.4f}" in svg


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
