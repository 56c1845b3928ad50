"""Start XLA's runtime, and check that it is the one the run needs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.debug.profiler as profiler
import torch_xla.runtime as xr
from torch import Tensor

from xlatune.backends import hardware
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.lowering import matmul
from xlatune.backends.xla.runtime import private
from xlatune.config import RunConfig
from xlatune.distributed.external import store_for_a_run
from xlatune.distributed.rank import Rank
from xlatune.distributed.watchdog import meeting
from xlatune.errors import UserError

RESTART = "Restart the Python process (in a notebook, the kernel) and run xlatune first."


def choose_dtype(config: RunConfig, tpu: Tpu | None) -> torch.dtype:
    dtype = getattr(torch, hardware.choose_dtype(config.asked_dtype, tpu))
    set_precision(dtype)
    return dtype


def set_precision(dtype: torch.dtype) -> None:
    """By default a TPU rounds fp32 factors to bf16 before it multiplies them."""
    matmul.set_precision("highest" if dtype == torch.float32 else "default")


def count_devices(tpu: Tpu | None) -> int:
    """Starts the runtime."""
    try:
        count = xr.global_runtime_device_count()
    except RuntimeError as error:
        if not tpu:
            raise
        raise hardware.not_started(error) from None
    if tpu and "TPU" not in str(xr.global_runtime_device_attributes()[0]["name"]):
        raise UserError(f"XLA has already started on the CPU in this process, although there is a TPU. {RESTART}")
    return count


def check_fp32_survives(round_trip: Callable[[Tensor], Tensor]) -> None:
    value = torch.tensor([1 + 2**-20])
    if not torch.equal(round_trip(value).float(), value):
        raise UserError(f"XLA_USE_BF16 or XLA_DOWNCAST_BF16 was set when XLA started, so fp32 is rounded. {RESTART}")


def switch_spmd_on() -> None:
    """torch_xla would force it on a process that has its device, and leave new tensors on the old one."""
    started = None
    with suppress(AttributeError, TypeError):  # fsdpv2 must do without private names
        started = private.started_with_spmd()
    if started is False:
        raise UserError(
            "XLA has already started without SPMD in this process, as it does for torch_xla.device() or a "
            "TrainingArguments. Restart the Python process (in a notebook, the kernel), and begin with "
            "`import torch_xla.runtime as xr; xr.use_spmd()`."
        )
    if not xr.is_spmd():
        xr.use_spmd()


def start_spmd(tpu: Tpu | None) -> tuple[int, Rank]:
    """The count of all hosts' devices, and this host's place among them."""
    switch_spmd_on()
    with meeting():
        devices = count_devices(tpu)
        if xr.process_count() == 1:
            return devices, Rank()
        import torch_xla.distributed.xla_backend  # noqa: F401  (teaches torch xla://)

        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = xr.get_master_ip()
        store = store_for_a_run("xla://")
    return devices, Rank(xr.process_index(), xr.process_count(), store=store, first_host=os.environ["MASTER_ADDR"])


@contextmanager
def profiling(folder: str) -> Iterator[None]:
    xm.wait_device_ops()
    profiler.start_trace(folder)
    try:
        yield
    finally:
        xm.wait_device_ops()
        profiler.stop_trace()


def counters(since: dict[str, int] | None = None) -> dict[str, int]:
    fallbacks = sum(metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::"))
    counts = {"compilations": metrics.counter_value("UncachedCompile") or 0, "cpu_fallbacks": fallbacks}
    return {name: count - (since[name] if since else 0) for name, count in counts.items()}
