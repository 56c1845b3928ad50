"""Add up what a compiled module does on one device, counting a loop's body once for each of its iterations."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from xlatune.errors import RunError

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Costs(NamedTuple):
    cycles: int  # the compiler's estimates. It makes none for kernels, or for waiting on other devices
    flops: int  # of matmuls outside kernels
    kernel_calls: int
    collectives: dict[str, int]  # bytes that a device receives, by kind


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    rest: str

    @property
    def cycles(self) -> int:
        found = re.search(r'"estimated_cycles":"(\d+)"', self.rest)
        return int(found[1]) if found else 0


def read(text: str) -> Costs:
    cycles = flops = kernels = 0
    received: dict[object, tuple[str, int]] = {}
    for instruction, times, neighbours in walk(text):
        cycles += times * instruction.cycles
        kernels += times * ('custom_call_target="tpu_custom_call"' in instruction.rest)
        if instruction.operation == "convolution":
            flops += times * _flops(instruction, neighbours)
        if (kind := instruction.operation.removesuffix("-start")) in _COLLECTIVES:
            # The compiler spreads one collective over several fusions, each with a copy of it.
            channel = re.search(r"channel_id=(\d+)", instruction.rest)
            key = (channel[1], kind, _arrays(instruction.shape)[-1]) if channel else instruction.name
            received[key] = kind, times * _received(instruction, kind)
    collectives: Counter[str] = Counter()
    for kind, size in received.values():
        collectives[kind] += size
    return Costs(cycles, flops, kernels, dict(collectives))


def walk(text: str) -> Iterator[tuple[Instruction, int, dict[str, Instruction]]]:
    """Each instruction, how often it runs, and all those of its computation."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        parsed = (_INSTRUCTION.match(line) for line in body.splitlines())
        computations[name] = {found[1]: Instruction(*found.groups()) for found in parsed if found}
        entry = name if is_entry else entry
    waiting = [(entry, 1)]
    while waiting:
        name, times = waiting.pop()
        for instruction in computations[name].values():
            yield instruction, times, computations[name]
            if instruction.operation == "while":
                body = re.search(r"body=%?([\w.-]+)", instruction.rest)
                waiting.append((body[1], times * _iterations(instruction, computations)))  # type: ignore[index]
            elif called := re.search(r"calls=%?([\w.-]+)", instruction.rest):
                waiting.append((called[1], times))
            elif instruction.operation == "call":
                waiting += [(name, times) for name in re.findall(r"to_apply=%?([\w.-]+)", instruction.rest)]


def _iterations(loop: Instruction, computations: dict[str, dict[str, Instruction]]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
        return int(known[1])
    # Ours and the partitioner's both count up from 0, by 1, to the one constant of their condition.
    condition = computations[re.findall(r"condition=%?([\w.-]+)", loop.rest)[0]].values()
    limits = [step.rest.partition(")")[0] for step in condition if step.operation == "constant"]
    if len(limits) != 1 or not limits[0].isdecimal():
        raise RunError(f"Cannot tell how often the loop {loop.name} runs, so its cycles cannot be counted.")
    return int(limits[0])


def _arrays(shape: str) -> list[tuple[str, tuple[int, ...]]]:
    return [(kind, tuple(map(int, filter(None, sizes.split(","))))) for kind, sizes in _ARRAY.findall(shape)]


def _bytes(arrays: list[tuple[str, tuple[int, ...]]]) -> int:
    return sum(math.prod(sizes) * int(re.sub(r"\D", "", kind) or 8) // 8 for kind, sizes in arrays)


def _received(instruction: Instruction, kind: str) -> int:
    """As on a ring, which moves the least."""
    arrays = _arrays(instruction.shape)
    if instruction.operation in ("all-gather-start", "collective-permute-start"):  # (operands, results, flags)
        arrays = [array for array in arrays if array[1]]
        arrays = arrays[len(arrays) // 2 :]
    listed = re.search(r"replica_groups=\{\{([\d,]+)\}", instruction.rest)
    counted = re.search(r"replica_groups=\[\d+,(\d+)\]", instruction.rest)
    group = len(listed[1].split(",")) if listed else int(counted[1]) if counted else 0
    if not group:
        return _bytes(arrays)
    return _bytes(arrays) * (group - 1) * {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1) // group


def _flops(matmul: Instruction, neighbours: dict[str, Instruction]) -> int:
    """A TPU runs every matmul as a convolution, with other dimensions dressed up as its window."""
    right = re.findall(r"%?([A-Za-z][\w.-]*)", matmul.rest.partition(")")[0])[-1]
    labels = re.findall(r"dim_labels=\w+_(\w+)->", matmul.rest)[0]
    sizes = dict(zip(labels, _arrays(neighbours[right].shape)[0][1], strict=True))
    summed = sizes["i"]
    window = dict(re.findall(r"(size|pad|lhs_dilate)=([\dx_-]+)", matmul.rest))
    for axis, size in enumerate(window.get("size", "").split("x") if "size" in window else ()):
        is_padded = "pad" in window and window["pad"].split("x")[axis] != "0_0"
        is_dilated = "lhs_dilate" in window and window["lhs_dilate"].split("x")[axis] != "1"
        summed *= 1 if is_padded or is_dilated else int(size)
    return 2 * math.prod(_arrays(matmul.shape)[0][1]) * summed
