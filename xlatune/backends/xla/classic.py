"""The contract, kept with XlaFullyShardedDataParallel: one process and one replica a chip, traced at every step."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel, checkpoint_module

from xlatune.backends.contract import Backend, Job, Shard, StepMetrics, Update
from xlatune.backends.hardware import Tpu
from xlatune.backends.local_shards import LocalShards
from xlatune.backends.xla.kernels.choice import choose_kernel, make_kernel
from xlatune.backends.xla.lowering.ops import XlaOps
from xlatune.backends.xla.runtime import private, startup
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.sharding import Sharding
from xlatune.config import SFTConfig
from xlatune.data.batches import Batch
from xlatune.distributed.mesh import Mesh, fit_mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.distributed.rank import Rank
from xlatune.errors import UserError
from xlatune.model.experts import STATIC, use_experts
from xlatune.model.language_model import Inputs, needing_grad
from xlatune.model.linears import remat_part
from xlatune.utils.console import speaking

Pass = tuple[Inputs, int]
_UNSHARDED = Sharding(Mesh(1, 1), [0])  # a replica knows of no other


class ClassicBackend(Backend):
    name = "xla"
    profiling = staticmethod(startup.profiling)

    def __init__(self, config: SFTConfig, tpu: Tpu | None, rank: Rank) -> None:
        super().__init__(config)
        if xr.is_spmd():
            raise UserError(f"xla_strategy=classic cannot run once SPMD is on in a process. {startup.RESTART}")
        if tpu:
            private.become_replica(rank.local_index, rank.local_count)
        count = startup.count_devices(tpu)
        if count != rank.count or config.num_devices not in (None, count):
            raise UserError(
                "xla_strategy=classic runs on all chips of one host with one device a chip (v4 to v6e), "
                "or on one CPU device. Use xla_strategy=spmd."
            )
        self.mesh = fit_mesh(config.mesh, count)
        if self.mesh.fsdp < count:
            raise UserError("xla_strategy=classic has only the fsdp axis. Remove mesh, or use xla_strategy=spmd.")
        index = xr.global_ordinal()  # the chips' order need not be the processes'
        self.process_group, self.devices, self.local_processes = (
            ProcessGroup(index, count, rank.store),
            [index],
            rank.local_count,
        )
        speaking.set(self.process_group.is_first)
        self.device_kind = f"TPU {tpu.generation}" if tpu else "CPU"
        self.peak_flops = tpu.chip.peak_flops if tpu else None
        self.dtype = startup.choose_dtype(config, tpu)
        self._device, self._tpu = torch_xla.device(), tpu
        startup.keep_compilations(config, tpu)
        startup.check_fp32_survives(self._round_trip)
        self._counted_before = startup.counters()

    def _round_trip(self, value: Tensor) -> Tensor:
        return value.to(self._device).cpu()

    def choose_attention(self, job: Job) -> str:
        self._kernel = choose_kernel(self.config.attention_kernel, self._tpu, job, _UNSHARDED, self._run_once)
        return self._kernel

    def load(self, job: Job) -> None:
        blueprint = job.blueprint
        self._ops = XlaOps(make_kernel(self._kernel, self._tpu, job, _UNSHARDED), _UNSHARDED)
        model = blueprint.loss_model()
        use_experts(model, STATIC)
        blueprint.base.get_input_embeddings().register_forward_hook(lambda module, args, output: needing_grad(output))
        blueprint.move_buffers(self._device)
        waiting, shards = list(blueprint.weights), {}

        def wrap(unit: nn.Module) -> nn.Module:
            """The wrapper shards whole fp32 weights, so they are read a layer at a time."""
            inside = set(unit.modules())
            own = [weight for weight in waiting if weight.slots[0][0] in inside]
            for weight in own:
                waiting.remove(weight)
                whole = job.weight(weight)[self.mesh.region(0, weight.shape, None)]
                weight.put(nn.Parameter(whole.float().to(self._device), weight.trained))
            parameters = {weight: weight.get() for weight in own}
            wrapped = XlaFullyShardedDataParallel(unit, **private.classic_options(self.dtype))
            shards.update({weight: private.classic_shard(parameter) for weight, parameter in parameters.items()})
            return wrapped

        for layer in blueprint.layers:
            if part := remat_part(layer, self.config.remat):
                checkpoint_module(part)
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if child in blueprint.layers:
                    setattr(parent, name, wrap(child))
        self._model = wrap(model)
        self._trained: list[Tensor] = [shards[weight] for weight in blueprint.trained]
        self._shards = LocalShards(job, self._trained, self.optimizer, self.mesh, self.process_group.index)
        self._first_bad = torch.zeros(1).to(self._device)

    @torch.autograd.set_multithreading_enabled(False)  # as in `graph.tracing`
    def _run_once(self, function: Callable[[Tensors], Tensors], row: Tensors) -> Tensors:
        results = function({name: tensor.to(self._device) for name, tensor in row.items()})
        torch_xla.sync()
        return {name: tensor.cpu() for name, tensor in results.items()}

    def put(self, batch: Batch) -> Pass:
        arrays = batch[: len(Inputs._fields)]
        return Inputs(*(torch.from_numpy(rows).to(self._device) for rows in arrays)), int(batch.dropout_seeds[0])

    def train_step(self, micro_batches: Sequence[Pass], update: Update) -> Tensor:
        self._model.train()
        coefficients = self.optimizer.coefficients(update.step, update.learning_rate)
        numbers = torch.tensor([1 / update.trained_tokens, update.step, *coefficients]).to(self._device)
        total = torch.zeros(1).to(self._device)
        for inputs, seed in micro_batches:
            torch_xla.manual_seed(seed)
            total = total + self._backward(inputs, numbers)
            if self.config.gradient_accumulation_steps > 1:
                torch_xla.sync()
        ticket = self._update(total, numbers)
        torch_xla.sync()
        return ticket

    @torch.autograd.set_multithreading_enabled(False)
    def _backward(self, inputs: Inputs, numbers: Tensor) -> Tensor:
        loss = self._model(inputs, self._ops) * numbers[0]
        (loss * self.mesh.size).backward()  # the wrapper averages over replicas; the step sums
        return loss.detach()

    @torch.no_grad()
    def _update(self, total: Tensor, numbers: Tensor) -> Tensor:
        grads = [torch.zeros_like(shard) if shard.grad is None else shard.grad for shard in self._trained]
        for shard in self._trained:
            shard.grad = None
        self._first_bad, ticket = self._shards.step(
            grads, _add_replicas(total)[0], numbers, self._first_bad, self.config.max_grad_norm, _add_replicas
        )
        return ticket

    def read(self, tickets: Sequence[Tensor]) -> list[StepMetrics]:
        return [StepMetrics.of(ticket.cpu()) for ticket in tickets]

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterator[Pass]) -> float:
        self._model.eval()
        losses = []
        for inputs, _ in micro_batches:
            losses.append(self._model(inputs, self._ops))
            torch_xla.sync()
        return sum(self.process_group.gather(sum(loss.cpu().item() for loss in losses)))

    def weight_shards(self) -> Iterator[Shard]:
        return self._shards.weight_shards()

    def moment_shards(self) -> Iterator[Shard]:
        return self._shards.moment_shards()

    def facts(self) -> dict[str, Any]:
        return startup.counters(since=self._counted_before) | {"attention_kernel": self._kernel}

    def close(self) -> None:
        for name in ("_model", "_trained", "_shards"):
            vars(self).pop(name, None)


def _add_replicas(tensor: Tensor) -> Tensor:
    return xm.all_reduce(xm.REDUCE_SUM, tensor)
