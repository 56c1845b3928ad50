"""Google Drive as Colab mounts it. A write goes to a cache on the runtime's disk, and is uploaded later."""

import os
from contextlib import suppress
from pathlib import Path

from upath import UPath

_MOUNT = "/content/drive/"
_ID = "user.drive.id"  # an extended attribute. It starts with "local" until Drive has the file


def _id(path: str | Path) -> bytes | None:
    try:
        return os.getxattr(path, _ID)
    except (OSError, AttributeError):  # only Linux has the call
        return None


def is_on_drive(path: UPath) -> bool:
    return path.protocol in ("", "file", "local") and (
        os.path.realpath(path.path).startswith(_MOUNT) or any(_id(place.path) for place in (path, *path.parents))
    )


def _files(path: UPath) -> list[Path]:
    top = Path(path.path)
    return [] if top.is_symlink() else [f for f in (top, *top.rglob("*")) if f.is_file() and not f.is_symlink()]


def is_uploading(path: UPath) -> bool:
    """A file, or any in a folder. False where that cannot be known."""
    return is_on_drive(path) and any((_id(file) or b"").startswith(b"local") for file in _files(path))


def empty(path: UPath) -> None:
    """Before a removal: what is removed goes to the Trash, where it counts against the quota for 30 days."""
    for file in _files(path) if is_on_drive(path) else ():
        with suppress(OSError):
            if file.stat().st_nlink == 1:
                os.truncate(file, 0)
