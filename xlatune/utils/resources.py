"""Check for host memory and disk before they are needed. The kernel's own answer is a kill with no message."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from xlatune.errors import UserError


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container's limit counts too, in either version of cgroups. psutil sees only the host."""
    free = psutil.virtual_memory().available
    for limit, counts, held in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):  # no such file, or the word "max"
            used = dict(line.split() for line in (cgroup / counts).read_text().splitlines())[held]
            free = min(free, int((cgroup / limit).read_text()) - int(used))
    return free


def check_memory(needed: int, more_remedies: str = "") -> None:
    if needed > (free := free_memory()):
        raise UserError(
            f"Loading this model takes {size_text(needed)} of this host's memory, and {size_text(free)} is free. "
            "Set use_peft (and load_in_4bit), use optim=adafactor or fewer devices, or take a host with more RAM."
            + more_remedies
        )


def check_disk(folder: str, needed: int, what: str, remedy: str) -> None:
    existing = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise UserError(f"{what} {size_text(needed)} in {folder}, and {size_text(free)} is free there. {remedy}")
