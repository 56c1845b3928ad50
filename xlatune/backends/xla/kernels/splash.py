"""jax's Pallas splash attention inside a torch_xla graph, forward and backward."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from torch import Tensor
from torch.nn import functional as F

from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.blocks import TILE, block_size, computed_blocks
from xlatune.backends.xla.kernels.pallas import lowered
from xlatune.backends.xla.layers.saved_activations import keep
from xlatune.backends.xla.runtime import private
from xlatune.backends.xla.spmd.sharding import BATCH, HEADS, Sharding
from xlatune.model.attention.packed import Rule, beside_sinks, plain
from xlatune.utils.console import warn

# Around images, a query's place and how far it sees ahead share the 31 bits that the kernel has for the first.
_PLACE_BITS, _MOST_AHEAD = 19, 2**12 - 1


class Splash:
    def __init__(self, sharding: Sharding, longest_example: int, tpu: Tpu | None) -> None:
        self._sharding, self._longest, self._interpret = sharding, longest_example, tpu is None
        self._widens = bool(tpu and tpu.generation == "v3")  # its kernels multiply in fp32 only
        self._warned = False

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        if rule.dropout:
            if not self._warned:
                warn("This model drops attention weights, which the splash kernel cannot. Using plain attention.")
            self._warned = True
            return plain(query, key, value, segments, rule, sinks)
        has_images = not isinstance(rule.ahead, int)
        is_tower = not (has_images or rule.is_causal)
        tables = [segments] if isinstance(rule.ahead, int) else [segments, rule.ahead]
        length, width, given_dtype = query.shape[2], value.shape[3], query.dtype
        query = query * rule.scale
        if self._widens:
            query, key, value = query.float(), key.float(), value.float()
        if is_tower and width % 64:  # a tower's heads are 72 or 80 wide
            query, key, value = (F.pad(tensor, (0, -width % TILE)) for tensor in (query, key, value))
        if extra := -length % block_size(length):
            query, key, value = (F.pad(tensor, (0, 0, 0, extra)) for tensor in (query, key, value))
            tables = [F.pad(table, (0, extra), value=-1 if is_tower else 0) for table in tables]
        # No token attends further back than its example is long, so the kernel's grid ends there.
        window = min(rule.window or length, length if is_tower else self._longest)
        shapes = tuple(self._sharding.local_shape(tensor.shape, HEADS) for tensor in (query, key, value))
        dtype = str(query.dtype).removeprefix("torch.")
        reach = window if window < length else None
        ahead = min(self._longest, length, _MOST_AHEAD) if has_images else 0
        programs = _lower(shapes, dtype, reach, None if is_tower else ahead, rule.softcap, self._interpret)
        output = _Attend.apply(query, key, value, sinks, tables, programs, self._sharding)
        return output[:, :, :length, :width].to(given_dtype).transpose(1, 2).contiguous()


class _Programs(NamedTuple):
    forward: Any  # query, key, value, tables -> the output, and the logarithm of each query's summed scores
    backward: Any  # the output's gradient, those two, the inputs -> the three gradients


@functools.cache
def _lower(
    shapes: Any, dtype: str, window: int | None, ahead: int | None, softcap: float | None, interpret: bool
) -> _Programs:
    """The tables are the segments and, unless `ahead` is 0, how far each token sees ahead. None is for a tower."""
    batch_size, heads, length, _ = shapes[0]
    square, back = (length, length), window - 1 if window else None
    if ahead is None:
        mask = splash.LocalMask(square, (back, back), 0) if window else splash.FullMask(square)
    else:
        mask = splash.LocalMask(square, (back, ahead), 0) if window or ahead else splash.CausalMask(square)
    block = block_size(length)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )

    def both_ways(query: Any, key: Any, value: Any, segments: Any, *aheads: Any) -> tuple[Any, list[Any], Any]:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads), block_sizes=blocks, attn_logits_soft_cap=softcap, interpret=interpret
        )
        if ahead is not None and length > block:
            _skip_blocks(kernel, computed_blocks(segments, block, *aheads))

        def one_sequence(query: Any, key: Any, value: Any, ids: Any, *own: Any) -> Any:
            masked = _seeing_ahead(kernel, window or length, *own) if own else kernel
            return masked(query, key, value, segment_ids=splash.SegmentIds(ids, ids))

        output, pull_back = jax.vjp(lambda *heads: jax.vmap(one_sequence)(*heads, segments, *aheads), query, key, value)
        return output, *jax.tree.flatten(pull_back)

    def forward(*inputs: Any) -> tuple[Any, Any]:
        output, residuals, _ = both_ways(*inputs)
        (logsumexp,) = (residual for residual in residuals if residual.shape == (batch_size, heads, length))
        return output, logsumexp

    def backward(grad: Any, output: Any, logsumexp: Any, *inputs: Any) -> Any:
        """With these two given, nothing reads the forward kernel's results, and it is left out."""
        again, residuals, tree = both_ways(*inputs)
        known = [
            logsumexp if residual.shape == logsumexp.shape else output if residual is again else residual
            for residual in residuals
        ]
        return jax.tree.unflatten(tree, known)(grad)

    inputs = [
        *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes),
        *[jax.ShapeDtypeStruct((batch_size, length), "int32")] * (2 if ahead else 1),
    ]
    forward_program, outputs = lowered(forward, inputs, interpret)
    return _Programs(forward_program, lowered(backward, [outputs[0], *outputs, *inputs], interpret)[0])


def _seeing_ahead(kernel: Any, window: int, ahead: Any) -> Any:
    """The kernels make their mask from a number for each query, which they read at run time."""

    def is_visible(queries: Any, keys: Any) -> Any:
        places = queries & (2**_PLACE_BITS - 1)
        return (keys <= places + (queries >> _PLACE_BITS)) & (places - keys < window)

    queries = jnp.arange(len(ahead), dtype="int32") + (ahead << _PLACE_BITS)
    tables = (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    partly = (table._replace(q_sequence=queries, block_mask=table.block_mask.clip(max=1)) for table in tables)
    return type(kernel)(*partly, **kernel.kwargs | {"mask_function": is_visible})  # no block is wholly visible


def _skip_blocks(kernel: Any, computed: Any) -> None:
    """The kernels read at run time, for each step of their grid, whether to compute and which block to fetch.

    A step that is struck out names a block that is in fast memory or is needed next, so nothing is fetched for it.
    """
    numbers, last = jnp.arange(len(computed)), len(computed) - 1
    first_key, last_key = jnp.where(computed, numbers, last).min(1)[:, None], (computed * numbers).max(1)[:, None]
    first_query, last_query = jnp.where(computed.T, numbers, last).min(1), (computed.T * numbers).max(1)

    def struck(table: Any, low: Any, high: Any, idle: Any) -> Any:
        block, is_in_mask = table.data_next.astype("int32"), table.block_mask > 0
        return table._replace(
            block_mask=jnp.where((low <= block) & (block <= high), table.block_mask, 0),
            data_next=jnp.where(is_in_mask, block.clip(low, high), idle).astype(table.data_next.dtype),
        )

    by_queries = first_key, last_key, jnp.roll(first_key, -1)
    kernel.fwd_mask_info = struck(kernel.fwd_mask_info, *by_queries)
    kernel.dq_mask_info = struck(kernel.dq_mask_info, *by_queries)
    kernel.dkv_mask_info = struck(kernel.dkv_mask_info, first_query, last_query, first_query)


class _Attend(torch.autograd.Function):
    """A sink only scales the output and adds to the summed scores. Given those two, the backward kernels are right."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tables: list[Tensor],
        programs: _Programs,
        sharding: Sharding,
    ) -> Tensor:
        ctx.inputs = [keep(tensor, HEADS) for tensor in (query, key, value)], tables
        ctx.programs, ctx.sharding, ctx.sinks = programs, sharding, sinks
        results = private.call("splash", programs.forward, _local(sharding, *ctx.inputs))
        output, logsumexp = (keep(sharding.to_global(result, HEADS), HEADS) for result in results)
        if sinks is not None:
            output = (output * beside_sinks(logsumexp, sinks)[..., None]).to(output.dtype)
            logsumexp = logsumexp + F.softplus(sinks.float()[..., None] - logsumexp)
        ctx.results = output, logsumexp
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (output, logsumexp), sinks_grad = ctx.results, None
        local = _local(ctx.sharding, [grad, output, logsumexp, *ctx.inputs[0]], ctx.inputs[1])
        grads = private.call("splash_backward", ctx.programs.backward, local)
        if ctx.needs_input_grad[3]:
            sunk = (ctx.sinks.float()[..., None] - logsumexp).exp()
            sinks_grad = -(sunk * (grad.float() * output).sum(-1)).sum(-1).to(ctx.sinks.dtype)
        return *(ctx.sharding.to_global(grad, HEADS) for grad in grads), sinks_grad, None, None, None


def _local(sharding: Sharding, by_head: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
    return [*(sharding.to_local(t, HEADS) for t in by_head), *(sharding.to_local(t, BATCH) for t in tables)]
