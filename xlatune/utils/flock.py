"""The kernel's lock on a file, which ends with the process that holds it.

filelock is of no use here. On a mount with no flock it turns to a lock file, which outlives a killed run.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def flocked(path: str | os.PathLike[str], waits: bool = True) -> Iterator[bool]:
    """Yields false, holding nothing, where the file system has no locks. Raises BlockingIOError if it may not wait."""
    handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield _lock(handle, waits)
    finally:
        os.close(handle)


def _lock(handle: int, waits: bool) -> bool:
    if os.name != "posix":
        return False
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
