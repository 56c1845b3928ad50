"""One of the processes that the supervisor starts: python -m xlatune.distributed.worker FOLDER PORT INDEX COUNT"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from xlatune.errors import RunError, UserError
from xlatune.utils.console import starting


def _end_with_supervisor() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # it leads a group of its own


def _leave(path: Path, content: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(content))
    draft.rename(path)


def _work(folder: Path, port: int, index: int, count: int) -> object:
    import torch.distributed as dist

    from xlatune.distributed.process_group import PATIENCE
    from xlatune.distributed.rank import Rank
    from xlatune.distributed.supervisor import JOB

    store = dist.TCPStore("127.0.0.1", port, timeout=PATIENCE)
    return pickle.loads((folder / JOB).read_bytes())(Rank(index, count, index, count, store))


def main(folder: Path, port: int, index: int, count: int) -> None:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts there is nothing to save
    try:
        with starting(index == 0):
            _leave(folder / f"{index}.result", _work(folder, port, index, count))
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        is_foreseen = isinstance(error, UserError | RunError)
        cause = error if is_foreseen else RunError(f"Worker {index} failed:\n{traceback.format_exc()}")
        _leave(folder / f"{index}.failure", (time.time(), cause))
        os._exit(1)  # a process group that is torn down in order waits for processes that may never come


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
