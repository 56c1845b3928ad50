"""The steps of `benchmarks.plan`, as far as they can be followed without a TPU's compiler.

python -m benchmarks.traced [WORD ...]    (unless words choose others: the 8B Llama, and this year's families)
"""

import sys
import tempfile
import time

from benchmarks.children import print_table
from benchmarks.plan import CASES, CHECKPOINTED, FAMILIES, IMAGES, plan, prepared
from tests.support.partition import partitioned
from xlatune.plan import costs

HEADER = ["case", "checkpointed", "estimate, GiB", "in s", "mesh", "checkpoint GiB", "instructions", "GiB received"]


def row(name, folder):
    model, tpu, length, flags = CASES[name]
    started = time.perf_counter()
    found = plan(folder, model, tpu, length, f"{flags} --compile false")
    seconds = time.perf_counter() - started
    _, text = partitioned(prepared(folder, model, tpu, length, flags))
    return [
        name,
        CHECKPOINTED[found["gradient_checkpointing"]],
        f"{found['estimate']['peak_hbm_gib']:.2f}" + ("" if found["fits"] else ", no fit"),
        f"{seconds:.0f}",
        ",".join(f"{axis}={size}" for axis, size in found["mesh"].items() if size > 1),
        f"{found['checkpoint_gib']:.1f}",
        f"{len({step.name for step, _, _ in costs.walk(text)}):,}",
        f"{sum(costs.read(text).collectives.values()) / 2**30:.1f}",
    ]


def main(words):
    chosen = [name for name in CASES if any(word in name for word in words)] or ["8B, v5e-8, 2,048", *FAMILIES, *IMAGES]
    with tempfile.TemporaryDirectory() as folder:
        print_table(HEADER, (row(name, folder) for name in chosen))


if __name__ == "__main__":
    main(sys.argv[1:])
