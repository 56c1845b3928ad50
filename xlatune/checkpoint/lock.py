"""Keep two runs or exports out of one folder. A killed one must not keep its successor out."""

import itertools
import json
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

import xxhash
from upath import UPath

from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import RunError, UserError
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.flock import flocked

LOCK = ".lock"
_TICKET = re.compile(r"\.lock-[0-9a-f]{16}-\d+")
LEASE_SECONDS = 30.0  # a live run renews its lease six times in this


class Lease:
    """For storage with no locks. Whether its holder lives shows in whether it changes, so no clocks are compared."""

    def __init__(self, path: UPath) -> None:
        self._path, self._owner = path, f"{socket.gethostname()}/{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""

    def _write(self, mode: Literal["wb", "r+b"] = "wb") -> None:
        with self._path.open(mode) as file:
            file.write(json.dumps({"owner": self._owner, "renewed": time.time_ns()}).encode())

    def is_held(self) -> bool:
        return self._owner.encode() in self._read()

    def acquire(self) -> bool:
        seen = self._read()
        if seen and self._lives(seen):
            return False
        seen = seen if self._read() else b""  # its run may have ended meanwhile
        # All who saw the same lease race to create one ticket, which the store grants to only one of them.
        # If that one dies before it writes the lease, they race for the next.
        for number in itertools.count():
            if self._create(self._path.with_name(f"{LOCK}-{xxhash.xxh3_64_hexdigest(seen)}-{number}")):
                break
            if self._lives(seen):
                return False
        if self._read() not in (seen, b""):
            return False
        self._write()
        time.sleep(LEASE_SECONDS / 15)  # where a store ignores the condition, the later write wins
        if not self.is_held():
            return False
        self._renewer.start()
        return True

    def _lives(self, seen: bytes) -> bool:
        say(f"{self._path.parent} is marked as in use. Waiting up to {LEASE_SECONDS:.0f} s to see if that run lives.")
        for _ in range(30):
            time.sleep(LEASE_SECONDS / 30)
            if (now := self._read()) != seen:
                return bool(now)
        return False

    def _create(self, ticket: UPath) -> bool:
        try:
            if storage.is_local(ticket):
                ticket.open("xb").close()
            else:
                ticket.fs.pipe_file(ticket.path, self._owner.encode(), mode="create")
        except FileExistsError:
            return False
        except Exception:  # a lost race in the client's own words, or a store that has no conditional write
            return not ticket.exists()
        return True

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(Exception):  # each store's client raises its own kinds, and the next try may work
                if not self.is_held():
                    return
                # A file is overwritten in place, at one length. If it were emptied first, it could be seen as free.
                self._write("r+b" if storage.is_local(self._path) else "wb")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if self.is_held():
                for path in storage.children(self._path.parent):
                    if _TICKET.fullmatch(path.name):
                        storage.remove(path)
                storage.remove(self._path)


class Claim:
    def __init__(self, output: UPath) -> None:
        self._output = output
        self._lease: Lease | None = None

    def take(self, stack: ExitStack) -> None:
        if not self.try_to_take(stack):
            raise UserError(f"Another run is using {self._output}. Wait for it, end it, or choose another output_dir.")

    @property
    def is_lease(self) -> bool:
        return self._lease is not None

    def try_to_take(self, stack: ExitStack) -> bool:
        if storage.is_local(self._output):
            for _ in range(20):  # a run that was just killed may need a moment to go
                self._output.mkdir(parents=True, exist_ok=True)  # an export that failed removes the one that it made
                with suppress(BlockingIOError):
                    if stack.enter_context(flocked((self._output / LOCK).path, waits=False)):
                        return True
                    break  # a mounted drive with no flock
                time.sleep(0.05)
            else:
                return False
        lease = Lease(self._output / LOCK)
        if not lease.acquire():
            return False
        self._lease = lease
        stack.callback(lease.release)
        return True

    def confirm(self) -> None:
        if self._lease and not self._lease.is_held():
            raise RunError(f"Another run took over {self._output} while this one was silent. This one writes no more.")


@contextmanager
def exporting_to(folder: UPath) -> Iterator[None]:
    """It leaves nothing behind: no lock file, and no folder that was made only for that."""
    with ExitStack() as stack:
        with storage.writing_to(folder, UserError):
            for path in reversed([folder, *folder.parents]) if storage.is_local(folder) else ():
                if not path.exists():
                    stack.callback(storage.remove_if_empty, path)
            claim = Claim(folder)
            if not claim.try_to_take(stack):
                raise UserError(
                    f"Another export or a run is writing to {folder}. Wait for it, or choose another output_dir."
                )
            if not claim.is_lease:
                stack.callback(storage.remove, folder / LOCK)
        yield


@contextmanager
def claimed(output: UPath, process_group: ProcessGroup) -> Iterator[Claim]:
    """Also shows that the folder can be written, and that every process sees the same one."""
    claim = Claim(output)
    with ExitStack() as stack:

        def take() -> str:
            mark = uuid.uuid4().hex
            with storage.writing_to(output, UserError):
                claim.take(stack)
                storage.write_verified(output / f".{mark}.probe", [b"1"])
            return f".{mark}.probe"

        probe = output / process_group.first(take)
        is_shared = all(process_group.gather(any(probe.exists() or time.sleep(1) for _ in range(10))))  # type: ignore[func-returns-value]
        process_group.first(lambda: storage.remove(probe))
        if not is_shared:
            raise UserError(
                f"The hosts of this run do not share {output}. Use a URL such as gs://bucket/run, or a shared disk."
            )
        yield claim
