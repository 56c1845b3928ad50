"""The loss curve as SVG, which a notebook and a browser show with no library."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLOURS = {"loss": "#1f6fb2", "eval_loss": "#d1541f"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 620, 30, 270


def loss_plot(history: Sequence[Mapping[str, Any]]) -> str:
    curves = {name: [(line["step"], line[name]) for line in history if name in line] for name in _COLOURS}
    steps, losses = zip(*([point for points in curves.values() for point in points] or [(0, 0.0)]), strict=True)
    last, low, span = max(*steps, 1), min(losses), max(losses) - min(losses) or 1.0

    def place(step: float, loss: float) -> tuple[float, float]:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1), round(
            _BOTTOM - (_BOTTOM - _TOP) * (loss - low) / span, 1
        )

    parts = ['<rect width="640" height="310" fill="white"/>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        step, loss = round(share * last), low + share * span
        x, y = place(step, loss)
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{loss:.3f}</text>')
        parts.append(f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{step}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="304" text-anchor="middle">step</text>')
    for number, (name, points) in enumerate(item for item in curves.items() if item[1]):
        colour, places = _COLOURS[name], [place(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places if len(places) < 60]
        parts.append(f'<text x="{_LEFT + 140 * number}" y="18" fill="{colour}">{name} {points[-1][1]:.4f}</text>')
    frame = 'xmlns="http://www.w3.org/2000/svg" width="640" height="310" font-family="sans-serif" font-size="12"'
    return f"<svg {frame}>{''.join(parts)}</svg>"
