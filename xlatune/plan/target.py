"""From a TPU's name to its chips and their arrangement."""

from dataclasses import dataclass

from xlatune.backends.hardware import Tpu
from xlatune.errors import UserError, did_you_mean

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
    def topology(self) -> str:
        return f"{self.generation}:{_GRIDS[self.generation][self.number]}"

    @property
    def accelerator_type(self) -> str:
        return str(self).replace("v5e", "v5litepod")

    def larger(self) -> list["Target"]:
        return [Target(self.generation, number) for number in _GRIDS[self.generation] if number > self.number]
