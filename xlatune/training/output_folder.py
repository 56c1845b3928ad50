"""Make a run's folder ready: refuse before the first step whatever the run could not write at its end."""

from collections.abc import Iterable, Mapping

from upath import UPath

from xlatune.checkpoint import retention
from xlatune.checkpoint.inputs import keep_off_inputs
from xlatune.checkpoint.ownership import LOGS, Manifest
from xlatune.export.folder import Target
from xlatune.utils import storage
from xlatune.utils.filenames import SAMPLES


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
