"""Read a run's folder into the sections of its report. Jinja escapes all that they hold."""

import itertools
import json
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

from upath import UPath

from xlatune.checkpoint.migrations import config_class
from xlatune.checkpoint.record import read_run
from xlatune.config.criterion import Criterion
from xlatune.config.help import by_group
from xlatune.errors import UserError
from xlatune.metrics.report import charts
from xlatune.metrics.report.comparison import tables_of
from xlatune.metrics.report.diagnosis import pictures_of
from xlatune.metrics.report.templates import MOST_ANSWERS, images_in, macros
from xlatune.metrics.verdicts import as_text, baseline_table
from xlatune.result import METRICS
from xlatune.utils.filenames import ANSWERS, EVALUATION, RUN, SAMPLES


def page(output: UPath) -> str:
    if not (run := read_run(output)):
        raise UserError(f"{output} holds no {RUN} of xlatune's.")
    parts, unread, outdated, diagnoses = macros(), [], [], [run.get("diagnosis")]

    def section(name: str, render: Callable[[UPath], str]) -> str:
        """A file of that name may be cut short, or the user's own."""
        try:
            return render(output / name)
        except FileNotFoundError:
            return ""
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            unread.append(name)
            return ""

    def curves(path: UPath) -> str:
        history = list(_lines(path))
        return parts.curves(_headlines(run, history), charts.charts_of(history))

    def answers(path: UPath) -> str:
        with closing(_lines(path)) as lines:
            first = list(itertools.islice(lines, MOST_ANSWERS + 1))
        shown = [
            (a["prompt"], a["reference"], a["base"], a["tuned"], a.get("teacher"), images_in(a))
            for a in first[:MOST_ANSWERS]
        ]
        return parts.answers(shown, len(first) > MOST_ANSWERS)

    def comparison(path: UPath) -> str:
        evaluation = json.loads(path.read_bytes())
        if _is_of(run, evaluation["tuned"].get("step")):
            if "baselines" in evaluation:
                named = [
                    (name, *baseline_table(one))
                    for name, one in [(None, evaluation), *evaluation.get("sets", {}).items()]
                ]
                diagnoses.append(evaluation.get("diagnosis"))
                return parts.baselines(named, evaluation["tuned"])
            return parts.comparison(tables_of(evaluation), evaluation["tuned"])
        outdated.append(EVALUATION)
        return ""

    sections = {
        "comparison": section(EVALUATION, comparison),
        "curves": section(METRICS, curves),
        "answers": "" if outdated else section(ANSWERS, answers),
    }
    if run.get("finished"):  # a run writes them with its result
        sections["samples"] = section(SAMPLES, lambda path: parts.samples(list(map(_sample, _lines(path)))))
    if diagnosis := diagnoses[-1]:
        sections["diagnosis"] = section(EVALUATION, lambda _: parts.diagnosis(diagnosis, pictures_of(diagnosis)))
    title = run["settings"].get("run_name") or output.name
    return str(parts.page(title, run, sections, unread, _settings(run), Criterion.of(run["settings"]).words))


def _is_of(run: Mapping[str, Any], step: int | None) -> bool:
    """Whether an evaluation is of the folder's model as it is now."""
    if step is None:
        return bool(run.get("finished"))
    return step == run.get("exported_step", run.get("step", step))


def _lines(path: UPath) -> Generator[dict[str, Any], None, None]:
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):  # a killed run leaves its last line unfinished
                    raise


def _headlines(run: Mapping[str, Any], history: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    """Each a label, the figure at the step that the result is from, and the first one."""
    labels = {
        "loss": ("Training loss", "{:.4f}"),
        "eval_loss": ("Evaluation loss", "{:.4f}"),
        "eval_rewards/accuracies": ("Held-out preference accuracy", "{:.1%}"),
        "eval_accuracy": ("Held-out accuracy", "{:.1%}"),
        "eval_macro_f1": ("Held-out macro F1", "{:.1%}"),
        "eval_rmse": ("Held-out RMSE", "{:.4f}"),
        "mean_token_accuracy": ("Training token accuracy", "{:.1%}"),
        "eval_mean_token_accuracy": ("Evaluation token accuracy", "{:.1%}"),
    }
    if "num_generations" in run["settings"]:
        labels = {"reward": ("Training reward", "{:.4f}"), "eval_reward": ("Evaluation reward", "{:.4f}")}
        labels["completions/mean_length"] = "Tokens in an answer", "{:,.0f}"
    if key := Criterion.of(run["settings"]).key_in(name for line in history for name in line):
        labels.setdefault(key, (key, "{:.4f}"))
    kept, found = [line for line in history if line["step"] <= run.get("exported_step", line["step"])], []
    for key, (label, form) in labels.items():
        if lines := [line for line in kept if line.get(key) is not None]:
            first, last = lines[0], lines[-1]
            start = f"from {form.format(first[key])} at step {first['step']:,}"
            found.append(
                (label, form.format(last[key]), start if first["step"] < last["step"] else f"at step {last['step']:,}")
            )
    return found


def _sample(line: Mapping[str, Any]) -> dict[str, Any]:
    earlier = {entry["step"]: entry["answer"] for entry in line.get("earlier") or ()}
    return {"prompt": line["prompt"], "before": earlier.pop(0, None), "between": earlier, "after": line["answer"]}


def _settings(run: Mapping[str, Any]) -> dict[str, list[tuple[str, str, bool]]]:
    """By group: each name, its value, and whether that is not the default."""
    own = by_group(config_class(run))
    defaults = {e.name: json.loads(json.dumps(e.default, default=str)) for entries in own.values() for e in entries}
    group_of = {entry.name: title for title, entries in own.items() for entry in entries}
    groups: dict[str, list[tuple[str, str, bool]]] = {}
    for name, value in run["settings"].items():
        groups.setdefault(group_of.get(name, "Other"), []).append((name, as_text(value), value != defaults.get(name)))
    return groups
