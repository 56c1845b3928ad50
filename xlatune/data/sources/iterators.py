"""Read a one-shot iterator more than once."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from xlatune.data.notes import Remark, Rule
from xlatune.errors import UserError, first_line


def replayable(data: Any) -> Any:
    """`data` itself, unless reading would use it up."""
    if isinstance(data, dict) and any(isinstance(split, Iterator) for split in data.values()):
        return {name: replayable(split) for name, split in data.items()}
    return _Replay(data) if isinstance(data, Iterator) else data


def peek(data: Any) -> Any:
    """The first record, if there is one."""
    if isinstance(data, _Replay):
        data.remarks = (Rule.ITERATOR,)
    return next(iter(data), None)


def remarks_on(data: Any) -> tuple[Remark | Rule, ...]:
    return data.remarks if isinstance(data, _Replay) else ()


class _Replay:
    """Takes each record when it is first asked for, and keeps it on disk, since a stream may be endless."""

    def __init__(self, records: Iterator[Any], taken: bytes = b"", remarks: tuple[Remark | Rule, ...] = ()) -> None:
        self._records, self._end, self.remarks = records, len(taken), remarks
        self._failure: BaseException | None = None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._file.write(taken)
        self._file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        """It can be sent to a run's other processes if its iterator can."""
        return _Replay, (self._records, os.pread(self._file.fileno(), self._end, 0), self.remarks)

    def __iter__(self) -> Iterator[Any]:
        at = 0
        while at < self._end or self._take():
            # By position, so that readers do not move each other.
            size = int.from_bytes(os.pread(self._file.fileno(), 8, at))
            yield pickle.loads(os.pread(self._file.fileno(), size, at + 8))
            at += 8 + size

    def _take(self) -> bool:
        if self._failure:  # a generator that has raised seems to have ended, and the data would be cut in silence
            raise UserError(f"Reading this iterator broke off earlier ({self._failure!r}). Pass a new one.")
        try:
            self._keep(next(self._records))
        except StopIteration:
            return False
        except BaseException as error:
            self._failure = error
            raise
        return True

    def _keep(self, record: Any) -> None:
        try:
            kept = pickle.dumps(record)
            self._file.write(len(kept).to_bytes(8) + kept)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot keep the iterator's records in {tempfile.gettempdir()}: {error.strerror}. "
                "Free space there, or set TMPDIR."
            ) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"A record of the iterator cannot be stored ({first_line(error)}). Yield only its text and numbers."
            ) from None
        self._end += 8 + len(kept)
