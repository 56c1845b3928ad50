"""Make a run's folder ready: refuse before the first step whatever the run could not write at its end."""

import time
from collections.abc import Iterable, Mapping

from upath import UPath

from xlatune.checkpoint import retention
from xlatune.checkpoint.inputs import keep_off_inputs
from xlatune.checkpoint.ownership import LOGS, Manifest
from xlatune.export.folder import Target
from xlatune.utils import drive, storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import SAMPLES

_UPLOAD_SECONDS = 900


def check_output(target: Target, files: Mapping[str, bytes], writes_samples: bool) -> None:
    """`files` are the result's small ones."""
    output = target.folder
    with storage.reading_from(output):
        manifest, logs = Manifest(output), [*LOGS, *[SAMPLES] * writes_samples]
        saved = [
            f"{entry.name}/{part}"
            for entry in retention.entries(output)
            for part in retention.own_parts(output / entry.name)
        ]
        keep_off_inputs(output, [*logs, *saved], target.inputs)
        if foreign := manifest.foreign(logs):
            raise manifest.refusal(foreign)
        target.make_room(files)


def make_way(output: UPath, discards: Iterable[str]) -> None:
    with storage.writing_to(output):
        Manifest(output).record({name: {} for name in LOGS})
        retention.sweep(output)
        for name in discards:
            retention.discard(output / name)


def wait_for_drive(output: UPath) -> None:
    """People close a runtime as soon as its run is done."""
    if not drive.is_uploading(output):
        return
    say("Waiting for Drive to receive the files.")
    deadline = time.monotonic() + _UPLOAD_SECONDS
    while drive.is_uploading(output):
        if time.monotonic() >= deadline:
            warn("Drive has not received all files yet. Check that it has room, and call drive.flush_and_unmount().")
            return
        time.sleep(1)
