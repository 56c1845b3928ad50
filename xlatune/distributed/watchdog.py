"""When one process of a run fails or vanishes, all end, and each host shows the cause.

Every process keeps a connection to the first. The kernel closes it when a process dies, and its keepalive
notices a host that is gone. So a process that is only busy, however long, is never taken for dead.
"""

import atexit
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn

from xlatune.distributed.rank import Rank
from xlatune.errors import RunError, UserError, can_start_over, first_line
from xlatune.utils.console import printable

VANISHED = 3  # the exit status of a process that ends because another did so without a word
PROBABLY_MEMORY = (
    "It was probably killed because the host ran out of memory. Lower num_devices, "
    "per_device_train_batch_size or max_length, set use_peft and load_in_4bit, or take a host with more RAM."
)
_JOIN_VARIABLE, _JOIN_SECONDS = "XLATUNE_JOIN_SECONDS", 90
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 8, "TCP_USER_TIMEOUT": 60_000}  # a minute in all
_GRACE = 3  # seconds in which a process may raise the same error by itself
_ALIKE = timedelta(seconds=60)  # in which all must have met an error that they can start over from


class Failure(NamedTuple):
    process: int
    text: str
    status: int


@contextmanager
def meeting() -> Iterator[None]:
    """Around waiting for the other processes to start. The libraries that wait cannot be interrupted."""
    given = os.environ.get(_JOIN_VARIABLE, str(_JOIN_SECONDS))
    if not given.isdecimal():
        raise UserError(f"{_JOIN_VARIABLE} must be a whole number of seconds, not {given!r}.")
    text = (
        f"Not all hosts of this run had started after {given} s. One may have failed: see its log. "
        f"If they are only slow to start, set {_JOIN_VARIABLE} higher."
    )
    timer = threading.Timer(int(given), _leave, (text, RunError.exit_status))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def watched(rank: Rank) -> Iterator[None]:
    """All processes enter it, and leave it together."""
    if rank.count == 1:
        yield
        return
    with meeting():
        member = _Member(rank)
    try:
        yield
    except BaseException as error:
        if can_start_over(error) and rank.process_group().all_reach("again", _ALIKE):
            member.finish()
        else:
            member.fail(error)
        raise
    member.finish()


class _Member:
    def __init__(self, rank: Rank) -> None:
        self._failure: Failure | None = None
        self._rank, self._heard, self._ending = rank, threading.Event(), threading.Lock()
        group = rank.process_group().for_another_thread("watchdog")
        port, token = group.first(lambda: _Hub(rank).invitation)
        self._connection = _kept_alive(socket.create_connection((rank.first_host, port)))
        _send(self._connection, [token, rank.index])
        threading.Thread(target=self._listen, daemon=True).start()
        group.gather(None)

    def _listen(self) -> None:
        self._failure = _next_failure(_lines(self._connection), 0)
        self._heard.set()
        if self._failure:
            time.sleep(_GRACE)
            with self._ending:
                self._end(self._failure)

    def finish(self) -> None:
        _send(self._connection, None)
        self._heard.wait()
        if self._failure:
            with self._ending:
                self._end(self._failure)
        self._connection.close()

    def fail(self, error: BaseException) -> None:
        """Returns if this process is the one to show `error` on its host."""
        self._ending.acquire()
        is_foreseen = isinstance(error, UserError | RunError)
        if not is_foreseen:
            time.sleep(1)  # another process's end may have caused it, and must be heard of first
        text = str(error) if is_foreseen else f"{type(error).__name__}: {first_line(error)}"
        _send(self._connection, Failure(self._rank.index, text, getattr(error, "exit_status", RunError.exit_status)))
        self._heard.wait()
        assert self._failure
        if self._failure.text != text or not self._speaks(self._failure):
            self._end(self._failure)
        atexit.register(signal.alarm, 20)  # XLA's own handler waits for collectives that will never end

    def _speaks(self, failure: Failure) -> bool:
        rank = self._rank
        neighbours = range(rank.index - rank.local_index, rank.index - rank.local_index + rank.local_count)
        if failure.process in neighbours and failure.status != VANISHED:
            return rank.index == failure.process
        return rank.index == next((index for index in neighbours if index != failure.process), rank.index)

    def _end(self, failure: Failure) -> NoReturn:
        if not self._speaks(failure):
            time.sleep(10)  # a launcher ends all at the first exit, which must be that of the one who explains
            os._exit(failure.status)
        lead = "" if failure.status == VANISHED else f"Process {failure.process} failed: "
        _leave(lead + failure.text, failure.status)


class _Hub:
    """In the first process. It tells all of the first failure, or that all have finished."""

    def __init__(self, rank: Rank) -> None:
        self._count, self._finished, self._is_over = rank.count, 0, False
        self._members: dict[int, socket.socket] = {}
        self._lock, self._token = threading.Lock(), secrets.token_hex(16)
        family, *_, address = socket.getaddrinfo(rank.first_host, 0, type=socket.SOCK_STREAM)[0]
        # A host's own name may stand for loopback on it alone.
        is_local = rank.first_host == "localhost" or rank.first_host.startswith(("127.", "::1"))
        both = not is_local and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            (str(address[0]) if is_local else "", 0),
            family=socket.AF_INET6 if both else family,
            backlog=rank.count,
            dualstack_ipv6=both,
        )
        self.invitation = self._listener.getsockname()[1], self._token
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            served: list[tuple[Iterator[object], int]] = []
            while len(served) < self._count:
                connection = _kept_alive(self._listener.accept()[0])
                connection.settimeout(5)
                lines = _lines(connection)
                match next(lines, None):
                    case [self._token, int(index)]:
                        connection.settimeout(None)
                        served.append((lines, index))
                        self._members[index] = connection
                    case _:
                        connection.close()
        for arguments in served:
            threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, lines: Iterator[object], index: int) -> None:
        failure = _next_failure(lines, index)
        with self._lock:
            self._finished += not failure
            if not self._is_over and (failure or self._finished == self._count):
                self._is_over = True
                for member in sorted(self._members, reverse=True):  # this process last, since it may then exit
                    _send(self._members[member], failure)
        for _ in lines:  # closing with a message unread would reset the connection, and lose the answer
            pass


def _kept_alive(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE.keys() & vars(socket).keys():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return connection


def _send(connection: socket.socket, message: object) -> None:
    with suppress(OSError):  # whoever reads from it learns that it is broken
        connection.sendall(json.dumps(message).encode() + b"\n")


def _lines(connection: socket.socket) -> Iterator[object]:
    with suppress(OSError, ValueError), connection.makefile("rb") as file:
        yield from map(json.loads, file)


def _next_failure(lines: Iterator[object], sender: int) -> Failure | None:
    text = f"Process {sender} ended without a word, or its host is gone. {PROBABLY_MEMORY}"
    message = next(lines, [sender, text, VANISHED])
    return Failure(*message) if isinstance(message, list) else None


def _leave(text: str, status: int) -> NoReturn:
    """The main thread may be in a collective, which nothing can interrupt."""
    with suppress(OSError):
        print(f"\nxlatune: error: {printable(text)}", file=sys.stderr, flush=True)
    os._exit(status)
