"""A run as training would set it up on a target, with no weight read."""

from dataclasses import replace
from functools import cached_property
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

import torch

from xlatune.backends.choose import check_kernels
from xlatune.backends.contract import Job
from xlatune.backends.hardware import check_matmul_precision, choose_dtype
from xlatune.backends.xla.lowering.four_bit import XlaFourBitLinear
from xlatune.backends.xla.spmd.expert_axis import with_expert_axis
from xlatune.config import RunConfig
from xlatune.data.collate import BatchShape
from xlatune.distributed.mesh import fit_mesh
from xlatune.errors import UserError
from xlatune.generation.sizing import FILLED
from xlatune.memory.estimate import Estimator
from xlatune.memory.fitting import Fit, fit
from xlatune.model.loading.files import ModelFiles
from xlatune.optim import NoState, make_optimizer
from xlatune.plan.kernels import attention_block_share
from xlatune.plan.target import OtherDevices, Target
from xlatune.training.inputs import RunInputs
from xlatune.training.schedule import Schedule
from xlatune.training.setup import Placement, Setup, set_up

if TYPE_CHECKING:
    from xlatune.plan.tracing import Tracer


class Draft:
    def __init__(self, setup: Setup, target: Target | OtherDevices, kernel: str) -> None:
        self.setup, self.target, self.kernel = setup, target, kernel
        self.source, self.meta_model = setup.batch_source, setup.meta_model
        self.config = self.source.micro_batched(setup.config)
        self.is_tuned = self.config.backend == "xla" and self.config.xla_strategy == "spmd"
        self.mesh = setup.placement.mesh
        if self.config.backend == "xla":
            self.mesh = with_expert_axis(self.mesh, self.config, self.meta_model)
        has_experts = bool(self.meta_model.capabilities.mixtures)
        fast = "megablox" if self.is_tuned else "loop" if self.config.backend == "xla" else "grouped_mm"
        self.experts = ("plain" if self.config.experts_kernel == "plain" else fast) if has_experts else None
        self.optimizer = make_optimizer(self.config)

    def changed(self, **settings: Any) -> "Draft":
        """Without its data, which these settings might pack otherwise."""
        config = replace(self.setup.config, **settings)
        placement = replace(self.setup.placement, mesh=fit_mesh(config.mesh, self.target.devices))
        return Draft(
            replace(self.setup, config=config, placement=placement, data_if_read=None), self.target, self.kernel
        )

    def on(self, target: Target) -> "Draft":
        placement = replace(self.setup.placement, mesh=fit_mesh(self.config.mesh, target.devices))
        return Draft(replace(self.setup, placement=placement), target, self.kernel)

    def job(self, batch_size: int) -> Job:
        length, parts, data = self.config.sequence_length, self.mesh.context, self.setup.data_if_read
        # With no data, the worst case: one example fills a sequence, and all of it carries loss.
        worst = BatchShape(length, length // parts, self.config.max_length, batch_size, parts, self.config.group_size)
        size, knows = (
            self.config.per_device_eval_batch_size or batch_size,
            data or self.source.generation() or self.source.needs_room_beside,
        )
        shape = self.source.shape(batch_size, parts) if knows else worst
        evaluation = self.source.eval_shape(size, parts) if knows else None
        if not knows and (self.config.eval_steps or self.config.eval_fraction or self.config.eval_dataset_name):
            evaluation = worst._replace(sequences_per_device=size)
        return Job(self.config, self.meta_model, self.setup.objective, shape, evaluation)

    def fit(self, memory_gib: float | None = None) -> Fit:
        estimator = Estimator(
            self.meta_model,
            self.optimizer,
            self.mesh,
            self.job(1).train_shape,
            self.kernel in ("plain", "model"),
            self.is_tuned,
            self.config.sorts_all_tokens,
            self.setup.objective.keeps_first_weights,
            self.setup.cache_bytes(self.mesh),
        )
        config = replace(self.config, device_memory_gib=memory_gib) if memory_gib else self.config
        beside = self.source.beside_bytes // self.mesh.copy_size
        return fit(
            config,
            estimator,
            self.target.memory,
            estimator.allows_whole_base,
            beside,
            estimator.cache,
            self.source.needs_room_beside,
        )

    def tracer(self, chosen: Fit) -> "Tracer":
        from xlatune.plan.tracing import Tracer  # an estimate needs no torch_xla

        assert self.target.tpu
        job = self.job(chosen.config.per_device_train_batch_size)
        job = replace(job, config=chosen.config, whole_base=chosen.whole_base, beside=chosen.beside)
        return Tracer(job, self.mesh, self.kernel, self.experts, self.target.tpu)

    def tracer_of_teacher(self, chosen: Fit) -> "Tracer | None":
        from xlatune.plan.tracing import Tracer

        assert self.target.tpu
        for job in self.source.other_jobs(self.job(chosen.config.per_device_train_batch_size).train_shape):
            held = chosen.estimate._replace(kept_activations=0, working=0).total - chosen.beside
            config, model = replace(job.config, gradient_accumulation_steps=1), job.meta_model
            job = replace(job, config=config, other_optimizer=NoState(0.0), beside=held * bool(chosen.beside))
            mesh = with_expert_axis(self.setup.placement.mesh, config, model)
            fast = "plain" if config.experts_kernel == "plain" else "megablox" if self.is_tuned else "loop"
            kernel = "model" if model.why_unpacked else "plain" if config.attention_kernel == "plain" else "splash"
            return Tracer(job, mesh, kernel, fast if model.capabilities.mixtures else None, self.target.tpu)
        return None

    @cached_property
    def teacher_bytes(self) -> int:
        """On a device, of its weights."""
        jobs = self.source.other_jobs(self.job(1).train_shape)
        return sum(weight.nbytes for job in jobs for weight in job.meta_model.weights) // self.mesh.copy_size

    @cached_property
    def fits_by_estimate(self) -> bool:
        return max(self.fit().estimate.total, self.teacher_bytes / FILLED) <= self.target.memory

    @cached_property
    def block_share(self) -> float:
        """Of the causal blocks of attention, those that splash computes."""
        data, size = self.setup.data_if_read, self.fit().config.per_device_train_batch_size
        return attention_block_share(data.train, size) if data and not self.source.generation() else 1.0

    @property
    def steps(self) -> int | None:
        """Of the whole run, if the settings and the data tell."""
        config, data = self.config, self.setup.data_if_read
        if not data:
            return config.max_steps if config.max_steps > 0 else None
        return Schedule(config, self.source.steps_per_epoch).total


def draft_of(config: RunConfig, target: Target | OtherDevices, reads_data: bool = True) -> Draft:
    if config.xla_strategy == "classic" or (target.tpu and config.backend not in ("auto", "xla", "torchtpu")):
        raise UserError("A TPU's plan is not for that backend or strategy. Remove backend, use_cpu or xla_strategy.")
    if config.backend == "auto":
        is_colabs = util.find_spec("torch_tpu") and target.devices == 1 and not util.find_spec("torch_xla")
        config = replace(config, backend="torchtpu" if is_colabs else "xla")
    check_kernels(config, config.backend)
    if config.xla_strategy == "fsdpv2" or config.backend == "torchtpu":
        config = config.checkpointed_by_default()
    if config.xla_strategy == "fsdpv2":
        config = replace(config, attention_kernel="plain")
    elif config.backend == "xla" and not target.tpu:
        config = replace(config, attention_kernel="plain", experts_kernel="plain")
    if config.num_devices not in (None, target.devices):
        raise UserError(f"num_devices is {config.num_devices}, but {target} has {target.devices}. Leave it unset.")
    if not (reads_data and config.dataset_name):
        config = replace(config, max_length=config.length_without_data)
    if config.max_length is None and not (reads_data and config.dataset_name):
        raise UserError("With max_length=None the length follows from the data. Set dataset_name or max_length.")
    check_matmul_precision(config.matmul_precision, target.tpu)
    files = ModelFiles(config, config_only=True)
    placement = Placement(fit_mesh(config.mesh, target.devices), _dtype(config, target), XlaFourBitLinear)
    setup = set_up(config, placement, RunInputs(files=files), reads_data=reads_data and bool(config.dataset_name))
    fast = "splash" if config.backend == "xla" else "sdpa"
    fast = "plain" if config.backend == "torchtpu" and setup.meta_model.capabilities.has_sinks else fast
    kernel = "model" if setup.meta_model.why_unpacked else "plain" if config.attention_kernel == "plain" else fast
    return Draft(setup, target, kernel)


def _dtype(config: RunConfig, target: Target | OtherDevices) -> torch.dtype:
    if config.backend in ("xla", "torchtpu"):
        return getattr(torch, choose_dtype(config.asked_dtype, target.tpu))
    capability = torch.cuda.get_device_capability() if config.backend == "cuda" else None
    return import_module("gpu_backend.device").choose_dtype(config.asked_dtype, capability)
