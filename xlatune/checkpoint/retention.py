"""The checkpoints in a run's folder, in the order that they were written."""

import re
from typing import NamedTuple

from upath import UPath

from xlatune.checkpoint.format import INDEX, MODEL_FILES, Checkpoint, Damaged
from xlatune.utils import storage
from xlatune.utils.filenames import DIGESTS

_NAME = re.compile(r"checkpoint-(\d+)")
_TENSORS = re.compile(r"(weights|optimizer|buffers)-\d{5,}-\d{5,}\.safetensors")
_LEFTOVER = re.compile(r"\.(checkpoint-\d+|export)\.(partial|old)")


class Entry(NamedTuple):
    # A run that goes back to an early checkpoint leaves later ones behind, so the step alone is no order.
    attempt: int
    step: int
    name: str
    reason: str | None  # why it was saved; None if its index cannot be read


def folder_of(output: UPath, step: int) -> UPath:
    return output / f"checkpoint-{step}"


def draft_of(output: UPath, step: int) -> UPath:
    return output / f".checkpoint-{step}.partial"


def entries(output: UPath) -> list[Entry]:
    """Oldest first. One with no readable index counts as of the latest attempt, so that a resume reports it."""
    sound, unreadable = [], []
    for folder in storage.children(output):
        if match := _NAME.fullmatch(folder.name):
            try:
                index = Checkpoint(folder).index
                sound.append(Entry(index["sitting"], index["step"], folder.name, index["reason"]))
            except Damaged:
                if own_parts(folder) and (storage.is_local(folder) or (folder / INDEX).exists()):  # not a cut upload
                    unreadable.append((int(match[1]), folder.name))
    latest = max((entry.attempt for entry in sound), default=0)
    return sorted(sound + [Entry(latest, step, name, None) for step, name in unreadable], key=lambda entry: entry[:3])


def own_parts(folder: UPath) -> list[str]:
    """What xlatune wrote into a checkpoint's folder, the index first. A callback or the user may have added more."""
    names = [path.name for path in storage.children(folder)]
    tensors = [name for name in names if _TENSORS.fullmatch(name)]
    return [name for name in (INDEX, MODEL_FILES, DIGESTS) if name in names and (tensors or INDEX in names)] + tensors


def foreign(output: UPath) -> list[str]:
    """Folders that have a checkpoint's name and are another program's."""
    named = (folder for folder in storage.children(output) if _NAME.fullmatch(folder.name))
    return [folder.name for folder in named if storage.children(folder) and not own_parts(folder)]


def discard(folder: UPath) -> None:
    """It stops being a checkpoint in one move, and only then loses its files. What others put into it stays."""
    parts = own_parts(folder)
    if parts and storage.is_local(folder) and len(parts) == len(storage.children(folder)):
        aside = folder.with_name(f".{folder.name}.old")
        storage.remove(aside)
        storage.remove(folder.rename(aside))
        return
    for name in parts:
        storage.remove(folder / name)
    storage.remove_if_empty(folder)


def commit(draft: UPath, final: UPath) -> None:
    """On a disk."""
    discard(final)
    if not final.exists():
        storage.move_into_place(draft, final)
        return
    for name in reversed(own_parts(draft)):
        storage.move_into_place(draft / name, final / name)
    storage.remove(draft)


def sweep(output: UPath) -> None:
    """Remove what a killed run left half-written or half-deleted."""
    for folder in storage.children(output):
        if _LEFTOVER.fullmatch(folder.name):
            storage.remove(folder)
        elif _NAME.fullmatch(folder.name) and not storage.is_local(folder) and not (folder / INDEX).exists():
            discard(folder)


def surplus(saved: list[Entry], limit: int | None, best_step: int | None) -> list[str]:
    """What may go now that the last entry is verified. That one and the best always stay."""
    best = [entry for entry in saved if entry.step == best_step][-1:]
    others = [entry for entry in saved[:-1] if entry not in best]
    # One that was saved only by the clock or for its loss has served once two newer ones exist.
    passing = [entry for entry in others if entry.reason in ("minutes", "best") and entry not in saved[-2:]]
    others = [entry for entry in others if entry not in passing]
    room = len(others) if limit is None else max(0, limit - len({saved[-1], *best}))
    return [entry.name for entry in passing + others[: max(0, len(others) - room)]]
