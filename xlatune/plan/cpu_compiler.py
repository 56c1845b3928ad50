"""XLA's CPU compiler, on a step that was traced for a TPU. `compiler.py` runs this as a program.

It partitions and schedules the step and assigns its buffers, at full size, and allocates nothing. It cannot make code
of a TPU's kernels, so its results are read from its dumps, and it is ended once it has written those.
"""

import json
import re
import resource
import shutil
import sys
from pathlib import Path

from xlatune.distributed.signals import stop_with_stdin
from xlatune.plan.target import Target
from xlatune.plan.tpu_compiler import read_module

# Its peak over the TPU compiler's, in the ten steps that both have compiled.
LEAST_RATIO, MOST_RATIO = 0.90, 1.28
# The first three would widen bf16, and the fourth would take out the barriers that activation checkpointing rests on.
_PASSES_OFF = "float-normalization-bf16,change-op-data-type,all-reduce-promotion,cse_barrier_expander"
FLAGS = (
    f"--xla_disable_hlo_passes={_PASSES_OFF},cpu-parallel-task-assigner "
    "--xla_cpu_enable_concurrency_optimized_scheduler=false --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true --xla_dump_hlo_as_text --xla_dump_hlo_pass_re=spmd-partitioning"
)
_DUMP = "dump"


def start(folder: Path, target: Target, flags: str) -> dict[str, str]:
    """Returns the program's variables."""
    shutil.rmtree(folder / _DUMP, ignore_errors=True)
    return {"XLA_FLAGS": f'{flags} --xla_dump_to="{folder / _DUMP}"', "JAX_NUM_CPU_DEVICES": str(target.devices)}


def peak(folder: Path) -> int | None:
    """None until the program has done its work."""
    reports = (path.read_text() for path in (folder / _DUMP).glob("*memory-usage-report*"))
    return next((int(found[1]) for text in reports if (found := re.search(r"Total bytes\D*(\d+)\s", text))), None)


def finish(folder: Path, target: Target) -> None:
    pattern = "*after_spmd-partitioning*" if target.devices > 1 else "*.before_optimizations.txt"
    next((folder / _DUMP).glob(pattern)).rename(folder / "compiled.txt")
    shutil.rmtree(folder / _DUMP, ignore_errors=True)


def _main(folder: Path, donated: list[int]) -> None:
    import jax

    from xlatune.patches import jax_private

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it may abort as it makes code
    jax_private.compile_for(read_module(folder, donated), jax.devices())


if __name__ == "__main__":
    stop_with_stdin()
    _main(Path(sys.argv[1]), json.loads(sys.argv[3]))
