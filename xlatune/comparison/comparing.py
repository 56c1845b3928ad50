"""A comparison, top to bottom. Each model has a backend to itself, as it has in `xlatune eval`.

The imports inside functions are on purpose: transformers comes after a backend has started.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial, reduce
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
from upath import UPath

from xlatune.checkpoint import migrations
from xlatune.checkpoint.folds import runs_in
from xlatune.checkpoint.sweeps import read_sweep
from xlatune.comparison.contenders import Contender, contenders_of
from xlatune.config import groups
from xlatune.errors import UserError
from xlatune.metrics.verdicts import FLATTERED
from xlatune.result import read_history
from xlatune.training.launch import run_task
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import COMPARISON, COMPARISON_PAGE

if TYPE_CHECKING:
    from xlatune.comparison.measuring import Measured, Survey

_OF_AN_ATTEMPT = [e.name for group in (groups.OutputSettings, groups.HardwareSettings) for e in fields(group)]
_OF_AN_ATTEMPT += ["max_minutes", "overwrite_output_dir", "resume_from_checkpoint"]


def compare(sources: Sequence[str], changes: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what comparison.json holds."""
    contenders = contenders_of(sources, changes, given)
    lead = next(one for one in contenders if one.decides)
    surveys = run_task(lead.config, partial(_on_backend, "survey", contenders=contenders))
    output = _folder(sources, given["output_dir"])
    records, seen = _shared_records(contenders, surveys)
    from xlatune.comparison.differences import aligned, figures_of, question_of

    first = run_task(lead.config, partial(_on_backend, "measure", options=lead.options, records=records, asked=None))
    same = {"records": first.records, "asked": set(map(question_of, first.lines))}
    models = aligned(
        [
            first if one is lead else run_task(one.config, partial(_on_backend, "measure", options=one.options, **same))
            for one in contenders
        ]
    )
    table = partial(figures_of, contenders, models, surveys[0].task)
    result = {
        "examples": len(first.records),
        "seen_in_training": seen,
        "models": table(np.full(len(first.records), True)),
    }
    if sets := {name: table(first.sets == name) for name in dict.fromkeys(first.sets.tolist()) if name}:
        result["sets"] = sets
    result |= {"settings": _differing_settings(contenders), "notes": _notes(contenders, surveys, result["models"])}  # type: ignore[arg-type]
    _write(output, result, contenders, models)
    return result


def _on_backend(name: str, *args: Any, **kwargs: Any) -> Any:
    return resolve_name(f"xlatune.comparison.measuring:{name}")(*args, **kwargs)


def _folder(sources: Sequence[str], named: str | None) -> UPath:
    from xlatune.checkpoint.ownership import Manifest

    is_a_sweep = len(sources) == 1 and read_sweep(storage.locate(sources[0]))
    folder = storage.locate(named or (sources[0] if is_a_sweep else "comparison"))
    with storage.reading_from(folder):
        if (folder / "checkpoint.json").exists() or folder.is_file():
            raise UserError(f"{folder} is a file or a checkpoint. Give --output_dir a folder of its own.")
        if foreign := (manifest := Manifest(folder)).foreign([COMPARISON, COMPARISON_PAGE]):
            raise manifest.refusal(foreign)
    return folder


def _shared_records(contenders: Sequence[Contender], surveys: Sequence[Survey]) -> tuple[np.ndarray, int]:
    """Those that no model was trained on, and how many of the deciding run's are left out for that."""
    lead = next(survey for one, survey in zip(contenders, surveys, strict=True) if one.decides)
    shared = reduce(np.intersect1d, (one.records for one in surveys))
    unseen = reduce(np.setdiff1d, (one.seen for one in surveys if one.seen is not None), shared)
    if not len(unseen):
        raise UserError(
            f"Of the {len(lead.records):,} examples, none is held out from all of these models. "
            "Give data that none has seen as --eval_dataset_name."
        )
    return unseen, len(lead.records) - len(unseen)


def _differing_settings(contenders: Sequence[Contender]) -> dict[str, list[Any]]:
    """With a value for each model. One that is no run has None."""
    each = [
        migrations.settings_in(one.record) | {"objective": one.record.get("objective", "sft")} if one.record else {}
        for one in contenders
    ]
    each = json.loads(json.dumps(each, default=str))
    names = dict.fromkeys(name for own in each for name in own if name not in _OF_AN_ATTEMPT)
    differing = (k for k in names if len({json.dumps(own[k], sort_keys=True) for own in each if k in own}) > 1)
    return {name: [own.get(name) for own in each] for name in differing}


def _notes(
    contenders: Sequence[Contender], surveys: Sequence[Survey], models: Sequence[Mapping[str, Any]]
) -> list[str]:
    notes = [
        f"Nothing tells what {one.name} was trained on, so it may have seen these examples."
        for one, survey in zip(contenders, surveys, strict=True)
        if survey.seen is None
    ]
    if teacher := getattr(contenders[0].config, "teacher_model_name_or_path", None):
        notes += [f"Each kl is from the teacher {teacher}."] * ("kl" in models[0])
    for own in models[1:]:
        if names := [
            k for k, value in own.items() if isinstance(value, float) and k in models[0] and k not in own["difference"]
        ]:
            notes.append(
                f"{own['name']} gets no difference in {' and '.join(names)}: its tokens, its loss or its reference "
                f"are not those of {models[0]['name']}. Generated answers can always be compared, with --generate."
            )
    return [*notes, FLATTERED]


def _write(output: UPath, result: dict[str, Any], contenders: Sequence[Contender], models: Sequence[Measured]) -> None:
    from xlatune.checkpoint.ownership import write_own
    from xlatune.metrics.report.side_by_side import comparison_page

    histories = {}
    for name, record in ((one.name, one.record) for one in contenders if one.record):
        with suppress(OSError, ValueError):  # a checkpoint has its log in its record
            histories[name] = read_history(storage.locate(runs_in(name)[0])) or record.get("log_history", [])
    objectives = {one.name: one.record.get("objective", "sft") for one in contenders if one.record}
    if len({*objectives.values()}) > 1:  # each has a loss of its own, and those share no chart
        for name, lines in histories.items():
            renamed = {"eval_loss": f"eval_loss of {objectives[name]}"}
            histories[name] = [{renamed.get(k, k): v for k, v in line.items() if k != "loss"} for line in lines]
    page = comparison_page(result, histories, [one.lines for one in models])
    write_own(output, {COMPARISON: json.dumps(result, indent=2).encode(), COMPARISON_PAGE: page.encode()})
    say(f"Wrote {COMPARISON} and {COMPARISON_PAGE} to {output}.")
