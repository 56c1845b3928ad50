"""The log's lines as charts: which curves share one."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from markupsafe import Markup

from xlatune.metrics.log import STEP_KEYS
from xlatune.metrics.plot import COLOURS, Point, chart, series_in

SIZE = 480, 280
_TITLES = {"loss": "Loss", "mean_token_accuracy": "Token accuracy"}
_TITLES |= {"learning_rate": "Learning rate", "grad_norm": "Gradient norm"}
_OF_ROLLOUTS = {"reward": "Reward", "completions/mean_length": "Answer length", "entropy": "Entropy"}
_OF_ROLLOUTS |= {
    "frac_reward_zero_std": "Groups with equal rewards",
    "completions/clipped_ratio": "Answers that are cut",
}
_TOO_FINE = ("/std", "/min_length", "/max_length", "_terminated_length", "num_tokens", "/low_mean", "/high_mean")


class Chart(NamedTuple):
    title: str
    svg: Markup
    legend: list[tuple[str, float, str]]  # each curve's key, its latest value and its colour


def charts_of(history: Sequence[Mapping[str, Any]]) -> list[Chart]:
    series = series_in(history)
    return [_chart(title, {key: series[key] for key in keys}) for title, keys in _grouped(list(series)) if keys]


def charts_of_several(histories: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[Chart]:
    """One for each figure, with a curve for each run."""
    series = {name: series_in(history) for name, history in histories.items()}
    keys = dict.fromkeys(key for own in series.values() for key in own if not key.endswith(_TOO_FINE))
    trained = [key for key in ("reward", "loss") if key in keys][:1]
    titles = [*(key for key in keys if key.startswith("eval_")), *trained]
    return [_chart(key, {name: own.get(key, []) for name, own in series.items()}) for key in titles]


def _chart(title: str, curves: dict[str, list[Point]]) -> Chart:
    """The page has its own legend, which can wrap a long name. So no user's text is in the picture."""
    colours = {key: colour for key, colour in zip(curves, cycle(COLOURS)) if curves[key]}
    numbered = {str(number): curves[key] for number, key in enumerate(colours)}
    from_zero = bool(curves.keys() & {"learning_rate", "grad_norm"})
    svg = chart(numbered, SIZE, from_zero=from_zero, colours=list(colours.values()))
    legend = [(key, curves[key][-1][1], colour) for key, colour in colours.items()]
    return Chart(title, inline(svg), legend)


def inline(svg: str) -> Markup:
    return Markup(f'<svg viewBox="0 0 {SIZE[0]} {SIZE[1]}" role="img">' + svg[svg.index("<g>") :])


def _grouped(keys: list[str]) -> list[tuple[str, list[str]]]:
    """A metric of training beside that of evaluation, then the named sets. Speeds are left out."""
    own = [key for key in keys if key not in (*STEP_KEYS, *_TITLES) and not key.startswith("eval_")]
    metrics, judged = ["loss", "mean_token_accuracy", *own], "loss"
    if {"frac_reward_zero_std", "eval_frac_reward_zero_std"} & {*keys}:
        keys = [key for key in keys if not key.endswith(_TOO_FINE)]
        metrics, judged = list(dict.fromkeys([*_OF_ROLLOUTS, *(key for key in own if key in keys), "loss"])), "reward"
    own += [name for name in ("log_loss",) if f"eval_{name}" in keys]
    ends = (key[5:] for key in keys if key.startswith("eval_") and key.endswith(f"_{judged}"))
    named = [end.removesuffix(f"_{judged}") for end in ends if end not in (*metrics, *own, judged)]
    sets = [name for name in named if not any(f"{name}_{judged}" == f"{other}_{m}" for other in named for m in own)]
    groups = []
    for metric in metrics:
        title = (_TITLES | _OF_ROLLOUTS | {"rewards/accuracies": "Preference accuracy"}).get(metric, metric)
        groups.append((title, [metric, f"eval_{metric}"]))
        groups.append((f"{title} of each evaluation set", [f"eval_{name}_{metric}" for name in sets]))
    taken = {key for _, group in groups for key in group}
    groups += [(key, [key]) for key in keys if key.startswith("eval_") and key not in taken]
    groups += [(_TITLES[key], [key]) for key in ("learning_rate", "grad_norm")]
    return [(title, [key for key in group if key in keys]) for title, group in groups]
