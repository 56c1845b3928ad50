"""Trained weights and their optimizer state, for backends with one process a device and shards of dimension 0."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from xlatune.backends.contract import Job, Shard, moment_name
from xlatune.backends.update import TrainedState
from xlatune.distributed.mesh import Mesh
from xlatune.model.weights import Weight
from xlatune.optim import Coefficients, Optimizer, Whole


class LocalShards(TrainedState):
    def __init__(
        self,
        job: Job,
        values: list[Tensor],
        optimizer: Optimizer,
        mesh: Mesh,
        device: int,
        add_shards: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        """`values` are this device's rows of each trained weight, perhaps with rows of zeros after them.

        `add_shards` sums a tensor over the devices that hold one copy of the model.
        """
        self.weights, self.values, self.optimizer = job.meta_model.trained, values, optimizer
        self._mesh, self._device, self._add_shards = mesh, device, add_shards
        self.kept: list[Tensor] = []
        self.put_moments(job)

    def put_moments(self, job: Job) -> None:
        self.moments: list[dict[str, Tensor]] = []
        for weight, value in zip(self.weights, self.values, strict=True):
            self.moments.append({})
            for moment, shape, dim in self._layout(weight):
                local = torch.zeros(shape if dim is None else (len(value), *shape[1:]))
                data = job.moment(moment_name(weight, moment), shape)[self._mesh.region(self._device, shape, dim)]
                local[: len(data)] = data
                self.moments[-1][moment] = local.to(value.device)

    def _layout(self, weight: Weight) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
        for moment, dims in self.optimizer.moments(len(weight.shape)).items():
            yield moment, tuple(weight.shape[dim] for dim in dims), 0 if dims[0] == 0 else None

    def _values_of(self, job: Job) -> Iterator[Tensor]:
        for weight, value in zip(self.weights, self.values, strict=True):
            rows = job.weight(weight)[self._mesh.region(self._device, weight.shape, 0)]
            padded = torch.zeros(value.shape)
            padded[: len(rows)] = rows
            yield padded.to(value.device)

    def put_weights(self, job: Job) -> None:
        for value, new in zip(self.values, self._values_of(job), strict=True):
            value.copy_(new)

    def keep_weights(self, job: Job) -> None:
        self.kept = list(self._values_of(job))

    def swap_weights(self) -> None:
        for number, value in enumerate(self.values):
            other, self.kept[number] = self.kept[number], value.clone()
            value.copy_(other)

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        return self._add_shards(super().squared_norm(grads))

    def update(self, grads: Sequence[Tensor], factor: Tensor, step: Any, now: Coefficients, skip: Tensor) -> None:
        for weight, value, grad, moments in zip(self.weights, self.values, grads, self.moments, strict=True):
            whole = Whole(weight.shape, self._add_shards)
            new, state = self.optimizer.update(value, grad * factor, moments, now, weight.decays, whole)
            for old, changed in ((value, new), *((moments[name], state[name]) for name in state)):
                old.copy_(torch.where(skip, old, changed))

    def weight_shards(self) -> Iterator[Shard]:
        for weight, value in zip(self.weights, self.values, strict=True):
            yield from self._shard(weight.name, weight.shape, 0, value)

    def moment_shards(self) -> Iterator[Shard]:
        for weight, moments in zip(self.weights, self.moments, strict=True):
            for moment, shape, dim in self._layout(weight):
                yield from self._shard(moment_name(weight, moment), shape, dim, moments[moment])

    def _shard(self, name: str, shape: tuple[int, ...], dim: int | None, local: Tensor) -> Iterator[Shard]:
        if self._mesh.saves(self._device, dim):
            region = self._mesh.region(self._device, shape, dim)
            yield Shard(name, shape, region, local.detach().to("cpu", copy=True)[: region[0].stop - region[0].start])
