"""A classifier's figures beside its baselines', as a table for the terminal and for the report."""

from collections.abc import Mapping
from typing import Any

_NAMES = {"majority": "majority", "tfidf": "TF-IDF"}
_ERRORS, _SHARES = ("log_loss", "rmse", "mae"), ("accuracy", "macro_f1")


def baseline_table(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. After a baseline's figure come the tuned model's lead, and what that shows."""
    tuned, baselines, rows = result["tuned"], result["baselines"], []
    names = _NAMES | ({"majority": "mean"} if "rmse" in tuned else {})
    for name, interval in tuned.get("intervals", {}).items():
        form = ".1%" if name in _SHARES else ".4f"
        rows.append(row := [name, f"{tuned[name]:{form}}", _span(interval, form)])
        for own in baselines.values():
            lead = own["difference"].get(name)
            row += [f"{own[name]:{form}}", _span(lead, f"+{form}"), _verdict(name, lead)] if lead else [""] * 3
    others = (word for name in baselines for word in (names[name], "tuned minus that", ""))
    return ["", "tuned", "95% interval", *others], rows


def _span(interval: Mapping[str, Any], form: str) -> str:
    return "none" if interval["low"] is None else f"{interval['low']:{form}} to {interval['high']:{form}}"


def _verdict(name: str, lead: Mapping[str, Any]) -> str:
    if lead["low"] is None or lead["low"] <= 0 <= lead["high"]:
        return "unclear"
    return "better" if (lead["value"] < 0) == (name in _ERRORS) else "worse"
