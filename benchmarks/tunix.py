"""The 8B model's LoRA step beside Tunix's, both traced for a v5e-8 and given to XLA's CPU compiler.

python -m benchmarks.tunix PYTHON    (of an environment with google-tunix)
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")

from benchmarks.children import print_table
from benchmarks.plan import ALL, LORA, prepared
from tests.support.partition import partitioned
from xlatune.plan import costs, roofline
from xlatune.plan.compiler import Module, compile_module
from xlatune.plan.target import Target

TARGET, GIB = Target.named("v5e-8"), 2**30
HEADER = ["step", "TFLOP outside attention", "kernel calls", "GiB received", "peak GiB", "s a step, without attention"]


def row(name, text, peak):
    found, by_limit = costs.read(text), Counter()
    for cost, seconds in roofline.seconds_of(text, TARGET, {}).items():
        by_limit[cost.limit] += seconds
    received, seconds = sum(found.collectives.values()) / GIB, f"{max(by_limit.values()):.3f} to {by_limit.total():.3f}"
    return [name, f"{found.flops / 1e12:.1f}", found.kernel_calls, f"{received:.1f}", f"{peak:.2f}", seconds]


def ours(name, flags):
    with tempfile.TemporaryDirectory() as folder:
        report, text = partitioned(prepared(folder, "8B", "v5e-8", 2048, flags))
    return row(name, text, report["peak_hbm_gib"])


def theirs(name, python, remat):
    with tempfile.TemporaryDirectory() as folder:
        path, program = Path(folder, "step.pb"), Path(__file__).with_name("tunix_peer.py")
        heading = subprocess.run(
            [python, "-P", program, path, remat], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
        donated = [int(number) for number in re.findall(r"\((\d+), \{\}", heading)]
        compiled = compile_module(Module(name, path.read_bytes(), donated, 0), TARGET, "cpu")
    return row(name, compiled.text, compiled.peak / GIB)


def rows(python):
    yield ours("xlatune", LORA)
    yield theirs("Tunix", python, "NONE")
    yield ours("xlatune, every layer checkpointed", f"{LORA} {ALL}")
    yield theirs("Tunix, every layer checkpointed", python, "DECODER")


if __name__ == "__main__":
    print_table(HEADER, rows(sys.argv[1]))
