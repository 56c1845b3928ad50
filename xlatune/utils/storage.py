"""Files in a folder on a disk or at an fsspec URL."""

import errno
import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from upath import UPath

from xlatune.errors import RunError, UserError, first_line
from xlatune.utils import drive

Blocks = Iterable[bytes | memoryview]
_BLOCK = 2**24
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoScratchSpace(RunError):
    """It is no UserError, since those are caught where a result can do without its base model or a side file."""

    exit_status = UserError.exit_status


def locate(name: str) -> UPath:
    if "://" not in name:
        return UPath(os.path.abspath(os.path.expanduser(name)))
    try:
        # Other processes write here too, so a remembered listing would be stale.
        path = UPath(name, use_listings_cache=False)
        path.fs  # noqa: B018  (imports the protocol's package)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {name}: {first_line(error)}") from None
    return path


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def _protocols(path: UPath) -> set[str]:
    return {path.fs.protocol} if isinstance(path.fs.protocol, str) else set(path.fs.protocol)


def is_same(path: UPath, other: UPath) -> bool:
    """Whether two names lead to one place, through links, mounts or another spelling."""
    if is_local(path) and is_local(other):
        try:
            return os.path.samefile(path.path, other.path)
        except OSError:  # not there yet
            return os.path.realpath(path.path) == os.path.realpath(other.path)
    return _protocols(path) == _protocols(other) and posixpath.normpath(path.path) == posixpath.normpath(other.path)


def is_within(path: UPath, folder: UPath) -> bool:
    """Whether `path` is `folder` or lies in it, as it is spelled or as its links lead."""
    spellings = [path, UPath(os.path.realpath(path.path))] if is_local(path) else [path]
    return any(is_same(place, folder) for spelling in spellings for place in (spelling, *spelling.parents))


def _is_storage_error(error: Exception, folder: UPath) -> bool:
    """Each object store's client raises kinds of its own."""
    return isinstance(error, OSError) or not (is_local(folder) or isinstance(error, UserError | RunError))


@contextmanager
def writing_to(
    folder: UPath, kind: type[Exception] = RunError, other: str = "output_dir. Earlier checkpoints are unharmed."
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_storage_error(error, folder):
            raise
        is_full = getattr(error, "errno", None) in _FULL
        remedy = "The disk is full: free some space" if is_full else "Check that it exists and that you may write there"
        cause = getattr(error, "strerror", None) or first_line(error)
        raise kind(f"Cannot write to {folder}: {cause}. {remedy}, or choose another {other}") from None


@contextmanager
def reading_from(folder: UPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_storage_error(error, folder):
            raise
        raise UserError(f"Cannot read {folder}: {first_line(error)}. Check the name and your access.") from None


@contextmanager
def scratch_folder(prefix: str = "xlatune-") -> Iterator[Path]:
    """A temporary folder. If its disk fills, the error says so, whichever library was writing."""

    def failure(place: str, error: OSError) -> NoScratchSpace:
        return NoScratchSpace(
            f"Cannot write to the temporary folder{place}: {error.strerror}. "
            "Free some space there, or set TMPDIR to a folder on a larger disk."
        )

    try:
        temporary = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
    except OSError as error:
        raise failure(f" {tempfile.tempdir}" if tempfile.tempdir else "", error) from None
    with temporary as name:
        try:
            yield Path(name)
        except (UserError, NoScratchSpace):
            raise
        except Exception as error:
            if full := _lack_of_room(name, error):
                raise failure(f" {os.path.dirname(name)}", full) from None
            raise


def _lack_of_room(folder: str, error: Exception) -> OSError | None:
    """tokenizers and safetensors raise errors with no number, so a write of our own asks the disk."""
    if isinstance(error, OSError) and error.errno in _FULL and str(error.filename or folder).startswith(folder):
        return error
    try:
        Path(folder, ".probe").write_bytes(bytes(2**16))
    except OSError as found:
        return found if found.errno in _FULL else None
    return None


def write(path: UPath, blocks: Blocks) -> dict[str, Any]:
    """Write a file through to the disk, and return its size and checksum."""
    digest, size = xxhash.xxh3_128(), 0
    if is_local(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            digest.update(block)
            size += len(block)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def replace(path: UPath, content: bytes) -> dict[str, Any]:
    """Readers see the old file or the new one. An object store does that for every upload."""
    if not is_local(path):
        return write(path, [content])
    draft = path.with_name(f".{path.name}.partial")
    written = write(draft, [content])
    os.replace(draft.path, path.path)
    return written


def move_into_place(draft: UPath, final: UPath) -> None:
    """Rename a local folder so that it outlasts a power cut."""
    os.replace(draft.path, final.path)
    for folder in (final, final.parent):
        with suppress(OSError):  # not every file system can sync a folder
            handle = os.open(folder.path, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)


def blocks(path: UPath) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block


def checksum(path: UPath) -> dict[str, Any]:
    digest, size = xxhash.xxh3_128(), 0
    for block in blocks(path):
        digest.update(block)
        size += len(block)
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def fault(path: UPath, expected: dict[str, Any]) -> str | None:
    """How the file differs from what `write` returned for it, if it does."""
    try:
        found = checksum(path)
    except (FileNotFoundError, IsADirectoryError):
        return f"{path.name} is missing"
    if found["bytes"] != expected["bytes"]:
        return f"{path.name} has {found['bytes']:,} bytes of {expected['bytes']:,}"
    return None if found["xxh3_128"] == expected["xxh3_128"] else f"{path.name} fails its checksum"


def write_verified(path: UPath, blocks: Blocks) -> dict[str, Any]:
    written = write(path, blocks)
    if problem := fault(path, written):
        raise RunError(f"What was written to {path.parent} does not read back: {problem}. Check that storage.")
    return written


def remove(path: UPath) -> None:
    """A file, or a folder with all that it holds."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_local(path):
            drive.empty(path)
            path.fs.rm(path.path, recursive=True)
            return
        # At a URL `rm` takes a name for a pattern, so that run[1] would mean run1.
        for name in sorted(path.fs.find(path.path), reverse=True):
            if f"{name}/".startswith(f"{path.path}/"):
                with suppress(FileNotFoundError):
                    path.fs.rm_file(name)
        remove_if_empty(path)


def remove_if_empty(folder: UPath) -> None:
    """An object store has no folders to remove."""
    if not {"s3", "gs"} & _protocols(folder):
        with suppress(OSError):
            folder.fs.rmdir(folder.path)


def move(path: UPath, target: UPath) -> None:
    """A file."""
    if is_local(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path.path, target.path)
    else:
        write_verified(target, blocks(path))
        remove(path)


def children(folder: UPath) -> list[UPath]:
    try:
        return sorted(folder.iterdir(), key=lambda path: path.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
