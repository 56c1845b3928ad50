"""Go on with fsdpv2 when XLA's tuned step cannot take a first step, even if it takes its process down.

This module is imported for `--help`, so what needs torch is imported where it is used.
"""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlatune.config import RunConfig
from xlatune.errors import RunError, TunedStepFailed
from xlatune.result import TrainResult
from xlatune.training.inputs import RunInputs
from xlatune.utils.console import warn

if TYPE_CHECKING:
    from xlatune.distributed.rank import Rank

# Whether xlatune is the program. Another program's run stays in its process, which may hold the TPU already.
owns_process: ContextVar[bool] = ContextVar("owns_process", default=False)
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)


def forget_the_trace(error: BaseException | None) -> None:
    """A notebook keeps its last error. A later sync would run the half-traced tensors in that error's frames."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def instead_of_tuned(config: RunConfig, error: TunedStepFailed) -> RunConfig:
    if config.xla_strategy == "fsdpv2":
        warn(f"The loop over experts failed ({str(error).rstrip('.')}). Going on with experts_kernel=plain.")
        return replace(config, experts_kernel="plain")
    lead = f"The tuned XLA step failed before its first step ({str(error).rstrip('.')})."
    if config.matmul_precision == "int8":
        raise RunError(f"{lead} Its fallback, xla_strategy=fsdpv2, has no int8. Remove matmul_precision.") from error
    warn(f"{lead} Going on with xla_strategy=fsdpv2, which gives the same result more slowly.")
    experts: Any = "plain" if error.has_crashed else "auto"  # nothing would outlive a second crash
    return replace(config, xla_strategy="fsdpv2", attention_kernel="auto", experts_kernel=experts)


def in_a_worker(job: Callable[..., TrainResult], given: RunInputs) -> TrainResult:
    """XLA aborts its process when one of its own checks fails."""
    from xlatune.distributed import supervisor, watchdog
    from xlatune.utils import storage

    with storage.scratch_folder() as folder:
        mark = folder / "stepped"
        try:
            return supervisor.supervise(1, partial(_marking, job, given, mark))
        except supervisor.WorkerEnded as error:
            # Another host's crash looks like any other end. If that host is gone, the next meeting fails.
            if mark.exists() or (-error.status not in _CRASHES and error.status != watchdog.VANISHED):
                raise
            raise TunedStepFailed(f"its process ended with {error.how}", has_crashed=True) from None


def _marking(job: Callable[..., TrainResult], given: RunInputs, mark: Path, rank: Rank) -> TrainResult:
    return job(rank, given=replace(given, after_step=mark.touch))
