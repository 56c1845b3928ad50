"""Where a saved run's inputs may be now. It imports no torch, and whoever takes a place checks its content."""

import glob
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from upath import UPath

from xlatune.checkpoint import migrations
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.filenames import MANIFEST, RUN, is_weights

RESULT_IN = "result_in"  # a key of run.json, once a trainer has saved a later train()'s model in the run's place


def run_of_model(source: str) -> str:
    """The folder of the run that made the model in `source`."""
    folder = storage.locate(source)
    with storage.reading_from(folder):
        if RESULT_IN not in _read(folder / RUN):
            return source
        own, rounds = _weights(folder), [path for path in storage.children(folder) if path.name.startswith("train-")]
        found = next((path.name for path in rounds if own and _weights(path) == own), None)
    if not found:
        raise UserError(
            f"{folder} holds what a script saved after a later train(), and that is no finished run's result. It loads "
            f"as it is. For a run, give one of its folders: {', '.join(sorted(path.name for path in rounds))}."
        )
    say(f"The model in {folder} is that of its run {found}.")
    return f"{source.rstrip('/')}/{found}"


def earlier_rounds(source: UPath) -> list[str]:
    """For a trainer's later train(), the folders that may hold the result which it began from."""
    run = run_folder(source)
    if not (match := re.fullmatch(r"train-(\d+)", run.name)):
        return []
    return [str(folder) for folder in (run.parent / f"train-{int(match[1]) - 1}", run.parent) if folder.exists()]


def _read(path: UPath) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _weights(folder: UPath) -> set[str]:
    """Their checksums."""
    files = _read(folder / MANIFEST).get("files", {})
    return {about["xxh3_128"] for name, about in files.items() if is_weights(name) and "xxh3_128" in about}


def run_folder(source: UPath) -> UPath:
    """Of a run's folder or one of its checkpoints."""
    return source if (source / RUN).exists() else source.parent


def unmoved(name: str, record: Mapping[str, Any]) -> list[str]:
    """A relative path means what it meant where the run was started. Else it is taken from here."""
    return _existing([os.path.join(at, os.path.expanduser(name)) for at in (migrations.working_folder(record), "")])


def places(name: str, record: Mapping[str, Any], source: UPath) -> list[str]:
    """Those that exist: where it was, and then where it would be had it moved with the run. Empty for a hub id."""
    output = record["settings"]["output_dir"]
    if "://" in name or "://" in output or not storage.is_local(source):
        return unmoved(name, record)
    then, run = (os.path.join(migrations.working_folder(record), os.path.expanduser(path)) for path in (name, output))
    now = run_folder(source).path
    moved = (os.path.join(folder, os.path.relpath(then, run)) for folder in (now, os.path.realpath(now)))
    return _existing([*unmoved(name, record), *map(os.path.normpath, moved)])


def of_base(record: Mapping[str, Any], source: UPath) -> list[str]:
    """A hub id stands for itself. Empty if the base model is lost."""
    base = record["base_model"]
    return places(base, record, source) if os.path.isabs(base) else [base]


def _existing(paths: list[str]) -> list[str]:
    found: dict[str, str] = {}
    for path in paths:
        if os.path.exists(path) or glob.glob(path, recursive=True):
            found.setdefault(os.path.realpath(path), os.path.abspath(path))
    return list(found.values())
