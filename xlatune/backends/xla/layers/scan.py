"""A loop whose body is traced once, so that compilation does not grow with the number of its iterations.

torch_xla's own scan stacks its inputs inside the graph, which copies every weight, and it does not
say how the stacks that it writes are sharded.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor

from xlatune.backends.xla.runtime import private
from xlatune.backends.xla.spmd.sharding import Sharding, Spec, stacked

# (the iteration's index, the carried tensors, the fixed ones) -> (the next carried ones, what the iteration yields)
Body = Callable[[Tensor, list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[tuple[Tensor, Spec]]]]


def scan(
    body: Body,
    iterations: int,
    carry: Sequence[Tensor],
    fixed: Sequence[Tensor],
    inputs: Collection[Tensor],
    sharding: Sharding,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns what was carried last, and each yielded tensor stacked by its iteration's index. Records no gradients.

    `body` may use the graph's `inputs` as they are. Anything computed must come through `fixed`, or
    its whole history would be computed again in each iteration.
    """
    count = torch.zeros((), dtype=torch.int32, device=carry[0].device)
    inner_count, *inner = map(_like, (count, *carry, *fixed))
    given = [tensor.clone() for tensor in inner]  # a barrier replaces what it is given
    index = iterations - 1 - inner_count if reverse else inner_count
    carried, yielded = body(index, given[: len(carry)], given[len(carry) :])

    stacks, inner_stacks, written = [], [], []
    for value, spec in yielded:
        stacks.append(sharding.constrain(value.new_zeros(iterations, *value.shape), stacked(spec)))
        inner_stacks.append(_like(stacks[-1]))
        written.append(
            sharding.constrain(put_at(inner_stacks[-1], sharding.constrain(value, spec), index), stacked(spec))
        )

    changing = [count, *carry, *stacks]
    stand_ins = [inner_count, *inner[: len(carry)], *inner_stacks, *inner[len(carry) :], *inputs]
    computation, needs = private.lower([inner_count + 1, *carried, *written], stand_ins)
    known = [*changing, *fixed, *inputs]
    operands, places = list(changing), []
    for need in needs:
        if isinstance(need, int) and need < len(changing):
            places.append(need)
        else:
            places.append(len(operands))
            operands.append(known[need] if isinstance(need, int) else need)

    def iteration(*values: Any) -> Any:
        results = xb.Op.call(computation, [values[place] for place in places])
        return xb.Op.tuple([*map(results.get_tuple_element, range(len(changing))), *values[len(changing) :]])

    def loop(*values: Any) -> Any:
        results = xb.Op.mkwhile(values, lambda done, *_: done < _number(done, iterations), iteration)
        return xb.Op.tuple([results.get_tuple_element(place) for place in range(1, len(changing))])

    results = private.call("scan", xb.create_computation("scan", loop, xb.tensor_shape(operands)), operands)
    pairs = zip(results[len(carry) :], yielded, strict=True)
    return results[: len(carry)], [sharding.constrain(stack, stacked(spec)) for stack, (_, spec) in pairs]


def take(stack: Tensor, index: Tensor) -> Tensor:
    """stack[index], as a slice. torch would gather."""

    def cut(stack: Any, index: Any) -> Any:
        return stack.dynamic_slice(_corner(index, len(shape)), [1, *shape]).reshape(shape)

    shape = list(stack.shape[1:])
    return _apply(cut, stack, index)


def put_at(stack: Tensor, value: Tensor, index: Tensor) -> Tensor:
    """`stack` with `value` at `index`. The compiler writes in place, where torch would scatter."""

    def write(stack: Any, value: Any, index: Any) -> Any:
        return stack.dynamic_update_slice(value.reshape([1, *shape]), _corner(index, len(shape)))

    shape = list(value.shape)
    return _apply(write, stack, value, index)


def _apply(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    computation = xb.create_computation(function.__name__, function, xb.tensor_shape(tensors))
    return private.call(function.__name__, computation, tensors)[0]


def _corner(index: Any, rank: int) -> list[Any]:
    return [index, *[_number(index, 0)] * rank]


def _number(beside: Any, value: int) -> Any:
    return xb.Op.scalar(beside.builder(), value, dtype=xb.Type.S32)


def _like(tensor: Tensor) -> Tensor:
    return xb.create_placeholder_tensor(tuple(tensor.shape), tensor.dtype)
