"""The arithmetic inside kernels, of which the compiler says nothing."""

import numpy as np

from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.blocks import block_size, causal_blocks, computed_blocks
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import shuffled
from xlatune.distributed.mesh import Mesh
from xlatune.model.meta_model import MetaModel
from xlatune.model.moe.experts import expert_modules, stack_names
from xlatune.model.quantization.four_bit import FourBitStack

_SAMPLED = 2048  # sequences


def attention_block_share(packed: PackedSequences, batch_size: int) -> float:
    """Of the causal blocks, those that splash computes for micro-batches of this data, in a layer with no window."""
    block, lengths = block_size(packed.length), packed.examples.member_lengths()
    numbers = shuffled(len(packed), 0, "plan")[:_SAMPLED]
    segments = np.zeros((len(numbers), packed.length + -packed.length % block), np.int32)
    for own, number in zip(segments, numbers, strict=True):
        members = lengths[packed.members(number)].ravel()
        own[: members.sum()] = np.repeat(np.arange(1, len(members) + 1), members)
    micro_batches = np.split(segments, range(batch_size, len(segments), batch_size))
    return float(np.mean([computed_blocks(one, block).sum() for one in micro_batches])) / causal_blocks(packed.length)


def megablox_flops(meta_model: MetaModel, mesh: Mesh, tpu: Tpu) -> int:
    """For a token, with no tile left half empty. An adapter's matmuls count as wide as the lanes that they take."""
    from xlatune.backends.xla.kernels.megablox import is_expanded_whole
    from xlatune.backends.xla.kernels.pallas import LANES

    total = 0
    for mixture, module in zip(meta_model.capabilities.mixtures, expert_modules(meta_model.base), strict=False):
        sides = (mixture.hidden, mixture.up), (mixture.inner, mixture.hidden)
        # The backward pass computes the first projection again, and the first factor of the second's adapter.
        for name, (inputs, outputs), passes in zip(stack_names(module), sides, (3, 2), strict=True):
            weight, adapter = getattr(module, name), getattr(module, "xlatune_adapters", {}).get(name)
            size = mixture.experts // mesh.expert * inputs * outputs * meta_model.dtype.itemsize
            if not isinstance(weight, FourBitStack) or is_expanded_whole(size, tpu):
                total += 2 * mixture.chosen * inputs * outputs * (passes + (not meta_model.is_adapter))
            if adapter:
                total += 2 * mixture.chosen * max(LANES, adapter.r["default"]) * (4 * inputs + (passes + 1) * outputs)
        total += 2 * mixture.chosen * LANES * (2 * mixture.hidden + LANES)  # the sums by token
    return total
