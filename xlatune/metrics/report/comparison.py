"""evaluation.json as tables of the base model beside the tuned one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from xlatune.metrics import verdicts

# Each with the count that it is taken over.
_METRICS = {
    "kl": ("KL from the teacher", "examples"),
    "loss": ("Loss", "examples"),
    "reward": ("Reward", "examples"),
    "rewards/accuracies": ("Preference accuracy", "examples"),
    "rewards/margins": ("Reward margin", "examples"),
    "chosen_is_likelier": ("Pairs whose chosen answer is likelier", "examples"),
    "mean_token_accuracy": ("Token accuracy", "examples"),
    "exact_match": ("Exact match", "answers"),
    "stopped": ("Answers that stop", "answers"),
    "tool_calls_parsed": ("Tool calls that parse", "tool_calls"),
    "tool_calls_matched": ("Tool calls that match", "tool_calls"),
}


class Row(NamedTuple):
    label: str
    over: str
    base: str
    tuned: str
    difference: str
    interval: str
    verdict: str  # better, worse or unclear. Empty if there is no interval to tell by
    teacher: str = ""


def tables_of(evaluation: Mapping[str, Any]) -> list[tuple[str | None, list[Row]]]:
    """That of all the data, then each named set's."""
    base, tuned, teacher = evaluation["base"], evaluation["tuned"], evaluation.get("teacher") or {}
    named = [
        (name, _rows(base["sets"][name], scores, teacher.get("sets", {}).get(name, {})))
        for name, scores in (tuned.get("sets") or {}).items()
    ]
    return [(None, _rows(base, tuned, teacher)), *named]


def _rows(base: Mapping[str, Any], tuned: Mapping[str, Any], teacher: Mapping[str, Any]) -> list[Row]:
    own = [k for k in tuned if (k.startswith("rewards/") or k in tuned.get("metric_funcs", ())) and k not in _METRICS]
    return [
        _row(name, base, tuned, teacher.get(name))
        for name in (*_METRICS, *own)
        if None not in (base.get(name), tuned.get(name))
    ]


def _row(name: str, base: Mapping[str, Any], tuned: Mapping[str, Any], taught: float | None) -> Row:
    own = (f"Reward {name.partition('/')[2]}", "examples") if name.startswith("rewards/") else (name, "answers")
    label, counted = _METRICS.get(name, own)
    over = f"{tuned[counted]:,} {counted.replace('_', ' ')}" if counted in tuned else ""
    level, change = (f"{{:{sign}{verdicts.form_of(name)}}}" for sign in ("", "+"))
    difference = (tuned.get("difference") or {}).get(name) or {"value": tuned[name] - base[name]}
    low, high, interval, verdict = difference.get("low"), difference.get("high"), "", ""
    if low is not None and high is not None:
        interval = f"{change.format(low)} to {change.format(high)}"
        verdict = verdicts.verdict(name, difference, tuned)
    levels = level.format(base[name]), level.format(tuned[name])
    return Row(
        label,
        over,
        *levels,
        change.format(difference["value"]),
        interval,
        verdict,
        "" if taught is None else level.format(taught),
    )
