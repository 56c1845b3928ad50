"""sweep.json and the sweep's report, kept up to date by the first process."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from upath import UPath

from xlatune.checkpoint.folds import fold_name, read_folds
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.sweeps import read_sweep
from xlatune.config.criterion import Criterion
from xlatune.config.grid import Trial
from xlatune.errors import UserError
from xlatune.metrics.report.side_by_side import sweep_page
from xlatune.result import read_history
from xlatune.utils import storage
from xlatune.utils.filenames import COMPARISON, COMPARISON_PAGE, REPORT, SWEEP, holds_model


def begun(output: UPath, trials: Sequence[Trial], criterion: Criterion) -> dict[str, Any]:
    """Values that the folder has met keep their trial, so a grid can grow. It writes nothing."""
    with storage.reading_from(output):
        if read_run(output) or read_folds(output) or holds_model(output):
            raise UserError(f"{output} holds a run or a model. Give the sweep a folder of its own as output_dir.")
        if foreign := (manifest := Manifest(output)).foreign([SWEEP, REPORT]):
            raise manifest.refusal(foreign)
        earlier = read_sweep(output) or {"trials": [], "finished": True}
    known = [*earlier["trials"], *earlier.get("outside_the_grid", ())]
    taken = {one["name"] for one in known}
    free = (name for name in map("trial-{}".format, itertools.count(1)) if name not in taken)
    entries = []
    for trial in trials:
        entry = next((one for one in known if one["settings"] == trial.values), None)
        entries.append(entry or {"name": next(free), "settings": trial.values, "state": "waiting"})
    judging = {"metric": criterion.name, "greater_is_better": criterion.sign < 0}
    others = [one for one in known if one not in entries]
    return {"finished": earlier["finished"], **judging, "trials": entries, "outside_the_grid": others}


def write(output: UPath, record: dict[str, Any]) -> None:
    histories = {}
    for one in record["trials"]:
        with suppress(OSError, ValueError):
            folder = output / one["name"]
            histories[one["name"]] = read_history(folder / fold_name(1) if read_folds(folder) else folder)
    page = sweep_page(output.name, record, histories)
    write_own(output, {SWEEP: json.dumps(record, indent=2).encode(), REPORT: page.encode()})


def remove_comparison(output: UPath) -> None:
    """It tells of models that are about to change."""
    with storage.writing_to(output):
        manifest = Manifest(output)
        manifest.remove([name for name in (COMPARISON, COMPARISON_PAGE) if manifest.is_ours(name)])
