"""Choose the kernels for XLA: for attention, for a mixture's experts and for a hybrid's recurrence."""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from xlatune.backends.contract import Job
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.blocked import Blocked
from xlatune.backends.xla.kernels.blocks import LARGEST_BLOCK
from xlatune.backends.xla.kernels.experts import Kind, ShardedExperts
from xlatune.backends.xla.kernels.grouped import Looped
from xlatune.backends.xla.kernels.recurrence import Scanned
from xlatune.backends.xla.lowering.primitives import apart
from xlatune.backends.xla.spmd.sharding import BATCH, HEADS, Sharding
from xlatune.errors import UserError, first_line
from xlatune.model.attention import packed as attention
from xlatune.model.checks import kernel_check
from xlatune.model.forward import Capabilities
from xlatune.model.linear_attention.recurrence import Recurrence, TpuRecurrence
from xlatune.model.moe import experts
from xlatune.utils.console import say, warn


class RaggedKernel(Protocol):
    """`ragged.Ragged`, which needs jax."""

    def takes(self, keys: Tensor, values: Tensor) -> bool: ...

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, where: list[Tensor], softcap: float | None
    ) -> list[Tensor]: ...


class Kernels(NamedTuple):
    attention: attention.Kernel
    experts: experts.Kernel
    recurrence: Recurrence


def choose_attention(asked: str, tpu: Tpu | None, job: Job, sharding: Sharding, run: kernel_check.Runner) -> str:
    meta_model = job.meta_model
    if meta_model.why_unpacked:
        return "model"
    if asked == "plain" or (asked == "auto" and not tpu):
        say("Attention: plain" + (", as asked." if asked == "plain" else ", since the splash kernel needs a TPU."))
        return "plain"
    try:
        from xlatune.backends.xla.kernels.splash import Splash
    except (ImportError, RuntimeError) as error:
        warn(f"The splash kernel needs jax ({first_line(error)}). Using plain attention, which takes more memory.")
        return "plain"
    length = min(job.train_shape.length, 3 * LARGEST_BLOCK)  # with three blocks, the probe has one to skip
    # The probe's examples are shorter than this. Saying so probes the windowed mask too.
    kernel = Splash(sharding, length * 3 // 4 + 1, tpu)
    is_trusted = kernel_check.trusted("splash", kernel, meta_model.capabilities, meta_model.dtype, length, run)
    return "splash" if is_trusted else "plain"


def choose_experts(asked: str, tpu: Tpu | None, job: Job, sharding: Sharding, run: kernel_check.Runner) -> str | None:
    if not (mixtures := job.meta_model.capabilities.mixtures):
        return None
    if asked == "plain" or (asked == "auto" and not tpu):
        say("Experts: sparse and plain" + (", as asked." if asked == "plain" else ", since megablox needs a TPU."))
        return "plain"

    is_trusted = kernel_check.trusted_grouped(
        "megablox",
        lambda groups, count: grouped_kind("megablox", tpu, sharding)(groups, count, len(groups)),
        mixtures,
        job.meta_model.dtype,
        partial(_on_each_device, sharding, run),
    )
    return "megablox" if is_trusted else "plain"


def _on_each_device(
    sharding: Sharding, run: kernel_check.Runner, function: kernel_check.Function, probe: kernel_check.Probe
) -> kernel_check.Probe:
    def local(tensors: kernel_check.Probe) -> kernel_check.Probe:
        names: list[str] = []

        def listed(*parts: Tensor) -> list[Tensor]:
            results = function(dict(zip(tensors, parts, strict=True)))
            names.extend(results)
            return list(results.values())

        found = apart(listed, *(sharding.to_local(tensor, BATCH) for tensor in tensors.values()))
        return {name: sharding.to_global(tensor, BATCH) for name, tensor in zip(names, found, strict=True)}

    return run(local, probe)


def make_ragged(attention: str, tpu: Tpu | None, sharding: Sharding) -> RaggedKernel | None:
    """For generation, where training has a Pallas kernel too."""
    if attention != "splash":
        return None
    from xlatune.backends.xla.kernels.ragged import Ragged

    return Ragged(tpu, sharding.mesh.size > 1)


def trusts_ragged(
    kernel: RaggedKernel, model: Capabilities, dtype: torch.dtype, sharding: Sharding, run: kernel_check.Runner
) -> bool:
    def by_kernel(softcap: float | None, probe: kernel_check.Probe) -> kernel_check.Probe:
        query, keys, values, hidden, *where = (probe[name][0] for name in kernel_check.OF_A_CACHE)
        keys, values = keys.unflatten(0, (2, -1)), values.unflatten(0, (2, -1))  # torch_xla shards five axes at most
        return {str(n): one[None] for n, one in enumerate(kernel(query, keys, values, hidden, where, softcap))}

    def takes(heads: attention.Heads) -> bool:
        sides = ((heads.keys, 128, width) for width in (heads.width, heads.value_width))
        return kernel.takes(*(torch.empty(own, dtype=dtype, device="meta") for own in sides))

    taken = [heads for heads in model.heads if takes(heads)]
    return kernel_check.trusted_on_cache(by_kernel, taken, dtype, partial(_on_each_device, sharding, run))


def choose_recurrence(is_checked: bool, job: Job, sharding: Sharding, run: kernel_check.Runner) -> str | None:
    if not (states := job.meta_model.capabilities.states):
        return None
    if is_checked and not kernel_check.trusted_recurrence(Scanned(sharding), states, job.meta_model.dtype, run):
        return "unrolled"
    return "scan"


def make_attention(name: str, tpu: Tpu | None, job: Job, sharding: Sharding) -> attention.Kernel:
    ways = sharding.mesh.count(HEADS[1])
    if heads := next((heads.queries for heads in job.meta_model.capabilities.all_heads if heads.queries % ways), None):
        raise UserError(f"context × tensor is {ways}, which does not divide the model's {heads} attention heads.")
    if name != "splash":
        return Blocked(job.longest_example)
    from xlatune.backends.xla.kernels.splash import Splash

    return Splash(sharding, job.longest_example, tpu)


def make_kernels(
    attention: str, experts: str | None, recurrence: str | None, tpu: Tpu | None, job: Job, sharding: Sharding
) -> Kernels:
    return Kernels(
        make_attention(attention, tpu, job, sharding),
        ShardedExperts(grouped_kind(experts, tpu, sharding), sharding),
        Scanned(sharding) if recurrence == "scan" else TpuRecurrence(),
    )


def grouped_kind(name: str | None, tpu: Tpu | None, sharding: Sharding) -> Kind:
    if name != "megablox":
        return Looped
    from xlatune.backends.xla.kernels.megablox import Megablox

    return partial(Megablox, tpu, sharding.mesh.size > 1)
