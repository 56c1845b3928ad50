"""The hooks that a run's settings ask for."""

from upath import UPath

from xlatune.config import SFTConfig
from xlatune.errors import UserError
from xlatune.metrics.hooks import Hook, Plot, Profiler
from xlatune.metrics.trackers import trackers_for
from xlatune.utils import storage


def hooks_for(config: SFTConfig, output: UPath, is_first: bool) -> list[Hook]:
    trackers = trackers_for(config, output)
    if config.profile_steps and not storage.is_local(output):
        raise UserError("profile_steps needs a local output_dir.")
    return [Plot(output), *trackers, *([Profiler(output)] if config.profile_steps else [])] if is_first else []
