"""The TPU's own compiler, from libtpu, for chips that are not there. `compiler.py` runs this as a program."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from xlatune.distributed.signals import stop_with_stdin
from xlatune.plan.target import Target

_PEAK = "peak.txt"


def start(folder: Path, target: Target, flags: str) -> dict[str, str]:
    """Returns the program's variables."""
    (folder / _PEAK).unlink(missing_ok=True)
    return {
        "TPU_ACCELERATOR_TYPE": target.accelerator_type,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "LIBTPU_INIT_ARGS": flags,
        "XLA_FLAGS": "",  # they are for the CPU's compiler
    }


def peak(folder: Path) -> int | None:
    """None until the program has done its work."""
    written = (folder / _PEAK).read_text() if (folder / _PEAK).exists() else ""
    return int(written) if written.endswith("\n") else None


def finish(folder: Path, target: Target) -> None:
    (folder / _PEAK).unlink()


def read_module(folder: Path, donated: list[int]) -> str:
    from xlatune.patches import jax_private

    program, given = jax_private.with_donors((folder / "traced.pb").read_bytes(), donated)
    (folder / "given.txt").write_text(given.as_hlo_text())
    (folder / "given.pb").write_bytes(given.as_serialized_hlo_module_proto())
    return program


def _main(folder: Path, target: Target, donated: list[int]) -> None:
    from jax.experimental.topologies import get_topology_desc

    from xlatune.patches import jax_private

    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if target.devices == 1 else {}
    if target.generation in ("v4", "v5p"):
        options["chip_config_name"] = "megacore"  # a chip's two cores are one device
    devices = get_topology_desc(target.topology, "tpu", **options).devices
    try:
        executable = jax_private.compile_for(read_module(folder, donated), devices)
    except RuntimeError as error:
        if used := re.search(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMG] hbm", str(error)):
            size = int(float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1))
        elif largest := re.search(r"Allocation \(size=(\d+)\) would exceed memory", str(error)):
            size = int(largest[1])
        else:
            raise
        (folder / "refusal.txt").write_text(str(error))
    else:
        size = executable.get_compiled_memory_stats().peak_memory_in_bytes
        (folder / "compiled.txt").write_text(executable.hlo_modules()[0].to_string())
    (folder / _PEAK).write_text(f"{size}\n")


if __name__ == "__main__":
    stop_with_stdin()  # or it would outlive a plan that is killed, and keep libtpu
    _main(Path(sys.argv[1]), Target.named(sys.argv[2]), json.loads(sys.argv[3]))
