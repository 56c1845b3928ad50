"""The step's state as one flat dictionary: each tensor's name, shape, type and sharding.

A weight is held under its name, and its moments and summed gradient under "name/...". The layers
that one scan runs share their tensors: each is a stack, named after its first member.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xlatune.backends.contract import Job, moment_name
from xlatune.backends.xla.layers.repeats import Repeats
from xlatune.backends.xla.spmd.sharding import EXPERTS, Place, Spec
from xlatune.backends.xla.spmd.tensor_plan import ParallelStyle, planned_styles, split_dim, tensor_plan
from xlatune.distributed.mesh import Mesh
from xlatune.model.meta_model import MetaModel
from xlatune.model.weights import Weight
from xlatune.optim import Optimizer
from xlatune.patches.torch_private import parameters_of

FIRST_BAD_STEP = "/first_bad_step"
# Below this many values, gathering a tensor costs more time than keeping it whole costs memory.
SMALLEST_SHARDED = 2**15
_TILE = 16, 128  # of a TPU, in bf16


@dataclass(frozen=True, eq=False)
class Unit:
    """One weight, or the same weight of each iteration of the scan."""

    weights: tuple[Weight, ...]
    spec: Spec  # of one of them

    @property
    def first(self) -> Weight:
        return self.weights[0]

    @property
    def is_stack(self) -> bool:
        return len(self.weights) > 1

    @property
    def sum_name(self) -> str:
        return f"{self.first.name}/summed_grad"


@dataclass(frozen=True)
class Entry:
    """A weight's tensor or one of its moments, and what a checkpoint calls its members."""

    unit: Unit
    moment: str | None
    member: Place

    @property
    def names(self) -> list[str]:
        return [moment_name(weight, self.moment) if self.moment else weight.name for weight in self.unit.weights]

    @property
    def place(self) -> Place:
        return self.member.stacked(len(self.unit.weights)) if self.unit.is_stack else self.member


class Layout:
    def __init__(
        self, job: Job, mesh: Mesh, repeats: Sequence[Repeats], optimizer: Optimizer, accumulates: bool
    ) -> None:
        meta_model, self.repeats = job.meta_model, repeats
        self.totals = [f"/total/{name}" for name in job.objective.sum_names]  # over a step's micro-batches
        self.styles: dict[nn.Module, ParallelStyle] = tensor_plan(meta_model) if mesh.tensor > 1 else {}
        style_of = {part: style for module, style in planned_styles(meta_model).items() for part in module.modules()}
        # peft's second factor has the experts innermost, so it is sharded like any other weight.
        in_place = {w for w in meta_model.expert_weights if mesh.expert > 1 and ".lora_B." not in w.paths[0]}
        self.units = [
            Unit(weights, _spec(weights[0], mesh, style_of.get(weights[0].slots[-1][0]), weights[0] in in_place))
            for weights in _alike(meta_model, repeats)
        ]
        if job.whole_base:
            self.units = [unit if unit.first.trained else Unit(unit.weights, {}) for unit in self.units]
        self.trained = [unit for unit in self.units if unit.first.trained]
        self.entries = {entry.names[0]: entry for unit in self.units for entry in _entries(unit, optimizer)}
        self.buffers: dict[str, tuple[nn.Module, str, Tensor]] = {
            f"buffer/{path}.{name}": (module, name, buffer)
            for path, module in meta_model.base.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
        }
        self.sums = {unit.sum_name: self.entries[unit.first.name].place for unit in self.trained if accumulates}
        self.sums |= dict.fromkeys((FIRST_BAD_STEP, *self.totals), Place((1,), torch.float32, {}))
        self.places = {name: entry.place for name, entry in self.entries.items()} | self.sums
        self.places |= {name: Place(tuple(own.shape), own.dtype, {}) for name, (*_, own) in self.buffers.items()}


def _alike(meta_model: MetaModel, repeats: Sequence[Repeats]) -> Iterator[tuple[Weight, ...]]:
    by_slot = {slot: weight for weight in meta_model.weights for slot in weight.slots}
    stacks: dict[Weight, tuple[Weight, ...]] = {}
    for stage in (stage for run in repeats for stage in run.stages):
        iterations = [[by_slot[slot] for slot in slots_of(meta_model.blocks[number])] for number in stage]
        stacks |= {weight: members for members in zip(*iterations, strict=True) for weight in members}
    for weight in meta_model.weights:
        members = stacks.get(weight, (weight,))
        if members[0] is weight:
            yield members


def slots_of(module: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(part, name) for part in module.modules() for name, own in parameters_of(part).items() if own is not None]


def _entries(unit: Unit, optimizer: Optimizer) -> Iterator[Entry]:
    weight = unit.first
    yield Entry(unit, None, Place(weight.shape, weight.dtype, unit.spec))
    for moment, dims in optimizer.moments(len(weight.shape)).items() if weight.trained else ():
        spec = {dims.index(dim): axes for dim, axes in unit.spec.items() if dim in dims}
        yield Entry(unit, moment, Place(tuple(weight.shape[dim] for dim in dims), torch.float32, spec))


def _spec(weight: Weight, mesh: Mesh, style: ParallelStyle | None, is_by_expert: bool) -> Spec:
    if math.prod(weight.shape) < SMALLEST_SHARDED or mesh.copy_size == 1:
        return {}
    if is_by_expert:
        axes: tuple[str, ...] = ("fsdp", "context", "tensor")
        return {**EXPERTS, _longest(weight.shape, range(1, len(weight.shape)), mesh.count(axes)): axes}
    along = split_dim(weight.paths[-1], len(weight.shape), style) if style else None
    others, axes = [dim for dim in range(len(weight.shape)) if dim != along], ("fsdp", "expert", "context")
    # Gathering takes the same bytes along any side. Along the plan's, generation moves fewer tokens to the weight.
    is_plain = len(weight.shape) == 2 and not weight.is_packed and ".lora_" not in weight.paths[0]
    if (
        mesh.tensor == 1
        and along is not None
        and is_plain
        and weight.shape[along] % (_TILE[along] * mesh.copy_size) == 0
    ):
        return {along: (*axes, "tensor")}
    if along is None or not others or mesh.tensor == 1:
        return {_longest(weight.shape, range(len(weight.shape)), mesh.copy_size): (*axes, "tensor")}
    return {along: ("tensor",), _longest(weight.shape, others, mesh.count(axes)): axes}


def _longest(shape: Sequence[int], dims: Sequence[int], parts: int) -> int:
    """The longest dimension that divides evenly, or else the longest."""
    return max(dims, key=lambda dim: (shape[dim] % parts == 0, shape[dim]))
