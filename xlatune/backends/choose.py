"""Pick a backend for the machine at hand, and start it."""

from __future__ import annotations

import importlib
import importlib.util
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xlatune.backends.hardware import Tpu, find_tpu
from xlatune.backends.xla.runtime import environment
from xlatune.config import RunConfig
from xlatune.distributed.mesh import FSDP_AXES, devices_asked, parse_mesh
from xlatune.errors import UserError, first_line

if TYPE_CHECKING:
    from xlatune.backends.contract import Backend
    from xlatune.distributed.rank import Rank

_KERNELS = {"xla": ("splash",), "torchtpu": ("sdpa",), "cuda": ("flex", "sdpa"), "cpu": ("sdpa",)}


@dataclass(frozen=True)
class Machine:
    tpu: Tpu | None
    gpus: int
    libraries: frozenset[str]  # those installed of torch_xla, torch_tpu and libtpu
    has_nvidia_driver: bool = False


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    processes: int  # to start on this host, unless a launcher has
    tpu: Tpu | None


def look_around() -> Machine:
    import torch

    libraries = frozenset(name for name in ("torch_xla", "torch_tpu", "libtpu") if importlib.util.find_spec(name))
    return Machine(find_tpu(), torch.cuda.device_count(), libraries, os.path.exists("/dev/nvidiactl"))


def choose(config: RunConfig, machine: Machine) -> Choice:
    name, reason = (config.backend, "as asked") if config.backend != "auto" else _by_hardware(machine)
    check_kernels(config, name)
    asked = devices_asked(config.num_devices, config.mesh)
    if name == "xla":
        _check_xla(config, machine)
        return Choice(name, reason, tpu.chips if (tpu := machine.tpu) and config.xla_strategy == "classic" else 1, tpu)
    if config.xla_strategy != "spmd":
        raise UserError(f"xla_strategy would have no effect on the {name} backend. Remove it, or set backend=xla.")
    if not config.scan_layers or parse_mesh(config.mesh).keys() - FSDP_AXES:
        raise UserError(f"scan_layers and the expert, context and tensor axes are for the xla backend, not for {name}.")
    if name == "torchtpu":
        _check_torchtpu(machine, asked)
        return Choice(name, reason, 1, machine.tpu)
    if name == "cuda" and not machine.gpus:
        raise UserError("backend is cuda, but torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build.")
    if name == "cuda":
        asked = config.num_devices or (asked if len(parse_mesh(config.mesh)) > 1 else None) or machine.gpus
    return Choice(name, reason, asked or 1, None)


def expected_devices(config: RunConfig, machine: Machine) -> int:
    """Those that a run would take here, without starting any. Settings for another machine give what they ask for."""
    asked = devices_asked(config.num_devices, config.mesh)
    try:
        choice = choose(config, machine)
    except UserError:
        return asked or 1
    if config.num_devices:
        return config.num_devices
    if choice.tpu:
        hosts = len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))
        return max(asked or 1, choice.tpu.devices * hosts)
    if choice.name == "xla":
        return asked or int(os.environ.get("CPU_NUM_DEVICES") or 1)
    return int(os.environ.get("WORLD_SIZE") or choice.processes)


def check_kernels(config: RunConfig, name: str) -> None:
    if config.attention_kernel not in ("auto", "plain", *_KERNELS[name]):
        raise UserError(
            f"The {name} backend has no {config.attention_kernel} kernel; it has {', '.join(_KERNELS[name])} and plain."
        )
    if config.xla_strategy == "fsdpv2" and config.attention_kernel == "splash":
        raise UserError("xla_strategy=fsdpv2 uses no kernels. Leave attention_kernel on auto.")
    own = None if config.xla_strategy != "spmd" else "megablox" if name == "xla" else "grouped_mm"
    if config.experts_kernel not in ("auto", "plain", own):
        raise UserError(f"The {name} backend has no {config.experts_kernel} kernel here. Leave experts_kernel on auto.")
    if config.matmul_precision == "int8" and (name != "xla" or config.xla_strategy != "spmd"):
        raise UserError("matmul_precision=int8 is for the xla backend with its spmd strategy. Remove it.")


def _by_hardware(machine: Machine) -> tuple[str, str]:
    if machine.tpu:
        name = "torchtpu" if machine.libraries & {"torch_xla", "torch_tpu"} == {"torch_tpu"} else "xla"
        return name, f"this host has {machine.tpu.chips} TPU {machine.tpu.generation} chip(s)"
    if machine.gpus:
        return "cuda", f"there is no TPU, and {machine.gpus} GPU(s)"
    if machine.has_nvidia_driver:
        return "cpu", "there is no TPU, and torch sees no GPU although NVIDIA's driver is loaded"
    return "cpu", "there is no TPU and no GPU"


def _check_torchtpu(machine: Machine, devices: int | None) -> None:
    if "torch_tpu" not in machine.libraries:
        raise UserError("backend is torchtpu, but torch_tpu cannot be found. Leave backend on auto.")
    if (chips := max(devices or 1, machine.tpu.chips if machine.tpu else 1)) > 1:
        raise UserError(
            f"The torchtpu backend runs on one chip, not on {chips}. Use the xla backend: "
            "install xlatune[tpu] in a new environment, since torch_xla cannot share one with TorchTPU."
        )


def _check_xla(config: RunConfig, machine: Machine) -> None:
    if machine.tpu and "torch_xla" not in machine.libraries and "torch_tpu" in machine.libraries:
        raise UserError(
            "This TPU comes with TorchTPU, and torch_xla cannot share its environment. "
            "Leave backend on auto, or install xlatune[tpu] in a new environment."
        )
    if missing := sorted({"torch_xla", "libtpu" if machine.tpu else "torch_xla"} - machine.libraries):
        extra, lead = ("tpu", "There is a TPU, but") if machine.tpu else ("cpu", "backend is xla, but")
        raise UserError(f"{lead} {' and '.join(missing)} cannot be found. Install xlatune[{extra}] or set backend=cpu.")
    if config.torch_compile is not None:
        raise UserError("torch_compile would have no effect: the xla backend always compiles the whole step.")


def start(config: RunConfig, choice: Choice, rank: Rank) -> Backend:
    if choice.name == "torchtpu":
        from xlatune.backends.torchtpu.backend import TorchTpuBackend

        return TorchTpuBackend(config, choice.tpu)
    if choice.name != "xla":
        environment.hide_torch_xla()
        return importlib.import_module("gpu_backend.backend").FsdpBackend(config, choice.name, rank)
    environment.prepare(choice.tpu, devices_asked(config.num_devices, config.mesh), config.xla_strategy == "classic")
    try:
        importlib.import_module("torch_xla")
    except (ImportError, OSError) as error:
        raise UserError(
            f"torch_xla does not start: {first_line(error)}\nIt needs the torch of its own version, "
            "and on a TPU with no "
            "metadata server TPU_SKIP_MDS_QUERY=1 and TPU_ACCELERATOR_TYPE. xlatune[tpu] installs a matching set."
        ) from None
    if config.xla_strategy == "classic":
        from xlatune.backends.xla.classic import ClassicBackend

        return ClassicBackend(config, choice.tpu, rank)
    if config.xla_strategy == "fsdpv2":
        from xlatune.backends.xla.fsdpv2.backend import Fsdpv2Backend

        return Fsdpv2Backend(config, choice.tpu)
    from xlatune.backends.xla.spmd.backend import XlaBackend

    return XlaBackend(config, choice.tpu)
