"""Loops whose body is traced once, so that compilation does not grow with the number of their iterations.

torch_xla's own scan stacks its inputs inside the graph, which copies every weight, and it does not
say how the stacks that it writes are sharded.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor

from xlatune.backends.xla.lowering.primitives import number, placeholder, put_at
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
    inner_count, *inner = map(placeholder, (count, *carry, *fixed))
    given = [tensor.clone() for tensor in inner]  # a barrier replaces what it is given
    index = iterations - 1 - inner_count if reverse else inner_count
    carried, yielded = body(index, given[: len(carry)], given[len(carry) :])

    stacks, inner_stacks, written = [], [], []
    for value, spec in yielded:
        stacks.append(sharding.constrain(value.new_zeros(iterations, *value.shape), stacked(spec)))
        inner_stacks.append(placeholder(stacks[-1]))
        written.append(
            sharding.constrain(put_at(inner_stacks[-1], sharding.constrain(value, spec), index), stacked(spec))
        )

    stand_ins = [inner_count, *inner[: len(carry)], *inner_stacks, *inner[len(carry) :], *inputs]
    known = [count, *carry, *stacks, *fixed, *inputs]
    results = _while_below(iterations, [inner_count + 1, *carried, *written], stand_ins, known)
    pairs = zip(results[len(carry) :], yielded, strict=True)
    return results[: len(carry)], [sharding.constrain(stack, stacked(spec)) for stack, (_, spec) in pairs]


def loop(
    body: Callable[[Tensor, list[Tensor], list[Tensor]], Sequence[Tensor]],
    iterations: Tensor,
    usual: int,
    carry: Sequence[Tensor],
    fixed: Sequence[Tensor],
) -> list[Tensor]:
    """Like `scan`, as many times as the device finds in `iterations`. It yields nothing.

    It counts up to `usual`, from wherever it must, so a plan reads that number as it reads a scan's.
    """
    start = usual - iterations
    known = [start, *carry, *fixed, start.clone()]
    count, *inner, first = stand_ins = list(map(placeholder, known))
    given = [tensor.clone() for tensor in inner]
    carried = body(count - first, given[: len(carry)], given[len(carry) :])
    return _while_below(usual, [count + 1, *carried], stand_ins, known)


def _while_below(limit: int, following: list[Tensor], stand_ins: list[Tensor], known: list[Tensor]) -> list[Tensor]:
    """`following` are made of `stand_ins`, and replace the first of those. The very first is the counter."""
    changing = len(following)
    computation, needs = private.lower(following, stand_ins)
    operands, places = known[:changing], []
    for need in needs:
        if isinstance(need, int) and need < changing:
            places.append(need)
        else:
            places.append(len(operands))
            operands.append(known[need] if isinstance(need, int) else need)

    def iteration(*values: Any) -> Any:
        results = xb.Op.call(computation, [values[place] for place in places])
        return xb.Op.tuple([*map(results.get_tuple_element, range(changing)), *values[changing:]])

    def whole(*values: Any) -> Any:
        results = xb.Op.mkwhile(values, lambda done, *_: done < number(done, limit), iteration)
        return xb.Op.tuple([results.get_tuple_element(place) for place in range(1, changing)])

    return private.call("scan", xb.create_computation("scan", whole, xb.tensor_shape(operands)), operands)
