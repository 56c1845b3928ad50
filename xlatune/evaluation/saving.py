"""Where an evaluation's figures and answers are kept."""

import json
import os
from collections.abc import Sequence
from typing import Any

from upath import UPath

from xlatune.checkpoint.format import INDEX
from xlatune.checkpoint.identity import LENGTH, Identity
from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.checkpoint.record import read_run
from xlatune.errors import RunError, UserError
from xlatune.metrics.report import write_report
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import ANSWERS, EVALUATION


def check_folder(source: UPath, output_dir: str | None, has_answers: bool) -> None:
    """Before any work. A folder that the user names must take the files."""
    if not output_dir:
        return
    folder = storage.locate(output_dir)
    real = storage.locate(os.path.realpath(folder.path)) if storage.is_local(folder) else folder
    with storage.reading_from(folder):
        if any(_is_checkpoint(place) for place in (real, *real.parents[:2])):
            raise UserError(f"{folder} is a checkpoint or lies in one, and that is never changed. Choose another.")
        if read_run(folder) and not storage.is_same(folder, source):
            raise UserError(f"{folder} holds another run's result. Give --output_dir a folder of its own.")
        if foreign := (manifest := Manifest(folder)).foreign([EVALUATION, *[ANSWERS] * has_answers]):
            raise manifest.refusal(foreign)
        there = next(place for place in (real, *real.parents) if place.exists()) if storage.is_local(real) else None
    if there and not (there.is_dir() and os.access(there.path, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write to {folder}: {there} is no folder that you may write to. Choose another.")


def _is_checkpoint(folder: UPath) -> bool:
    try:
        return json.loads((folder / INDEX).read_bytes())["format"] == "xlatune-checkpoint"
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write(
    source: UPath, facts: dict[str, Any], output_dir: str | None, result: dict[str, Any], lines: Sequence[Any]
) -> None:
    """`facts` are of the model that was evaluated. The figures are printed in any case."""
    folder = storage.locate(output_dir) if output_dir else source
    run = read_run(folder)
    if not output_dir and not run:
        say("A checkpoint or a plain model is left as it is. To keep the figures and the answers, give --output_dir.")
        return
    if run and not _still_holds(run, facts):
        say(f"The evaluation is not saved, since the model in {folder} is no longer the one that was evaluated.")
        return
    files = {EVALUATION: json.dumps(result, indent=2).encode()}
    if lines:
        files[ANSWERS] = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
    try:
        write_own(folder, files, of_model=True)
        if not lines and (manifest := Manifest(folder)).is_ours(ANSWERS):  # they belong to the figures that went
            with storage.writing_to(folder):
                manifest.remove([ANSWERS])
    except (UserError, RunError) as error:
        warn(f"The evaluation is not saved: {error} To save it elsewhere, give --output_dir.")
        return
    if run:
        write_report(folder)
    say(f"Wrote {' and '.join(files)} to {folder}.")


def _still_holds(run: dict[str, Any], facts: dict[str, Any]) -> bool:
    """An evaluation takes no lock, so the run may have gone on meanwhile, or another have replaced it."""
    now, then = (Identity.read(record) for record in (run, facts))
    return run.get("exported_step", facts["step"]) == facts["step"] and not now.differences(then, 1, LENGTH)
