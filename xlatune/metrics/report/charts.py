"""The log's lines as charts: which curves share one, and where each point and tick is drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlatune.metrics.log import STEP_KEYS

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 56, 464, 10, 206  # of the axes, in a picture of 480 by 246
_TITLES = {
    "loss": "Loss",
    "mean_token_accuracy": "Token accuracy",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
}
_DOTTED_UP_TO = 40  # points
_DRAWN_BELOW = 1e30


class Curve(NamedTuple):
    key: str
    latest: float
    points: list[Point]  # in the picture

    @property
    def is_dotted(self) -> bool:
        return len(self.points) <= _DOTTED_UP_TO


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]  # a place in the picture, and its label
    y_ticks: list[tuple[float, str]]


def charts_of(history: Sequence[Mapping[str, Any]]) -> list[Chart]:
    series: dict[str, list[Point]] = {}
    for line in history:
        for key, value in line.items():
            if isinstance(value, int | float) and abs(value) < _DRAWN_BELOW:  # which NaN is not
                series.setdefault(key, []).append((line["step"], value))
    steps = _Axis.over(0, max([1, *(line["step"] for line in history)]), LEFT, RIGHT, least_gap=1)
    groups = _grouped(list(series))
    return [_chart(title, {key: series[key] for key in keys}, steps) for title, keys in groups if keys]


def _grouped(keys: list[str]) -> list[tuple[str, list[str]]]:
    """A metric of training beside that of evaluation, then the named sets. Speeds are left out."""
    own = [key for key in keys if key not in (*STEP_KEYS, *_TITLES) and not key.startswith("eval_")]
    metrics = ["loss", "mean_token_accuracy", *own]
    named = [key[5:-5] for key in keys if key.startswith("eval_") and key.endswith("_loss") and key[5:] not in metrics]
    sets = [name for name in named if not any(f"{name}_loss" == f"{other}_{m}" for other in named for m in own)]
    groups = []
    for metric in metrics:
        title = (_TITLES | {"rewards/accuracies": "Preference accuracy"}).get(metric, metric)
        groups.append((title, [metric, f"eval_{metric}"]))
        groups.append((f"{title} of each evaluation set", [f"eval_{name}_{metric}" for name in sets]))
    taken = {key for _, group in groups for key in group}
    groups += [(key, [key]) for key in keys if key.startswith("eval_") and key not in taken]
    groups += [(_TITLES[key], [key]) for key in ("learning_rate", "grad_norm")]
    return [(title, [key for key in group if key in keys]) for title, group in groups]


def _chart(title: str, series: Mapping[str, list[Point]], steps: "_Axis") -> Chart:
    values = [value for points in series.values() for _, value in points]
    low, high = min(values), max(values)
    low = min(low, 0) if series.keys() & {"learning_rate", "grad_norm"} else low
    margin = (abs(high) / 100 or 1) if high - low <= abs(high) / 1e4 else 0  # a flat curve still needs an axis
    axis = _Axis.over(low - margin * bool(low), high + margin, BOTTOM, TOP)
    curves = [
        Curve(key, points[-1][1], [(steps.place(x), axis.place(y)) for x, y in _thinned(points)])
        for key, points in series.items()
    ]
    return Chart(title, curves, steps.ticks(), axis.ticks())


def _thinned(points: list[Point]) -> list[Point]:
    """The lowest and the highest of each pixel's width, so that a long run's file is small and a spike still shows."""
    if len(points) <= 2 * (RIGHT - LEFT):
        return points
    values, kept = np.array([value for _, value in points]), {0, len(points) - 1}
    for part in np.array_split(np.arange(len(points)), RIGHT - LEFT):
        kept |= {part[values[part].argmin()], part[values[part].argmax()]}
    return [points[index] for index in sorted(kept)]


@dataclass(frozen=True)
class _Axis:
    first: int  # the ticks are these multiples of `gap`
    last: int
    gap: float
    start: float  # in the picture
    end: float

    @classmethod
    def over(cls, low: float, high: float, start: float, end: float, least_gap: float = 1e-30) -> "_Axis":
        rough = max((high - low) / 6, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        first = math.floor(round(low / gap, 6))
        return cls(first, max(first + 1, math.ceil(round(high / gap, 6))), gap, start, end)

    def place(self, value: float) -> float:
        return round(
            self.start + (value / self.gap - self.first) / (self.last - self.first) * (self.end - self.start), 2
        )

    def ticks(self) -> list[tuple[float, str]]:
        values = [number * self.gap for number in range(self.first, self.last + 1)]
        is_tiny = self.gap < 1e-3 and max(map(abs, values)) < 0.01
        return [(self.place(value), _scientific(value) if is_tiny and value else f"{value:,.7g}") for value in values]


def _scientific(value: float) -> str:
    digits, _, exponent = f"{value:e}".partition("e")
    return f"{float(digits):g}e{int(exponent)}"
