"""XLA's own operations, where torch has none or torch_xla lowers it to something slower. They have no gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch_xla.core.xla_builder as xb
from torch import Tensor

from xlatune.backends.xla.lowering import matmul
from xlatune.backends.xla.runtime import private


def take(stack: Tensor, index: Tensor) -> Tensor:
    """stack[index], as a slice. torch would gather."""

    def cut_one(stack: Any, index: Any) -> Any:
        return stack.dynamic_slice(_corner(index, len(shape)), [1, *shape]).reshape(shape)

    shape = list(stack.shape[1:])
    return _apply(cut_one, stack, index)


def put_at(stack: Tensor, value: Tensor, index: Tensor) -> Tensor:
    """`stack` with `value` at `index`. The compiler writes in place, where torch would scatter."""

    def write(stack: Any, value: Any, index: Any) -> Any:
        return stack.dynamic_update_slice(value.reshape([1, *shape]), _corner(index, len(shape)))

    shape = list(value.shape)
    return _apply(write, stack, value, index)


def cut(tensor: Tensor, starts: Mapping[int, Tensor], sizes: Mapping[int, int]) -> Tensor:
    """A part that begins at `starts` and has `sizes`, each by its dimension. The other dimensions are whole."""

    def cut_part(whole: Any, *places: Any) -> Any:
        return whole.dynamic_slice(_corner_of(starts, places, len(shape)), shape)

    shape = [sizes.get(dim, size) for dim, size in enumerate(tensor.shape)]
    return _apply(cut_part, tensor, *starts.values())


def paste(tensor: Tensor, part: Tensor, starts: Mapping[int, Tensor]) -> Tensor:
    """The reverse of `cut`, which the compiler does in place."""

    def paste_part(whole: Any, part: Any, *places: Any) -> Any:
        return whole.dynamic_update_slice(part, _corner_of(starts, places, tensor.dim()))

    return _apply(paste_part, tensor, part, *starts.values())


def take_rows(matrix: Tensor, start: Tensor, count: int) -> Tensor:
    """They must all be there: XLA would move the start back."""

    def cut_rows(rows: Any, start: Any) -> Any:
        return rows.dynamic_slice(_corner(start, 1), [count, matrix.shape[1]])

    return _apply(cut_rows, matrix, start)


def divided(numbers: Tensor, divisor: int) -> Tensor:
    """Of int32, rounded towards 0. torch_xla divides them as floats, which a TPU does not do exactly."""

    def divide(numbers: Any) -> Any:
        return numbers / number(numbers, divisor)

    return _apply(divide, numbers)


def matmul_at(precision: str, left: Tensor, right: Tensor) -> Tensor:
    """torch_xla has one precision for all that it lowers at a time, so this is lowered by itself."""
    with matmul.at_precision(precision):
        return apart(lambda left, right: [left @ right], left, right)[0]


def apart(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """What `function` gives, as a computation that shares no constant with the rest of the graph.

    Work on each device's own parts needs that: through a shared one, the compiler takes other work for such too.
    """
    stand_ins = list(map(placeholder, tensors))
    computation, needs = private.lower(function(*(tensor.clone() for tensor in stand_ins)), stand_ins)
    return private.call("apart", computation, [tensors[need] if isinstance(need, int) else need for need in needs])


def placeholder(like: Tensor) -> Tensor:
    return xb.create_placeholder_tensor(tuple(like.shape), like.dtype)


def number(beside: Any, value: int) -> Any:
    return xb.Op.scalar(beside.builder(), value, dtype=xb.Type.S32)


def _apply(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    computation = xb.create_computation(function.__name__, function, xb.tensor_shape(tensors))
    return private.call(function.__name__, computation, tensors)[0]


def _corner(index: Any, rank: int) -> list[Any]:
    return [index, *[number(index, 0)] * rank]


def _corner_of(dims: Iterable[int], places: Sequence[Any], rank: int) -> list[Any]:
    given = dict(zip(dims, places, strict=True))
    return [given[dim] if dim in given else number(places[0], 0) for dim in range(rank)]
