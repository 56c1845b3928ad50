"""Loops whose body is traced once, so that compilation does not grow with the number of their iterations.

torch_xla's own scan stacks its inputs inside the graph, which copies every weight, and it does not
say how the stacks that it writes are sharded.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor

from xlatune.backends.xla.lowering.primitives import number, placeholder, put_at
from xlatune.backends.xla.runtime import private
from xlatune.backends.xla.spmd.sharding import Sharding, Spec, stacked

# (the iteration's index, the carried tensors, the fixed ones) -> (the next carried ones, what the iteration yields)
Body = Callable[[Tensor, list[Tensor], list[Tensor]], tuple[list[Tensor], Sequence[tuple[Tensor, Spec]]]]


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
    carried, (stacks,) = scan_stages([Stage(body, 1)], iterations, carry, fixed, inputs, sharding, reverse)
    return carried, stacks


class Stage(NamedTuple):
    body: Body
    times: int  # in each iteration. Its index counts on from one iteration to the next


def scan_stages(
    stages: Sequence[Stage],
    iterations: int,
    carry: Sequence[Tensor],
    fixed: Sequence[Tensor],
    inputs: Collection[Tensor],
    sharding: Sharding,
    reverse: bool = False,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """A scan whose iteration runs each stage in turn, in a loop of its own. It gives the stacks of each stage.

    An inner loop writes straight into the outer one's stacks, so nothing is copied between them.
    """
    outer = _Loop(iterations, carry, fixed, reverse)
    carried, stacks = outer.carry, [list[_Stack]() for _ in stages]
    for (body, times), own in list(zip(stages, stacks, strict=True))[:: -1 if reverse else 1]:
        inner = _Loop(times, carried, [outer.index, *outer.fixed], reverse) if times > 1 else None
        index = inner.fixed[0] * times + inner.index if inner else outer.index
        carried, yielded = body(index, inner.carry, inner.fixed[1:]) if inner else body(index, carried, outer.fixed)
        own += [_Stack.of(value, spec, index, iterations * times, sharding) for value, spec in yielded]
        if inner:
            outside = [placeholder(stack.first) for stack in own]
            carried, written = inner.run(
                carried, [s._replace(first=o) for s, o in zip(own, outside, strict=True)], inputs
            )
            own[:] = [s._replace(before=o, after=w) for s, o, w in zip(own, outside, written, strict=True)]
    carried, written = outer.run(carried, [stack for own in stacks for stack in own], inputs)
    rest = iter(written)
    return carried, [[sharding.constrain(next(rest), stack.spec) for stack in own] for own in stacks]


class _Stack(NamedTuple):
    """What a loop writes into: as it begins, and inside the body, before and after the writing."""

    first: Tensor
    before: Tensor
    after: Tensor
    spec: Spec

    @classmethod
    def of(cls, value: Tensor, spec: Spec, index: Tensor, depth: int, sharding: Sharding) -> "_Stack":
        zeros = sharding.constrain(value.new_zeros(depth, *value.shape), stacked(spec))
        after = put_at(before := placeholder(zeros), sharding.constrain(value, spec), index)
        return cls(zeros, before, sharding.constrain(after, stacked(spec)), stacked(spec))


class _Loop:
    """Trace its body on `index`, `carry` and `fixed`, and then call `run` with what that gave."""

    def __init__(self, iterations: int, carry: Sequence[Tensor], fixed: Sequence[Tensor], reverse: bool) -> None:
        self._iterations, self._changing = iterations, 1 + len(carry)
        self._known = [torch.zeros((), dtype=torch.int32, device=carry[0].device), *carry, *fixed]
        self._stand_ins = count, *others = list(map(placeholder, self._known))
        given = [tensor.clone() for tensor in others]  # a barrier replaces what it is given
        self.carry, self.fixed = given[: len(carry)], given[len(carry) :]
        self.index = iterations - 1 - count if reverse else count

    def run(
        self, carried: Sequence[Tensor], stacks: Sequence[_Stack], inputs: Collection[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        def with_stacks(tensors: Sequence[Tensor], own: Iterable[Tensor]) -> list[Tensor]:
            return [*tensors[: self._changing], *own, *tensors[self._changing :], *inputs]

        results = _while_below(
            self._iterations,
            [self._stand_ins[0] + 1, *carried, *(stack.after for stack in stacks)],
            with_stacks(self._stand_ins, (stack.before for stack in stacks)),
            with_stacks(self._known, (stack.first for stack in stacks)),
        )
        return results[: len(carried)], results[len(carried) :]


def loop(
    body: Callable[[Tensor, list[Tensor], list[Tensor]], Sequence[Tensor]],
    iterations: Tensor,
    usual: int,
    carry: Sequence[Tensor],
    fixed: Sequence[Tensor],
    inputs: Collection[Tensor] = (),
) -> list[Tensor]:
    """Like `scan`, as many times as the device finds in `iterations`. It yields nothing.

    It counts up to `usual`, from wherever it must, so a plan reads that number as it reads a scan's.
    """
    start = usual - iterations
    known = [start, *carry, *fixed, start.clone()]
    count, *inner, first = stand_ins = list(map(placeholder, known))
    given = [tensor.clone() for tensor in inner]
    carried = body(count - first, given[: len(carry)], given[len(carry) :])
    return _while_below(usual, [count + 1, *carried], [*stand_ins, *inputs], [*known, *inputs])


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
