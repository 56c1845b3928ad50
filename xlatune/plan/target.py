"""What a plan is for: a TPU's chips and their arrangement, or the devices of a machine that has no TPU."""

from dataclasses import dataclass
from typing import Any

from xlatune.backends.choose import choose, expected_devices, look_around
from xlatune.backends.hardware import Tpu
from xlatune.config import RunConfig
from xlatune.errors import UserError, did_you_mean
from xlatune.utils.resources import free_memory

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These count cores in their names, two a chip.
_CUBES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8"}
_GRIDS = {"v3": {8: "2x2", 32: "4x4", 64: "4x8", 128: "8x8", 256: "8x16"}, "v4": _CUBES, "v5p": _CUBES}
_GRIDS |= {"v5e": _FLAT, "v6e": _FLAT}


@dataclass(frozen=True)
class Target:
    generation: str
    number: int

    @classmethod
    def named(cls, name: str) -> "Target":
        known = {str(target): target for kind in _GRIDS for target in (cls(kind, number) for number in _GRIDS[kind])}
        if (target := known.get(name.lower().replace("v5litepod", "v5e"))) is None:
            raise UserError(
                f"There is no TPU {name}.{did_you_mean(name, known)} Give a generation ({', '.join(sorted(_GRIDS))}) "
                "and a size, as in v5e-8."
            )
        return target

    @classmethod
    def of(cls, generation: str, devices: int) -> "Target":
        return cls.named(f"{generation}-{devices * 2 if _GRIDS.get(generation) is _CUBES else devices}")

    def __str__(self) -> str:
        return f"{self.generation}-{self.number}"

    @property
    def devices(self) -> int:
        return self.number // 2 if _GRIDS[self.generation] is _CUBES else self.number

    @property
    def hosts(self) -> int:
        return 1 if self.number <= 8 else self.number // (4 if _GRIDS[self.generation] is _FLAT else 8)

    @property
    def tpu(self) -> Tpu:
        return Tpu(self.generation, self.devices // self.hosts)

    @property
    def memory(self) -> int:
        return self.tpu.chip.memory

    @property
    def topology(self) -> str:
        return f"{self.generation}:{_GRIDS[self.generation][self.number]}"

    @property
    def ici(self) -> float:
        """The bytes a second that a chip at the slice's corner can receive. An axis that wraps around has two links."""
        axes = [int(size) for size in _GRIDS[self.generation][self.number].split("x")]
        is_torus = len(axes) == 3 and min(axes) >= 4
        return self.tpu.chip.link * max(1, sum(2 if is_torus or size == 16 else size > 1 for size in axes))

    @property
    def accelerator_type(self) -> str:
        return str(self).replace("v5e", "v5litepod")

    def larger(self) -> list["Target"]:
        return [Target(self.generation, number) for number in _GRIDS[self.generation] if number > self.number]


@dataclass(frozen=True)
class OtherDevices:
    """GPUs, or a CPU's processes or virtual devices. There is only an estimate for them."""

    kind: str
    devices: int
    memory: int
    hosts = 1
    tpu = None

    def __str__(self) -> str:
        return f"{self.devices} × {self.kind}"

    def larger(self) -> list[Target]:
        return []


def target_here(config: RunConfig) -> tuple[Target | OtherDevices, Any]:
    """And the backend that would run on it."""
    import torch

    machine = look_around()
    choice, devices = choose(config, machine), expected_devices(config, machine)
    if choice.tpu:
        return Target.of(choice.tpu.generation, devices), choice.name
    if choice.name == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        return OtherDevices(gpu.name, devices, gpu.total_memory), choice.name
    return OtherDevices("CPU", devices, free_memory() // devices), choice.name
