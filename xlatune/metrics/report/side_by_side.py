"""The pages that show several models: of a comparison, and of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from xlatune.metrics.report.charts import charts_of_several
from xlatune.metrics.report.templates import MOST_ANSWERS, images_in, macros
from xlatune.metrics.verdicts import FLATTERED, comparison_table, settings_table, trials_table

Lines = Sequence[Mapping[str, Any]]


def comparison_page(result: Mapping[str, Any], histories: Mapping[str, Lines], answers: Sequence[Lines]) -> str:
    """`answers` has each model's lines, for the same questions."""
    names, seen = [own["name"] for own in result["models"]], result["seen_in_training"]
    lead = f"{len(names)} models on {result['examples']:,} examples. A difference is from the first."
    lead += f" {seen:,} more are left out, since not all models held them out." * bool(seen)
    tables = [
        (name, comparison_table(own), 2) for name, own in [("", result["models"]), *result.get("sets", {}).items()]
    ]
    telling = sorted(zip(*answers, strict=True), key=_sameness)[:MOST_ANSWERS]
    shown = [
        (own[0], images_in(own[0]), list(zip(names, (one["tuned"] for one in own), strict=True))) for own in telling
    ]
    charts, page = charts_of_several(histories), macros("side_by_side").page
    return str(page("Comparison", lead, tables, result["notes"], charts, shown, settings_table(result)))


def _sameness(lines: Lines) -> tuple[bool, bool]:
    marks = [[value for value in line["tuned"].values() if not isinstance(value, str)] for line in lines]
    return marks.count(marks[0]) == len(marks), len({line["tuned"]["answer"] for line in lines}) == 1


def sweep_page(title: str, sweep: Mapping[str, Any], histories: Mapping[str, Lines]) -> str:
    lead = f"The winner is {sweep['winner']}." if sweep.get("winner") else "This sweep has no winner yet."
    table = trials_table(sweep)
    tables, charts = [("", table, len(table[0]) - 3)], charts_of_several(histories)
    return str(macros("side_by_side").page(f"{title}: sweep", lead, tables, [FLATTERED], charts, [], None))
