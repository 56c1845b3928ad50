"""Choices that the TPU compiler decided: each a change to one run, compiled beside the run as it is.

python -m benchmarks.tuning [WORD ...]    (only the cases whose names hold one of the words)
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial

from benchmarks import models
from benchmarks.children import in_child, print_table
from benchmarks.plan import ALL, HEADER, LORA, arguments, row


def whole_adapters():
    from xlatune.backends.xla.spmd import layout

    layout.SMALLEST_SHARDED = 2**20


def inputs_on_the_host():
    """Of the stacks in the loop, only the layers' saved inputs have four dimensions."""
    from torch_xla.experimental.stablehlo_custom_call import place_to_device, place_to_host

    from xlatune.backends.xla.layers import remat, scan

    put_at, take = scan.put_at, remat.take
    scan.put_at = lambda stack, value, at: put_at(stack, place_to_host(value) if stack.dim() == 4 else value, at)
    remat.take = lambda stack, at: place_to_device(take(stack, at)) if stack.dim() == 4 else take(stack, at)


def a_quarter_trained():
    from xlatune.plan.draft import Draft

    def job(self, rows, whole=Draft.job):
        found = whole(self, rows)
        return replace(found, train_shape=found.train_shape._replace(targets=found.train_shape.targets // 4))

    Draft.job = job


def fast_memory(mib):
    os.environ["LIBTPU_INIT_ARGS"] = f"--xla_tpu_scoped_vmem_limit_kib={mib * 1024}"


SHORT, LONG = ("8B", "v5e-8", 2048, LORA), ("8B", "v5e-8", 8192, f"{LORA} {ALL}")
CASES = {
    "8B, v5e-8, 2,048, as it is": (SHORT, None),
    "recompute the MLPs": ((*SHORT[:3], f"{LORA} {ALL} mlp"), None),
    "recompute every layer": ((*SHORT[:3], f"{LORA} {ALL}"), None),
    "adapters whole on each chip": (SHORT, whole_adapters),
    "a quarter of the tokens carry loss": (SHORT, a_quarter_trained),
    "8B, v5e-8, 8,192, as it is": (LONG, None),
    "saved inputs on the host": (LONG, inputs_on_the_host),
    "v6e-8, 32 MiB of fast memory": (("8B", "v6e-8", 4096, LORA), partial(fast_memory, 32)),
    "v6e-8, 64 MiB of fast memory": (("8B", "v6e-8", 4096, LORA), partial(fast_memory, 64)),
    "v6e-8, 96 MiB of fast memory": (("8B", "v6e-8", 4096, LORA), partial(fast_memory, 96)),
    "v5p-8, 16 MiB of fast memory": (("8B", "v5p-8", 4096, LORA), partial(fast_memory, 16)),
    "v5p-8, 32 MiB of fast memory": (("8B", "v5p-8", 4096, LORA), partial(fast_memory, 32)),
}


def changed_plan(run, change):
    from xlatune import cli
    from xlatune.plan.draft import Draft

    def trace_changed(*args, plain=Draft.tracer):  # by now XLA's variables are set
        if change:
            change()
        return plain(*args)

    Draft.tracer = trace_changed
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(arguments(models.write(folder, run[0]), *run[1:]))
    return json.loads(printed.getvalue())


def main(words):
    chosen = {name: case for name, case in CASES.items() if not words or any(word in name for word in words)}
    plans = ((name, in_child(changed_plan, *case)) for name, case in chosen.items())
    print_table([*HEADER, "Mcycles"], ([*row(name, found), f"{found['cycles'] / 1e6:,.0f}"] for name, found in plans))


if __name__ == "__main__":
    main(sys.argv[1:])
