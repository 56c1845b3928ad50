"""The shape of the device mesh, and which part of a tensor each device holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xlatune.errors import UserError, did_you_mean

AXES = ("data", "fsdp", "expert", "context", "tensor")  # the last one has the closest neighbours
BATCH_AXES = ("data", "fsdp", "expert")  # devices that differ on these compute different sequences
FSDP_AXES = ("data", "fsdp")  # which every backend has
Region = tuple[slice, ...]
# The mesh axes that each split dimension is spread over. A bare number is one dimension, over fsdp.
Split = Mapping[int, tuple[str, ...]] | int | None


@dataclass(frozen=True)
class Mesh:
    """`data` copies of the model, each sharded over the other axes.

    `context` devices share a sequence by its tokens, and `tensor` devices by its features. `expert` devices
    are like those of `fsdp`, but keep a mixture's experts in place and move the tokens.
    """

    data: int
    fsdp: int
    context: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def size(self) -> int:
        return self.count(AXES)

    @property
    def batch_shards(self) -> int:
        """What the per-device batch is multiplied by."""
        return self.count(BATCH_AXES)

    @property
    def copy_size(self) -> int:
        """The devices that hold one copy of the model."""
        return self.size // self.data

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size for axis in AXES if (size := getattr(self, axis)) > 1 or axis in FSDP_AXES}

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes.items())

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, device: int, axes: Sequence[str]) -> int:
        """The device's place among the `count(axes)` that differ on these axes only."""
        place = 0
        for axis in axes:
            size = getattr(self, axis)
            place = place * size + device // self.count(AXES[AXES.index(axis) + 1 :]) % size
        return place

    def sequences(self, device: int, per_device: int) -> range:
        """The sequences of a micro-batch that `device` computes."""
        group = self.index(device, BATCH_AXES)
        return range(group * per_device, (group + 1) * per_device)

    def region(self, device: int, shape: tuple[int, ...], split: Split) -> Region:
        """The part of a tensor that `device` holds. The last parts may be short or empty."""
        region = [slice(0, size) for size in shape]
        for dim, axes in _by_dim(split).items():
            length = math.ceil(shape[dim] / self.count(axes))
            start = self.index(device, axes) * length
            region[dim] = slice(min(start, shape[dim]), min(start + length, shape[dim]))
        return tuple(region)

    def saves(self, device: int, split: Split) -> bool:
        """Whether `device` is the one, of all that hold the same part, that writes it out."""
        used = {axis for axes in _by_dim(split).values() for axis in axes}
        return self.index(device, [axis for axis in AXES if axis not in used]) == 0


def _by_dim(split: Split) -> Mapping[int, tuple[str, ...]]:
    return {split: ("fsdp",)} if isinstance(split, int) else split or {}


def parse_mesh(text: str | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(",") if text else ():
        axis, _, size = (word.strip() for word in part.partition("="))
        if axis not in AXES:
            raise UserError(f"mesh has no axis {axis!r}; its axes are {', '.join(AXES)}.{did_you_mean(axis, AXES)}")
        if axis in sizes or not size.isdecimal() or int(size) < 1:
            raise UserError(f"mesh gives each axis one size of 1 or more, as in data=2,fsdp=4. It was {text!r}.")
        sizes[axis] = int(size)
    return sizes


def devices_asked(num_devices: int | None, mesh: str | None) -> int | None:
    """The device count that the settings imply, for hardware that has as many as one likes."""
    return num_devices or (math.prod(parse_mesh(mesh).values()) if mesh else None)


def fit_mesh(text: str | None, devices: int) -> Mesh:
    """The remaining devices go to fsdp or, if `text` sets that, to data."""
    sizes = parse_mesh(text)
    rest = max(1, devices // math.prod(sizes.values()))
    mesh = Mesh(**{"data": rest if "fsdp" in sizes else 1, "fsdp": rest} | sizes)
    if mesh.size != devices:
        raise UserError(f"mesh {text} does not fit {devices} device(s): its sizes must multiply to {devices}.")
    return mesh
