"""The folder of a sweep: a record, and an ordinary run for each trial."""

import json
from contextlib import suppress
from typing import Any

from upath import UPath

from xlatune.checkpoint.record import read_run
from xlatune.utils import storage
from xlatune.utils.filenames import SWEEP


def read_sweep(folder: UPath) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / SWEEP).read_bytes())
        if all(one["name"].removeprefix("trial-").isdecimal() for one in record["trials"]) and not read_run(folder):
            return record
    return None


def ranked(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The trials that have finished with a figure, the best first."""
    done = [one for one in record["trials"] if one["state"] == "finished" and one["figure"] is not None]
    return sorted(done, key=lambda one: one["figure"], reverse=record["greater_is_better"])


def ranked_trials(source: str) -> list[str]:
    """Their folders. It is empty for what is no sweep."""
    with storage.reading_from(folder := storage.locate(source)):
        record = read_sweep(folder)
    return [f"{source.rstrip('/')}/{one['name']}" for one in ranked(record)] if record else []
