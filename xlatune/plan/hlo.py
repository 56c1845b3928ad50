"""Read an HLO module's text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from xlatune.errors import RunError

# From jax 0.10 on, a kernel's metadata has lines of its own, and the last begins with two braces.
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}(?!\})", re.M | re.S)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Array(NamedTuple):
    kind: str
    sizes: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.count * int(re.sub(r"\D", "", self.kind) or 8) // 8

    @property
    def sides(self) -> tuple[int, ...]:
        """The same for any order of its dimensions, and without those of 1."""
        return tuple(sorted(size for size in self.sizes if size > 1))


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    rest: str

    @property
    def arrays(self) -> list[Array]:
        """Of its result."""
        found = _ARRAY.findall(self.shape)
        return [Array(kind, tuple(map(int, filter(None, sizes.split(","))))) for kind, sizes in found]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    @property
    def cycles(self) -> int:
        """As the TPU's compiler estimates them."""
        found = re.search(r'"estimated_cycles":"(\d+)"', self.rest)
        return int(found[1]) if found else 0

    @property
    def is_kernel(self) -> bool:
        return self.operation == "custom-call" and 'custom_call_target="tpu_custom_call"' in self.rest

    @property
    def collective(self) -> str | None:
        return kind if (kind := self.operation.removesuffix("-start")) in _COLLECTIVES else None

    @property
    def received(self) -> int:
        """A collective's bytes on one device, as on a ring, which moves the least."""
        arrays = self.arrays
        if self.operation in ("all-gather-start", "collective-permute-start"):  # (operands, results, flags)
            arrays = [array for array in arrays if array.sizes]
            arrays = arrays[len(arrays) // 2 :]
        listed = re.search(r"replica_groups=\{\{([\d,]+)\}", self.rest)
        counted = re.search(r"replica_groups=\[\d+,(\d+)\]", self.rest)
        group = len(listed[1].split(",")) if listed else int(counted[1]) if counted else 0
        size, times = sum(array.nbytes for array in arrays), {"all-reduce": 2, "reduce-scatter": group}
        return size * (group - 1) * times.get(str(self.collective), 1) // group if group else size


Computation = dict[str, Instruction]


def computations(text: str) -> Iterator[tuple[Computation, int]]:
    """Each that runs, once for each place that calls it, and how often it runs from there."""
    found, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        parsed = (_INSTRUCTION.match(line) for line in body.splitlines())
        found[name] = {line[1]: Instruction(*line.groups()) for line in parsed if line}
        entry = name if is_entry else entry
    waiting = [(entry, 1)]
    while waiting:
        name, times = waiting.pop()
        yield found[name], times
        for instruction in found[name].values():
            if instruction.operation == "while":
                body = re.findall(r"body=%?([\w.-]+)", instruction.rest)[0]
                waiting.append((body, times * _iterations(instruction, found)))
            elif called := re.search(r"calls=%?([\w.-]+)", instruction.rest):
                waiting.append((called[1], times))
            elif instruction.operation == "call":
                waiting += [(name, times) for name in re.findall(r"to_apply=%?([\w.-]+)", instruction.rest)]


def walk(text: str) -> Iterator[tuple[Instruction, int, Computation]]:
    """Each instruction, how often it runs, and all those of its computation."""
    return ((step, times, steps) for steps, times in computations(text) for step in steps.values())


def _iterations(loop: Instruction, found: dict[str, Computation]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
        return int(known[1])
    # Ours and the partitioner's both count up from 0, by 1, to the one constant of their condition.
    condition = found[re.findall(r"condition=%?([\w.-]+)", loop.rest)[0]].values()
    limits = [step.rest.partition(")")[0] for step in condition if step.operation == "constant"]
    if len(limits) != 1 or not limits[0].isdecimal():
        raise RunError(f"Cannot tell how often the loop {loop.name} runs, so its work cannot be counted.")
    return int(limits[0])
