"""A Pallas kernel for one token's attention to a cache. It fetches only the blocks that each row has filled."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from torch import Tensor

from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.pallas import LANES, lowered
from xlatune.backends.xla.runtime import private

_BLOCK_BYTES = 2**20  # of keys and values. With less, a grid step's own cost would show
_LARGEST_BYTES = 2**22  # the fast memory holds two such, and their scores
_LOWEST = -1e30


class Ragged:
    """It works on one device's own part of each tensor."""

    def __init__(self, tpu: Tpu | None, is_sharded: bool) -> None:
        self._tpu, self._is_sharded = tpu, is_sharded

    def takes(self, keys: Tensor, values: Tensor) -> bool:
        """A TPU lays out narrower heads otherwise than a kernel wants them, and would copy the cache for it."""
        heads, size, width = keys.shape[-3:]
        is_small = heads * LANES * (width + values.shape[-1]) * keys.element_size() <= _LARGEST_BYTES
        has_whole_lanes = not (width % LANES or values.shape[-1] % LANES)
        is_supported = not self._tpu or (has_whole_lanes and self._tpu.generation != "v3")  # which has no bf16 there
        return size % LANES == 0 and is_small and is_supported

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, where: list[Tensor], softcap: float | None
    ) -> list[Tensor]:
        """The logarithm of each query's summed scores, and its output.

        query [rows, heads, queries of a head, width] is scaled. keys and values are [rows, heads, size, width], or
        stacks of those. hidden is int32 [rows, 1, size]. `where` has each row's length and, for stacks, the layer [1].
        """
        shapes = tuple(tuple(tensor.shape) for tensor in (query, keys, values))
        program = _lower(shapes, str(keys.dtype).removeprefix("torch."), softcap, not self._tpu, self._is_sharded)
        return private.call("ragged_attention", program, [query, keys, values, hidden, *where])


def _kernel(softcap: float | None, *refs: Any) -> None:
    """The softmax is taken a block at a time, with its running maximum and sum."""
    lengths, _, query, keys, values, hidden, logsumexp, output, highest, total = refs
    row, block = pl.program_id(0), pl.program_id(1)

    @pl.when(block == 0)
    def begin() -> None:
        highest[...] = jnp.full_like(highest, _LOWEST)
        total[...], output[...] = jnp.zeros_like(total), jnp.zeros_like(output)

    @pl.when(block * keys.shape[1] < lengths[row])
    def add() -> None:
        scores = jnp.einsum("hqd,hkd->hqk", query[...], keys[...], preferred_element_type=jnp.float32)
        scores = jnp.tanh(scores / softcap) * softcap if softcap else scores
        scores = jnp.where(hidden[...][None] > 0, _LOWEST, scores)
        new = jnp.maximum(highest[...], scores.max(2, keepdims=True))
        powers, kept = jnp.exp(scores - new), jnp.exp(highest[...] - new)
        mixed = jnp.einsum("hqk,hkd->hqd", powers.astype(values.dtype), values[...], preferred_element_type=jnp.float32)
        highest[...], total[...] = new, kept * total[...] + powers.sum(2, keepdims=True)
        output[...] = kept * output[...] + mixed

    @pl.when(block == pl.num_programs(1) - 1)
    def end() -> None:
        divisor = jnp.maximum(total[...], 1.0)  # the highest score adds 1, so only an empty row has less
        output[...] = output[...] / divisor
        logsumexp[...] = highest[...] + jnp.log(divisor)


@functools.cache
def _lower(shapes: Any, dtype: str, softcap: float | None, interpret: bool, is_sharded: bool) -> Any:
    (rows, heads, queries, width), (*stacked, _, _, size, _), value_width = shapes[0], shapes[1], shapes[2][-1]
    a_token = heads * (width + value_width) * jnp.dtype(dtype).itemsize
    length = max(
        n for n in range(LANES, size + 1, LANES) if size % n == 0 and (n == LANES or n * a_token <= _BLOCK_BYTES)
    )
    padded = -(-queries // 8) * 8

    def last_needed(row: Any, block: Any, lengths: Any) -> Any:
        """A block is not fetched again, so those past a row's end cost no reading."""
        return jnp.minimum(block, jax.lax.div(jnp.maximum(lengths[row] - 1, 0), length))

    def of_row(wide: int) -> Any:
        return pl.BlockSpec((None, heads, padded, wide), lambda row, *_: (row, 0, 0, 0))

    def of_cache(wide: int) -> Any:
        def place(row: Any, block: Any, lengths: Any, layer: Any) -> Any:
            return *[layer[0]] * len(stacked), row, 0, last_needed(row, block, lengths), 0

        return pl.BlockSpec((*[None] * len(stacked), None, heads, length, wide), place)

    of_hidden = pl.BlockSpec(
        (None, 1, length), lambda row, block, lengths, _: (row, 0, last_needed(row, block, lengths))
    )
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(rows, size // length),
        in_specs=[of_row(width), of_cache(width), of_cache(value_width), of_hidden],
        out_specs=[of_row(1), of_row(value_width)],
        scratch_shapes=[pltpu.VMEM((heads, padded, 1), jnp.float32)] * 2,
    )
    results = [jax.ShapeDtypeStruct((rows, heads, padded, wide), jnp.float32) for wide in (1, value_width)]

    def ragged(query: Any, keys: Any, values: Any, hidden: Any, lengths: Any, *layer: Any) -> tuple[Any, Any]:
        call = pl.pallas_call(functools.partial(_kernel, softcap), results, grid_spec=grid, interpret=interpret)
        query = jnp.pad(query, ((0, 0), (0, 0), (0, padded - queries), (0, 0)))
        logsumexp, output = call(lengths, layer[0] if layer else lengths[:1], query, keys, values, hidden)
        return logsumexp[:, :, :queries], output[:, :, :queries].astype(dtype)

    numbers = [jax.ShapeDtypeStruct(shape, "int32") for shape in ((rows, 1, size), (rows,), *[(1,)] * len(stacked))]
    inputs = [*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), *numbers]
    return lowered(ragged, inputs, interpret, is_sharded)[0]
