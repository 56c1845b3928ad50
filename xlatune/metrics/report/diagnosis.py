"""A classifier's confusion matrix, calibration and mistakes, for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import leather
from markupsafe import Markup

from xlatune.metrics.plot import COLOURS, as_svg
from xlatune.metrics.report.charts import SIZE, inline


def pictures_of(diagnosis: Mapping[str, Any]) -> list[tuple[str, Markup]]:
    """Each with its title. A model that is right lies on the diagonal."""
    pictures = []
    if bins := diagnosis.get("calibration"):
        picture = _beside_diagonal([(stated, happened) for stated, happened, _ in bins], 0, 1, "probability")
        pictures.append(("Calibration: how often each probability came true", picture))
    if points := diagnosis.get("points"):
        values = [value for point in points for value in point]
        pictures.append(("Predictions against labels", _beside_diagonal(points, min(values), max(values), "label")))
    return pictures


def _beside_diagonal(points: Sequence[Sequence[float]], low: float, high: float, axis: str) -> Markup:
    drawing, high = leather.Chart(), max(high, low + 1e-3)
    drawing.add_line([(low, low), (high, high)], name="right", stroke_color="#9aa5b4", width=1)
    drawing.add_dots([(float(x), float(y)) for x, y in points], name="model", fill_color=COLOURS[0])
    drawing.add_x_axis(name=axis)
    drawing.add_x_scale(low, high)
    drawing.add_y_scale(low, high)
    return inline(as_svg(drawing, SIZE))
