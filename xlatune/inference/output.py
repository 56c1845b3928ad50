"""An output file that grows a segment of records at a time, with a small file beside it that says how far it is."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from xlatune.data.writers import Jsonl, Parquet, Row
from xlatune.errors import RunError, UserError
from xlatune.utils import storage
from xlatune.utils.filenames import progress_of
from xlatune.utils.flock import flocked

_VERSION = 1
_ANEW = "Choose another output_file, or replace it with --overwrite."


class Output:
    def __init__(self, name: str, overwrites: bool) -> None:
        self.path, self._overwrites = Path(name).expanduser(), overwrites
        self._state_file = self.path.with_name(progress_of(self.path.name))
        self.state: dict[str, Any] = {}  # `records` are done. `kept` is what the first attempt chose

    @contextmanager
    def locked(self, inputs: Sequence[str]) -> Iterator[None]:
        """It comes before any work. `inputs` are the files that are read."""
        if any(os.path.realpath(self.path) == os.path.realpath(one) for one in inputs):
            raise UserError(
                f"{self.path} is read as input, so it cannot be the output too. Choose another output_file."
            )
        if self.path.is_dir():
            raise UserError(f"{self.path} is a folder. Give output_file the name of a file.")
        lock = self._state_file.with_suffix(".lock")
        with ExitStack() as held:
            with self._writing(UserError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(flocked(lock, waits=False))
                except BlockingIOError:
                    raise UserError(f"Another command is writing {self.path}. Wait for it, or end it.") from None
            held.callback(lock.unlink, missing_ok=True)
            with suppress(OSError, ValueError, TypeError):
                self.state = {} if self._overwrites else dict(json.loads(self._state_file.read_bytes()))
            if self.path.exists() and self.path.stat().st_size and not (self.state or self._overwrites):
                raise UserError(f"{self.path} is there already, and this command did not begin it. {_ANEW}")
            yield

    def begin(self, form: Jsonl, identity: dict[str, Any]) -> dict[str, Any]:
        """Go on from an attempt of the same identity, whose keys name what may differ. Returns the state."""
        self._form, self._digest = form, xxhash.xxh3_128()
        self._lines = self.path if form.is_appended else self.path.with_name(f".{self.path.name}.xlatune.jsonl")
        is_gone = not self.path.exists() and (self.state.get("finished") or not self._lines.exists())
        if not self.state.get("records") or is_gone:
            self.state = {"version": _VERSION, "identity": identity, "records": 0, "bytes": 0, "kept": {}}
            return self.state
        if differing := [name for name, value in identity.items() if self.state["identity"].get(name) != value]:
            raise UserError(f"{self.path} was begun with other values of: {', '.join(differing)}. {_ANEW}")
        if self.state.get("finished"):
            if storage.checksum(storage.locate(str(self.path))) != self.state["finished"]:
                raise UserError(f"{self.path} was finished, and has been changed since. {_ANEW}")
            return self.state
        with suppress(FileNotFoundError), self._lines.open("rb") as file:
            while block := file.read(min(2**20, self.state["bytes"] - file.tell())):
                self._digest.update(block)
        if self._digest.hexdigest() != self.state["xxh3_128"]:
            raise UserError(f"{self._lines} has been changed since it was written, so it cannot be continued. {_ANEW}")
        return self.state

    def add(self, records: Sequence[Row], made: Sequence[Row]) -> None:
        """What a killed attempt wrote after its last whole segment is cut off."""
        content = self._form.head() * (not self.state["records"]) + self._form.lines(records, made)
        with self._writing(RunError):
            if not self.state["records"]:
                self._note()  # so that the file is known to be this command's
            with self._lines.open("ab") as file:
                file.truncate(self.state["bytes"])
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            self._digest.update(content)
            counts = {"records": self.state["records"] + len(records), "bytes": self.state["bytes"] + len(content)}
            self._note(**counts, xxh3_128=self._digest.hexdigest())

    def end(self, records: Callable[[], Iterator[Row]], is_finished: bool) -> None:
        with self._writing(RunError):
            if isinstance(self._form, Parquet) and self.state["records"]:
                os.truncate(self._lines, self.state["bytes"])
                self._form.assemble(records(), self._lines, draft := self._state_file.with_suffix(".draft"))
                os.replace(draft, self.path)
            if is_finished:
                self._note(finished=storage.checksum(storage.locate(str(self.path))))
            if is_finished and not self._form.is_appended:
                self._lines.unlink()

    def _writing(self, kind: type[Exception]) -> AbstractContextManager[None]:
        return storage.writing_to(storage.locate(str(self.path.parent)), kind, "output_file.")

    def _note(self, **changes: Any) -> None:
        self.state |= changes
        storage.replace(storage.locate(str(self._state_file)), json.dumps(self.state).encode())
