"""Curves as SVG. Every run draws some, and leather starts in a tenth of matplotlib's time."""

import io
import re
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import leather
import numpy as np

Point = tuple[float, float]
COLOURS = ("#1f7fc4", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # apart for the colour-blind too
_DRAWN_BELOW = 1e20  # leather finds no ticks for NaN, infinity or 1e30
_PIXELS = 400


def series_in(history: Sequence[Mapping[str, Any]]) -> dict[str, list[Point]]:
    series: dict[str, list[Point]] = {}
    for line in history:
        for key, value in line.items():
            if isinstance(value, int | float) and abs(value) < _DRAWN_BELOW:  # which NaN is not
                series.setdefault(key, []).append((line["step"], value))
    return series


def chart(
    curves: Mapping[str, list[Point]],
    size: tuple[int, int],
    title: str = "",
    from_zero: bool = False,
    colours: Sequence[str] = COLOURS,
) -> str:
    drawing = leather.Chart(title)
    for (name, points), colour in zip(curves.items(), cycle(colours)):
        (drawing.add_line if len(points) > 1 else drawing.add_dots)(_thinned(points), None, None, name, colour)
    drawn = [point for points in curves.values() for point in points]
    if not drawn:
        drawing.add_line(drawn := [(0, 0.0)])  # invisible; leather refuses a chart with no series
    steps, values = zip(*drawn, strict=True)
    low = min(*values, 0 if from_zero else values[0])
    drawing.add_x_axis(name="step")
    drawing.add_x_scale(0, max(*steps, 4))
    drawing.add_y_scale(low, max(*values, low + (abs(low) / 100 or (0 if any(values) else 0.004))))  # a flat curve too
    return as_svg(drawing, size)


def as_svg(drawing: Any, size: tuple[int, int]) -> str:
    drawing.to_svg(svg := io.StringIO(), *size)
    text = re.sub(r' d="[^"]*"', lambda path: re.sub(r"(\.\d{4})\d+(?![\de])", r"\1", path[0]), svg.getvalue())
    return text.replace('font-family="Monaco"', 'font-family="sans-serif"')  # only macOS has leather's font


def loss_plot(history: Sequence[Mapping[str, Any]]) -> str:
    has_rewards = any(line.keys() & {"frac_reward_zero_std", "eval_frac_reward_zero_std"} for line in history)
    keys = ("reward", "eval_reward") if has_rewards else ("loss", "eval_loss")
    latest = {key: line[key] for key in keys for line in history if key in line}
    series = series_in(history)
    title = ", ".join(f"{key} {loss:.4f}" for key, loss in latest.items())
    return chart({key: series[key] for key in latest if key in series}, (640, 340), title)


def _thinned(points: list[Point]) -> list[Point]:
    """The lowest and the highest of each pixel's width, so that a long run's file is small and a spike still shows."""
    if len(points) <= 2 * _PIXELS:
        return points
    values, kept = np.array([value for _, value in points]), {0, len(points) - 1}
    for part in np.array_split(np.arange(len(points)), _PIXELS):
        kept |= {part[values[part].argmin()], part[values[part].argmax()]}
    return [points[index] for index in sorted(kept)]
