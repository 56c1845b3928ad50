"""The folder of a run in folds: a record, and an ordinary run for each fold."""

import json
from contextlib import suppress
from typing import Any

from upath import UPath

from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.sweeps import read_sweep
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.filenames import FOLDS


def fold_name(number: int) -> str:
    return f"fold-{number}"


def read_folds(folder: UPath) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / FOLDS).read_bytes())
        if isinstance(record["folds"], int) and not read_run(folder):
            return record
    return None


def runs_in(source: str) -> list[str]:
    """The folds' folders, or else the one that is given."""
    folder = storage.locate(source)
    with storage.reading_from(folder):
        if not (record := read_folds(folder)):
            return [source]
    if not record.get("finished"):
        raise UserError(f"The folds in {folder} are not all trained. Run its command again, or give one fold's folder.")
    return [f"{source.rstrip('/')}/{fold_name(number)}" for number in range(1, record["folds"] + 1)]


def check_is_one_model(folder: UPath, remedy: str | None = None) -> None:
    if sweep := read_sweep(folder):
        one = f"its winner, {folder / sweep['winner']}" if sweep.get("winner") else "one of them"
        raise UserError(f"{folder} holds the trials of a sweep. {remedy or f'Give {one}.'}")
    if read_folds(folder):
        remedy = remedy or f"Give one of them, such as {folder / fold_name(1)}."
        raise UserError(f"{folder} holds a model for each fold. {remedy}")
