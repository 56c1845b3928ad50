"""Write checkpoints: each process its own shards, in the background, and moved into place whole."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from upath import UPath

from xlatune.backends.contract import Backend, Shard
from xlatune.checkpoint import format, retention
from xlatune.checkpoint.lock import Claim
from xlatune.errors import RunError
from xlatune.utils import drive, storage
from xlatune.utils.console import say, warn
from xlatune.utils.resources import free_memory

_SLOW_STORAGE = 30e6  # bytes a second, assumed until a save has been timed


@dataclass(frozen=True)
class Contents:
    """What is the same in every checkpoint of an attempt."""

    facts: dict[str, Any]
    files: Mapping[str, bytes]
    buffers: Mapping[str, Tensor]
    nbytes: int  # of the trained weights and their moments
    of_run: Mapping[str, bytes]  # files that are no part of the model. The run's folder has them too


class Saver:
    def __init__(self, backend: Backend, output: UPath, claim: Claim, contents: Contents, limit: int | None) -> None:
        self._backend, self._output, self._claim, self._contents = backend, output, claim, contents
        self._limit = limit  # of the checkpoints that are kept
        self._process_group = backend.process_group.for_another_thread("saver")
        self._writing: Future[None] | None = None
        self.seconds = 1 + contents.nbytes / backend.process_group.count / _SLOW_STORAGE  # that a save takes

    def save(self, progress: dict[str, Any], groups: Mapping[str, Iterable[Shard]], best_step: int | None) -> None:
        """Returns once the state is copied to the host. The next step may then overwrite it."""
        self.wait()
        backend, started = self._backend, time.perf_counter()
        share = self._contents.nbytes * min(1, len(backend.devices) * backend.local_processes / backend.mesh.copy_size)
        if share < free_memory() / 2:
            copies = {group: list(shards) for group, shards in groups.items()}
            self._writing = _in_background(partial(self._save, progress, copies, best_step, started))
        else:
            say("Saving with training paused: the host has no room for a copy of the whole state.")
            self._save(progress, groups, best_step, started)

    def has_failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """A save that began before an error is good, and is let finish. With other processes it could wait for ever."""
        if self._writing and self._process_group.count == 1:
            wait([self._writing])

    def save_weights(self, progress: dict[str, Any]) -> UPath:
        """Into a hidden folder, only to be exported."""
        self.wait()
        folder = retention.draft_of(self._output, progress["step"])
        self._write(folder, progress, {"weights": self._backend.weight_shards()})
        return folder

    def _save(
        self, progress: dict[str, Any], groups: Mapping[str, Iterable[Shard]], best_step: int | None, started: float
    ) -> None:
        final = retention.folder_of(self._output, progress["step"])
        # An object store has no atomic rename. There the index, which is written last, makes the checkpoint.
        folder = retention.draft_of(self._output, progress["step"]) if storage.is_local(final) else final
        self._write(folder, progress, groups)

        def commit() -> None:
            with storage.writing_to(self._output):
                if folder != final:
                    retention.commit(folder, final)
                saved = retention.entries(self._output)
                arrived = self._newest_arrived(saved)
                for name in retention.surplus(saved, self._limit, best_step):
                    if name != arrived:
                        retention.discard(self._output / name)

        self._process_group.first(commit)
        self.seconds = time.perf_counter() - started
        say(f"Saved {final}.")

    def _newest_arrived(self, saved: list[retention.Entry]) -> str | None:
        """On a mounted drive, the one that a lost runtime would resume from."""
        names = [entry.name for entry in reversed(saved) if entry.reason]
        arrived = next((name for name in names if not drive.is_uploading(self._output / name)), None)
        if len(names) > 1 and arrived not in names[:2]:
            warn(
                f"Drive has still not received {names[1]}. A lost runtime would go back to {arrived or 'the start'}. "
                "Check that Drive has room, or save less often."
            )
        return arrived

    def _write(self, folder: UPath, progress: dict[str, Any], groups: Mapping[str, Iterable[Shard]]) -> None:
        process_group, contents = self._process_group, self._contents
        remove = storage.remove if folder == retention.draft_of(self._output, progress["step"]) else retention.discard

        def clear() -> None:
            with storage.writing_to(self._output):
                self._claim.confirm()
                remove(folder)

        def write_own() -> list[format.Listing]:
            with storage.writing_to(self._output):
                listings = [
                    format.write_shards(folder, group, process_group.index, shards) for group, shards in groups.items()
                ]
                if process_group.is_first:
                    listings.append(
                        format.write_shards(folder, "buffers", 0, itertools.starmap(_whole, contents.buffers.items()))
                    )
                    listings.append(format.write_small_files(folder, contents.files, contents.of_run))
                return listings

        def write_index() -> None:
            with storage.writing_to(self._output):
                format.write_index(folder, contents.facts | progress, itertools.chain(*listings))

        process_group.first(clear)
        try:
            listings = process_group.each(write_own)
            process_group.first(write_index)
        except RunError:
            if process_group.is_first:  # on a full disk, give the room back
                with suppress(OSError):
                    remove(folder)
            raise


def _in_background(work: Callable[[], None]) -> Future[None]:
    """Python would not exit before an executor's thread, which may be waiting for a process that is gone."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=copy_context().run, args=(run,), name="xlatune-save", daemon=True).start()
    return future


def _whole(name: str, data: Tensor) -> Shard:
    return Shard(name, tuple(data.shape), tuple(slice(0, size) for size in data.shape), data)
