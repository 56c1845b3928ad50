"""What the loop may ask of a device.

A backend owns placement, sharding, the step and every move on or off a device. It never decides
what is trained on, what the loss is, or when to log, evaluate or save.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from xlatune.config import RunConfig
from xlatune.data.collate import BatchShape, MicroBatch, Padding
from xlatune.distributed.mesh import Mesh, Region
from xlatune.distributed.process_group import ProcessGroup
from xlatune.distributed.rank import Rank
from xlatune.generation.programs import Decoder
from xlatune.generation.sizing import Room
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.meta_model import MetaModel
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.model.weights import Weight
from xlatune.objectives.contract import BatchFunction, Objective
from xlatune.optim import Optimizer, make_optimizer


class Sliceable(Protocol):
    def __getitem__(self, region: Region, /) -> Tensor: ...


class Shard(NamedTuple):
    """A part of a tensor, copied to the host."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    region: Region
    data: Tensor


class Update(NamedTuple):
    step: int
    learning_rate: float
    normaliser: float  # of the whole step, on all devices


class StepMetrics(NamedTuple):
    loss: float
    grad_norm: float
    first_bad_step: int  # the first whose loss or gradient was not finite; 0 if none was
    others: dict[str, float]  # the objective's metrics

    @classmethod
    def of(cls, report: Tensor, objective: Objective) -> "StepMetrics":
        """`report` is from `update.apply_gradients`."""
        loss, grad_norm, first_bad_step, *others = report.tolist()
        return cls(loss, grad_norm, int(first_bad_step), dict(zip(objective.metrics, others, strict=True)))


@dataclass(frozen=True)
class Lazy:
    make: Callable[[], Tensor]

    def __getitem__(self, region: Region) -> Tensor:
        return self.make()[region]


@dataclass(frozen=True)
class Job:
    """What a backend is loaded with."""

    config: RunConfig
    meta_model: MetaModel
    objective: Objective
    train_shape: BatchShape
    eval_shape: BatchShape | None = None
    saved: Mapping[str, Sliceable] | None = None  # trained weights and their moments, in place of first values
    saved_numbers: Mapping[str, Any] = field(default_factory=dict)  # what `numbers_to_save` gave
    carried: Mapping[str, Sliceable] = field(default_factory=dict)  # frozen tensors that an adapter brings, by path
    whole_base: bool = False  # the frozen weights are not sharded
    beside: int = 0  # bytes on a device, that are kept for other models
    only_scores: bool = False  # it neither trains nor decodes
    other_optimizer: Optimizer | None = None  # than that of the settings

    @cached_property
    def optimizer(self) -> Optimizer:
        return self.other_optimizer or make_optimizer(self.config)

    @property
    def longest_example(self) -> int:
        return max(shape.longest_example for shape in (self.train_shape, self.eval_shape) if shape)

    def weight(self, weight: Weight) -> Sliceable:
        if self.saved and weight.trained:
            return self.saved[weight.name]
        carried = (self.carried[path] for path in weight.paths if path in self.carried and not weight.trained)
        return next(carried, None) or self.meta_model.read(weight)

    def moment(self, name: str, shape: tuple[int, ...]) -> Sliceable:
        return self.saved[name] if self.saved else torch.zeros(()).expand(shape)


def moment_name(weight: Weight, moment: str) -> str:
    return f"{weight.name}/{moment}"


class Backend(ABC):
    """Where a run's tensors live, and how its step runs."""

    name: str
    device_kind: str
    mesh: Mesh
    devices: Sequence[int]  # the mesh's devices that this process feeds
    process_group: ProcessGroup
    dtype: torch.dtype
    peak_flops: float | None  # of one device, if known
    host = Rank()  # among others that it found by itself, with no launcher
    local_processes = 1  # of this run, on this host
    memory: int | None = None  # of one device, if it has its own
    four_bit_layer: type[FourBitLinear] | None = None
    is_one_graph = False  # the whole step, so that a compiler decides what is kept
    padding: Padding = "all"  # that its micro-batches need, once it is loaded

    def settings_for(self, config: RunConfig) -> RunConfig:
        """With what the settings leave to the hardware."""
        return config.for_devices(self.mesh.batch_shards)

    def tries_float16(self, config: RunConfig) -> bool:
        """If so, the first batch after a load may raise `Overflow`."""
        return self.dtype == torch.float16 and config.asked_dtype == "auto"

    def arrange(self, meta_model: MetaModel, config: RunConfig) -> None:  # noqa: B027
        """Suit the mesh to the model. Each device keeps its sequences."""

    @abstractmethod
    def choose_attention(self, job: Job) -> str:
        """Check the fast kernels on the device, and name the one to use. It comes first, as memory depends on it."""

    def fast_paths(self, config: RunConfig) -> list[tuple[str, Any]]:
        """For each that `choose_attention` and `load` would take, the setting and its value that do without."""
        return []

    @abstractmethod
    def load(self, job: Job) -> None:
        """Put the weights and the optimizer's state on the devices, one tensor at a time."""

    @abstractmethod
    def put(self, micro_batch: MicroBatch) -> Any:
        """Start moving this process's share of a micro-batch to its devices. Called from another thread."""

    @abstractmethod
    def forward_backward(self, objective: Objective, micro_batches: Sequence[Any], update: Update) -> None:
        """Start adding the gradients of batches from `put`. The objective has the same metrics as the job's."""

    @abstractmethod
    def optim_step(self, update: Update) -> Any:
        """Start the update by those gradients. Returns a ticket for `read`, having read nothing back."""

    def train_step(self, objective: Objective, micro_batches: Sequence[Any], update: Update) -> Any:
        """The two together, which a backend may fuse."""
        self.forward_backward(objective, micro_batches, update)
        return self.optim_step(update)

    @abstractmethod
    def read(self, tickets: Sequence[Any]) -> list[StepMetrics]: ...

    @abstractmethod
    def infer(self, name: str, function: BatchFunction, micro_batches: Iterator[Any]) -> list[dict[str, Tensor]]:
        """What `function` gives for each batch from `put`, on the host, with no gradients and no dropout.

        A scalar is summed over all devices. Any other array has an entry for each of this process's sequences.
        One `name` stands for one function, which may be compiled.
        """

    @abstractmethod
    def room(self) -> Room:
        """Once it is loaded. Every process asks at the same time."""

    @abstractmethod
    def decoding(self, shape: CacheShape) -> AbstractContextManager[Decoder]:
        """Meanwhile a cache of that shape is on the devices, and the weights must not change."""

    @abstractmethod
    def put_weights(self, job: Job) -> None:
        """Replace the trained weights with this job's, which is otherwise the loaded one. Their moments stay."""

    @abstractmethod
    def restart(self, job: Job) -> None:
        """The same, with the moments and all else that a run changes. The job may have other settings and objective."""

    def forget_programs(self) -> None:  # noqa: B027
        """Those that it has compiled, which a `restart` otherwise keeps."""

    @abstractmethod
    def keep_weights(self, job: Job) -> None:
        """Hold this job's trained weights on the devices too, beside those that are in use."""

    @abstractmethod
    def swap_weights(self) -> None:
        """Let the two change places."""

    @abstractmethod
    def unload(self) -> None:
        """Give the devices' memory back. Another job may then be loaded, from `choose_attention` on."""

    @abstractmethod
    def weight_shards(self) -> Iterator[Shard]:
        """This process's share of the trained weights. Enters no collective."""

    @abstractmethod
    def moment_shards(self) -> Iterator[Shard]:
        """The same for the optimizer's state."""

    def twin(self) -> Self:
        """Another on the same devices, for a second model. It has nothing loaded, and is unloaded first."""
        (other := copy.copy(self)).become_a_twin()
        return other

    def become_a_twin(self) -> None:  # noqa: B027
        """Of a copy: let go of what belongs to the original."""

    def numbers_to_save(self) -> dict[str, Any]:
        """Any other state that a resumed run needs, as JSON values."""
        return {}

    @contextmanager
    def profiling(self, folder: str) -> Iterator[None]:
        """Of the steps started meanwhile."""
        with torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(folder)):
            yield

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """For run.json: `compilations`, `cpu_fallbacks` and what the backend chose."""

    def close(self) -> None:
        """For good."""
        self.unload()
