"""The loss curve as SVG. Every run draws it, and leather starts in a tenth of matplotlib's time."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import leather

_COLOURS = {"loss": "#1f6fb2", "eval_loss": "#d1541f"}
_DRAWN_BELOW = 1e20  # leather finds no ticks for NaN, infinity or 1e30


def loss_plot(history: Sequence[Mapping[str, Any]]) -> str:
    latest = {name: line[name] for name in _COLOURS for line in history if name in line}
    chart, drawn = leather.Chart(", ".join(f"{name} {loss:.4f}" for name, loss in latest.items())), []
    for name in latest:
        if points := [(line["step"], line[name]) for line in history if name in line and line[name] < _DRAWN_BELOW]:
            (chart.add_line if len(points) > 1 else chart.add_dots)(points, None, None, name, _COLOURS[name])
            drawn += points
    if not drawn:
        chart.add_line(drawn := [(0, 0.0)])  # invisible; leather refuses a chart with no series
    steps, losses = zip(*drawn, strict=True)
    chart.add_x_axis(name="step")
    chart.add_x_scale(0, max(*steps, 4))
    chart.add_y_scale(min(losses), max(*losses, min(losses) * 1.01 + 0.004))  # or a flat curve gets the axis 0 to 1
    chart.to_svg(svg := io.StringIO(), 640, 340)
    return svg.getvalue().replace("Monaco", "sans-serif")  # only macOS has leather's font
