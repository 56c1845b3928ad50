"""Tell what runs have written from the data that lies beside it."""

import json
import os
import re
from typing import Any

from upath import UPath

from xlatune.utils import storage
from xlatune.utils.filenames import MANIFEST, progress_of

_OF_A_RUN = re.compile(
    r"checkpoint-\d+|tensorboard|profile|wandb|metrics\.jsonl|(run|checkpoint|trainer_state|(train|eval|all)_results)\.json|"
    r"((adapter|generation|tokenizer|preprocessor|processor)_)?config\.json|model\.safetensors\.index\.json|"
    r"(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt|"
    r"\..*|README\.md|loss\.svg|.*\.(safetensors|jinja|model)"
)


def place(path: UPath) -> str:
    """The same for every spelling of a path, and every link to it."""
    return os.path.realpath(path.path) if storage.is_local(path) else path.fs.unstrip_protocol(path.path).rstrip("/")


def _facts(path: UPath) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            facts = json.loads(file.read(2**24))  # a user's run.json may be a data set of any size
    except (OSError, ValueError, RecursionError):
        return {}
    return facts if isinstance(facts, dict) else {}


def _recorded(folder: UPath, names: set[str]) -> set[str] | None:
    """What xlatune says that it wrote into a folder that holds `names`. None if it wrote nothing there."""
    record, run, index = (
        _facts(folder / name) if name in names else {} for name in (MANIFEST, "run.json", "checkpoint.json")
    )
    if not run.keys() >= {"fingerprints", "settings"}:
        run = {}
    if not (MANIFEST in names or run or index.get("format") == "xlatune-checkpoint"):
        return None
    # A run's own list of its files leaves out the samples.
    has_samples = MANIFEST not in names and run.get("finished") and run["settings"].get("sample_prompts")
    return {*record.get("files", ()), *run.get("model_files", ()), *(["samples.jsonl"] if has_samples else [])}


def is_of_a_run(name: str) -> bool:
    return any(_OF_A_RUN.fullmatch(part) for part in name.split("/"))


def written(root: UPath, names: list[str], output_dir: str) -> dict[str, str]:
    """Of the files below `root`, those that are no data, each with the name to report: its own, or its folder's."""
    children: dict[str, set[str]] = {}
    for name in names:
        parts = name.split("/")
        for depth, part in enumerate(parts):
            children.setdefault("/".join(parts[:depth]), set()).add(part)
    # Opening a URL needs its client, which a look at local data should not.
    is_elsewhere = storage.is_local(root) and "://" in output_dir.removeprefix("file://")
    top, own = place(root), None if is_elsewhere else place(storage.locate(output_dir))
    # An output_dir around the data folder cannot be left out whole.
    whole = () if own is None or f"{top}/".startswith(os.path.join(own, "")) else (f"{own}/",)
    folders = [
        f"{folder}/"
        for folder, inside in sorted(children.items())
        if folder and (f"{place(root / folder)}/".startswith(whole) or _recorded(root / folder, inside) is not None)
    ]
    recorded = _recorded(root, children.get("", set()))
    if recorded is not None or top == own:
        mine = [name for name in children.get("", ()) if name in (recorded or ()) or _OF_A_RUN.fullmatch(name)]
        folders = [f"{name}/" for name in mine] + folders
    found = {}
    for name in names:
        if folder := next((folder for folder in folders if f"{name}/".startswith(folder)), None):
            found[name] = name if folder == f"{name}/" else folder
        elif progress_of(name.rpartition("/")[2]) in children[name.rpartition("/")[0]]:
            found[name] = name
    return found
