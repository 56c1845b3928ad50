"""Where each `train()` of one trainer runs: the first in output_dir, the next in its folder train-2, and so on.

A script that is run again then finds each of its runs, finished or not, where it left it.
"""

import json
from typing import Any

from upath import UPath

from xlatune.checkpoint.moved_inputs import RESULT_IN
from xlatune.checkpoint.ownership import Manifest
from xlatune.checkpoint.record import read_run
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import RUN


def folder_of(output_dir: str, number: int) -> str:
    return output_dir if number == 1 else f"{output_dir.rstrip('/')}/train-{number}"


def result_of(output_dir: str) -> str:
    """The folder that holds a finished run's own result."""
    moved = (read_run(storage.locate(output_dir)) or {}).get(RESULT_IN)
    return f"{output_dir.rstrip('/')}/train-1" if moved else output_dir


def record_of(output_dir: str) -> dict[str, Any] | None:
    """run.json, as the run wrote it."""
    run = read_run(storage.locate(output_dir))
    return run and {name: value for name, value in run.items() if name != RESULT_IN}


def keep_first_result(output: UPath) -> None:
    """Before a later model takes its place. The second run began from it, and cannot be resumed without it."""
    run, kept = read_run(output), output / "train-1"
    if not run or RESULT_IN in run:
        return
    names = [*(name for name in run["model_files"] if (output / name).exists()), RUN]
    with storage.writing_to(output):
        manifest = Manifest(kept)
        if foreign := manifest.foreign(names):
            raise manifest.refusal(foreign)
        stale = [name for name in manifest.files if name not in names and manifest.is_ours(name)]
        for name in stale:
            storage.remove(kept / name)
        manifest.record({name: {} for name in names}, gone=stale)
        for name in names:
            storage.write_verified(kept / name, storage.blocks(output / name))
        storage.replace(output / RUN, json.dumps(run | {RESULT_IN: kept.name}, indent=2).encode())
    say(f"The result of the first train() is kept in {kept}.")
