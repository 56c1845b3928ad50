"""The step of a backend that has one process a device, and runs the model's Python for every micro-batch."""

import gc
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from xlatune.backends.contract import Backend, Job, Shard, StepMetrics, Update
from xlatune.backends.eager_decoding import EagerDecoder
from xlatune.backends.local_shards import LocalShards
from xlatune.backends.update import LossScale, Numbers, apply_gradients, numbers_of
from xlatune.data.collate import MicroBatch
from xlatune.generation.chooser import Chooser
from xlatune.generation.programs import Decoder
from xlatune.generation.sampling import Filters
from xlatune.generation.sizing import Room
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.checks import kernel_check
from xlatune.model.forward import Call, LanguageModel
from xlatune.model.ops import DeviceOps
from xlatune.objectives.contract import BatchFunction, Objective


class Prepared(NamedTuple):
    """What `put` makes of a micro-batch."""

    tensors: dict[str, Tensor]
    ops: DeviceOps
    seed: int


class EagerBackend(Backend):
    """A subclass places and shards the model, and says where its deferred work is cut."""

    _device: torch.device  # set by the constructor
    _model: LanguageModel
    _shards: LocalShards
    _parameters: list[Tensor]  # that get the trained weights' gradients
    _ops = DeviceOps(attention.plain)
    _objective: Objective
    _first_bad_step: Tensor
    _scale: LossScale | None = None
    decodes_compiled: bool | None = None
    _open_step: tuple[Numbers, Tensor] | None  # with its totals so far

    @abstractmethod
    def _place(self, job: Job) -> None:
        """Set `_model`, `_shards` and `_parameters`; and `_ops`, if the device has its own."""

    def _take_gradients(self) -> list[Tensor]:
        """Of this device's shards, in fp32 and summed over the step."""
        grads = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self._parameters]
        for tensor in self._parameters:
            tensor.grad = None
        return grads

    def _on_device(self, function: kernel_check.Function, probe: kernel_check.Probe) -> kernel_check.Probe:
        return function({key: tensor.to(self._device) for key, tensor in probe.items()})

    def _sum_over_devices(self, tensor: Tensor) -> Tensor:
        return tensor

    def _prefetch(self, tensor: Tensor) -> Tensor:
        """Start moving it to the device. This runs in another thread."""
        return tensor.to(self._device)

    def _seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def _begin_step(self, numbers: list[float]) -> tuple[Numbers, Tensor]:
        """The numbers as the device takes them, and zeros for the totals."""
        return torch.tensor(numbers).to(self._device), torch.zeros(len(self._objective.sum_names)).to(self._device)

    def _after_forward(self) -> None:
        """Of a micro-batch that has no backward pass."""

    def _after_inference(self) -> None:
        """Of all those micro-batches."""

    def _after_backward(self) -> None: ...

    def _after_update(self) -> None: ...

    def _follow(self, job: Job) -> None:
        self._objective, self._first_bad_step = job.objective, torch.zeros(1).to(self._device)
        self._config, self._optimizer, self._open_step = job.config, job.optimizer, None

    def load(self, job: Job) -> None:
        self._follow(job)
        self._meta_model, self.decodes_compiled, self._beside = job.meta_model, None, job.beside
        self._place(job)

    def put(self, micro_batch: MicroBatch) -> Prepared:
        tensors = {name: self._prefetch(torch.from_numpy(array)) for name, array in micro_batch.arrays.items()}
        return Prepared(tensors, self._ops_for(micro_batch), int(micro_batch.dropout_seeds[0]))

    def _ops_for(self, micro_batch: MicroBatch) -> DeviceOps:
        return self._ops

    def forward_backward(self, objective: Objective, micro_batches: Sequence[Prepared], update: Update) -> None:
        self._model.train()
        numbers, totals = self._open_step = self._open_step or self._begin_step(numbers_of(update, self._optimizer))
        for micro_batch in micro_batches:
            totals += self._backward(objective, micro_batch, numbers)
            self._after_backward()

    def optim_step(self, update: Update) -> Tensor:
        assert self._open_step
        (numbers, totals), self._open_step = self._open_step, None
        self._first_bad_step, report = apply_gradients(
            self._shards,
            self._take_gradients(),
            self._sum_over_devices(totals).unbind(),
            numbers,
            self._first_bad_step,
            self._config.max_grad_norm,
            self._scale,
        )
        self._after_update()
        return report

    def _backward(self, objective: Objective, micro_batch: Prepared, numbers: Numbers) -> Tensor:
        # Dropout draws from torch's global generator, which the user's callbacks draw from too.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            self._seed(micro_batch.seed)
            sums = self._run(objective.checked_sums, micro_batch)
            loss, *others = (sums[name] * numbers[0] for name in objective.sum_names)
            scaled = loss * self._scale.value if self._scale else loss
            (scaled * self.mesh.size).backward()  # sharding wrappers average over devices, and the step sums
        return torch.stack([loss, *others]).detach()

    def _run(self, function: BatchFunction, micro_batch: Prepared) -> dict[str, Tensor]:
        batch = {name: tensor.to(self._device) for name, tensor in micro_batch.tensors.items()}
        return self._model(Call(function, batch, micro_batch.ops))

    def read(self, tickets: Sequence[Tensor]) -> list[StepMetrics]:
        return [StepMetrics.of(ticket.cpu(), self._objective) for ticket in tickets]

    @torch.no_grad()
    def infer(self, name: str, function: BatchFunction, micro_batches: Iterator[Prepared]) -> list[dict[str, Tensor]]:
        self._model.eval()
        results = []
        for micro_batch in micro_batches:
            results.append(self._run(function, micro_batch))
            self._after_forward()
        self._after_inference()
        results = [{key: tensor.cpu() for key, tensor in result.items()} for result in results]
        scalars = [(result, key) for result in results for key in result if not result[key].dim()]
        everyones = self.process_group.gather([result[key].item() for result, key in scalars])
        for (result, key), values in zip(scalars, zip(*everyones, strict=True), strict=True):
            result[key] = torch.tensor(sum(values), dtype=torch.float64)
        return results

    def _held_bytes(self) -> int:
        moments = sum(moment.nbytes for own in self._shards.moments for moment in own.values())
        kept = self._beside + sum(value.nbytes for value in self._shards.kept)
        return moments + kept + sum(weight.nbytes for weight in self._meta_model.weights) // self.mesh.copy_size

    def room(self) -> Room:
        room = Room.beside(self._held_bytes(), self.memory, self._config.device_memory_gib, self.local_processes)
        return room._replace(cache_copies=2)

    @contextmanager
    def decoding(self, shape: CacheShape) -> Iterator[Decoder]:
        self._model.eval()
        try:
            yield self._decoder(shape)
        finally:
            self._after_inference()

    def _decoder(self, shape: CacheShape) -> Decoder:
        return EagerDecoder(self, shape)

    # What its decoder needs.

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def run_model(self, function: BatchFunction, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._run(function, Prepared(batch, self._ops, 0))

    def chooser(self, filters: Filters) -> Chooser:
        return Chooser(self._ops, filters)

    def settled(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same values, with the deferred work that makes them begun."""
        self._after_forward()
        return tensors

    def all_agree(self, passed: bool) -> bool:
        return all(self.process_group.gather(passed))

    @torch.no_grad()
    def put_weights(self, job: Job) -> None:
        self._shards.put_weights(job)
        self._after_update()

    def restart(self, job: Job) -> None:
        self._follow(job)
        self._shards.optimizer = job.optimizer
        self._shards.put_moments(job)
        self._scale = self._scale and LossScale(self._device, job.saved_numbers.get("loss_scale"))
        self.put_weights(job)

    def keep_weights(self, job: Job) -> None:
        self._shards.keep_weights(job)

    @torch.no_grad()
    def swap_weights(self) -> None:
        self._shards.swap_weights()
        self._after_update()

    def weight_shards(self) -> Iterator[Shard]:
        return self._shards.weight_shards()

    def moment_shards(self) -> Iterator[Shard]:
        return self._shards.moment_shards()

    def unload(self) -> None:
        for name in ("_model", "_meta_model", "_shards", "_parameters"):
            vars(self).pop(name, None)
        gc.collect()
