"""Figures and their intervals in words, for the terminal and for the report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xlatune.config.criterion import OF_ANSWERS, is_an_error

FLATTERED = (
    "A winner that is chosen on these examples is flattered by them. For a figure to report, evaluate it on other data."
)
_NAMES = {"majority": "majority", "tfidf": "TF-IDF"}
_SHARES = (*OF_ANSWERS, "accuracy", "macro_f1", "mean_token_accuracy", "rewards/accuracies", "chosen_is_likelier")


def form_of(name: str) -> str:
    return "z.1%" if name in _SHARES else "z.4f"


def baseline_table(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. After a baseline's figure come the tuned model's lead, and what that shows."""
    tuned, baselines, rows = result["tuned"], result["baselines"], []
    names = _NAMES | ({"majority": "mean"} if "rmse" in tuned else {})
    for name, interval in tuned.get("intervals", {}).items():
        form = form_of(name)
        rows.append(row := [name, f"{tuned[name]:{form}}", span(interval, form)])
        for own in baselines.values():
            lead = own["difference"].get(name)
            row += [f"{own[name]:{form}}", span(lead, f"+{form}"), verdict(name, lead, tuned)] if lead else [""] * 3
    others = (word for name in baselines for word in (names[name], "tuned minus that", ""))
    return ["", "tuned", "95% interval", *others], rows


def comparison_table(models: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows: for each figure, one for each model. A difference is from the first."""
    rows = []
    for name in (name for name, value in models[0].items() if isinstance(value, float)):
        form = form_of(name)
        for own in models:
            rows.append([name * (own is models[0]), own["name"], f"{own[name]:{form}}" if name in own else "none"])
            lead = own["difference"].get(name)
            rows[-1] += (
                [f"{lead['value']:+{form}}", span(lead, f"+{form}"), verdict(name, lead, own)] if lead else [""] * 3
            )
    return ["", "model", "figure", "difference", "95% interval", ""], rows


def settings_table(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Of a comparison: the settings that differ."""
    rows = [[name, *map(as_text, values)] for name, values in result["settings"].items()]
    return ["setting", *(own["name"] for own in result["models"])], rows


def trials_table(sweep: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    names, rows = list(sweep["trials"][0]["settings"]), []
    for one in sweep["trials"]:
        figure = "" if one.get("figure") is None else f"{one['figure']:{form_of(sweep['metric'])}}"
        state = "winner" if one["name"] == sweep.get("winner") else one["state"]
        rows.append(
            [one["name"], *(as_text(one["settings"][name]) for name in names), figure, str(one.get("step", "")), state]
        )
    return ["", *names, sweep["metric"], "step", ""], rows


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def span(interval: Mapping[str, Any], form: str) -> str:
    return "none" if interval["low"] is None else f"{interval['low']:{form}} to {interval['high']:{form}}"


def verdict(name: str, lead: Mapping[str, Any], figures: Mapping[str, Any]) -> str:
    """`figures` are those of the model that has the lead."""
    if lead["low"] is None or lead["low"] <= 0 <= lead["high"]:
        return "unclear"
    usual = {"greater_is_better": name.startswith("rewards/") or not is_an_error(name)}
    is_maximised = figures.get("metric_funcs", {}).get(name, usual)["greater_is_better"]
    return "better" if (lead["value"] > 0) == is_maximised else "worse"
