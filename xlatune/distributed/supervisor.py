"""Start one worker a device on this host, and see to it that they end together."""

import codecs
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

import psutil
import torch.distributed as dist

from xlatune.distributed.rank import Rank
from xlatune.distributed.signals import on_stop_signals, pass_on
from xlatune.distributed.watchdog import PROBABLY_MEMORY
from xlatune.errors import RunError, UserError
from xlatune.utils import storage
from xlatune.utils.paths import child_environment

T = TypeVar("T")
JOB = "job.pickle"  # in a folder that only this user can open


class WorkerEnded(RunError):
    """Without an exception. `status` is negative for a signal."""

    def __init__(self, index: int, status: int) -> None:
        self.status = status
        self.how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        killed = f"Worker {index} was ended by signal 9. {PROBABLY_MEMORY}"
        ended = f"Worker {index} ended with {self.how}. What it printed is above."
        super().__init__(killed if status == -signal.SIGKILL else ended)


def supervise(count: int, job: Callable[[Rank], T]) -> T:
    """Each worker calls a pickled copy of `job` with its rank. Returns what the first one's gave."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)  # torch would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    workers: list[subprocess.Popen[bytes]] = []
    relays: list[threading.Thread] = []

    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    with storage.scratch_folder() as folder, on_stop_signals(forward):
        try:
            (folder / JOB).write_bytes(pickle.dumps(job))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(f"The data cannot be sent to the workers ({error}). Pass a Dataset or a file.") from None
        try:
            for index in range(count):
                workers.append(_start(folder, port, index, count))
                if received:
                    pass_on(signal.Signals(received[-1]).name)
                if workers[-1].stdout:
                    relays.append(threading.Thread(target=_relay, args=(workers[-1].stdout,), daemon=True))
                    relays[-1].start()
            while True:
                statuses = [worker.poll() for worker in workers]
                if any(statuses) or any(folder.glob("*.failure")):
                    time.sleep(0.3)  # the others can notice a killed worker before its parent does
                    if received and not any(folder.glob("*.failure")):  # it came before there was anything to save
                        pass_on(signal.Signals(received[-1]).name)
                    raise _cause(folder, [worker.poll() for worker in workers])
                if None not in statuses:
                    return pickle.loads((folder / "0.result").read_bytes())
                time.sleep(0.1)
        finally:
            for worker in workers:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)  # its own children too
            for worker in workers:
                worker.communicate() if not worker.stdout else worker.wait()
            for relay in relays:
                relay.join(5)
            del store


def _start(folder: Path, port: int, index: int, count: int) -> subprocess.Popen[bytes]:
    loopback = next((name for name in psutil.net_if_addrs() if name.startswith("lo")), "lo")
    defaults = {
        "OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) // count)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    is_notebook = sys.stderr is not sys.__stderr__  # a cell shows only what goes through Python
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "xlatune.distributed.worker", *map(str, (folder, port, index, count))],
        env=defaults | child_environment(),
        stdin=subprocess.PIPE,  # closes when this process dies, which ends the worker
        stdout=subprocess.PIPE if is_notebook else None,
        stderr=subprocess.STDOUT if is_notebook else None,
        start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
    )


def _relay(output: BufferedReader) -> None:
    with output:
        for text in codecs.iterdecode(iter(output.read1, b""), "utf-8", "replace"):
            sys.stderr.write(text)


def _cause(folder: Path, statuses: list[int | None]) -> Exception:
    """A worker's death makes the others fail too, so only the first cause is shown."""
    reports = {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob("*.failure")}
    for index, status in enumerate(statuses):
        if status and index not in reports:
            return WorkerEnded(index, status)
    return min(reports.values(), key=lambda report: report[0])[1]
