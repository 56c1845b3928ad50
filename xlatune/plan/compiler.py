"""Run the TPU compiler on a module, in a process of its own: libtpu cannot be unloaded, and admits one user."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from xlatune.backends.xla.runtime.environment import compiler_flags
from xlatune.distributed.signals import stop_with_stdin
from xlatune.errors import RunError, UserError
from xlatune.plan import costs
from xlatune.plan.target import Target
from xlatune.utils.console import can_redraw, progress, say
from xlatune.utils.flock import flocked
from xlatune.utils.paths import cache_folder, child_environment


class Module(NamedTuple):
    name: str
    proto: bytes
    donated: Sequence[int]  # parameters, by number
    bytes_beside: int  # of state that stays on a device meanwhile, and is no parameter


class Compiled(NamedTuple):
    peak: int  # bytes on a device. If it does not fit, what the compiler asked for
    fits: bool
    seconds: float
    costs: costs.Costs | None
    folder: Path  # holds given.txt, given.pb and, if it fits, compiled.txt
    is_cached: bool


def check_installed() -> None:
    if missing := [name for name in ("torch_xla", "jax", "libtpu") if not util.find_spec(name)]:
        raise UserError(
            f"The compiler's verdict needs {' and '.join(missing)}, but no TPU. "
            "Install xlatune[tpu] in an environment without TorchTPU, or set compile=false."
        )


def compile_module(module: Module, target: Target) -> Compiled:
    flags = compiler_flags(target.generation, os.environ)
    facts = [str(target), flags, list(module.donated), metadata.version("libtpu"), metadata.version("jaxlib")]
    folder = cache_folder("plans") / xxhash.xxh3_128_hexdigest(json.dumps(facts).encode() + module.proto)
    folder.mkdir(parents=True, exist_ok=True)
    with flocked(Path(tempfile.gettempdir(), f"xlatune-compiler-{os.getuid()}.lock")):
        is_cached = (folder / "result.json").exists()
        if not is_cached:
            (folder / "traced.pb").write_bytes(module.proto)
            _run(folder, module, target, flags)
    result = json.loads((folder / "result.json").read_text())
    found = costs.read((folder / "compiled.txt").read_text()) if result["fits"] else None
    peak = result["peak"] + module.bytes_beside
    return Compiled(
        peak, result["fits"] and peak <= target.tpu.chip.memory, result["seconds"], found, folder, is_cached
    )


def _run(folder: Path, module: Module, target: Target, flags: str) -> None:
    variables = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": target.accelerator_type,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "JAX_PLATFORMS": "cpu",
        "LIBTPU_INIT_ARGS": flags,
        "XLA_FLAGS": "",  # they are for the CPU's compiler
    }
    command = [sys.executable, "-P", "-m", __name__, str(folder), target.topology, json.dumps(list(module.donated))]
    title = f"Compiling the {module.name} graph for {target}"
    if not can_redraw():
        say(f"{title}. That takes up to a few minutes.")
    with (
        tempfile.TemporaryFile("w+") as log,
        progress(title, None, bar_format="{desc}: {elapsed}") as bar,
        subprocess.Popen(
            command, env=child_environment(**variables), stdin=subprocess.PIPE, stdout=log, stderr=log
        ) as child,
    ):
        try:
            while child.poll() is None:
                time.sleep(0.2)
                bar.refresh()
        finally:
            child.kill()
        log.seek(0)
        said = log.read()
    if "lockfile" in said or "already in use" in said:
        raise UserError("Another process has libtpu loaded, and it admits one at a time. Plan before or after a run.")
    if child.returncode:
        raise RunError(f"The TPU compiler ended with status {child.returncode}:\n{_cause(said)}")


def _cause(said: str) -> str:
    errors = [line[:600] for line in said.splitlines() if re.match(r"\S*Error: |F\d{4} ", line)]
    return errors[-1] if errors else said[-2000:]


def _main(folder: Path, topology: str, donated: list[int]) -> None:
    from jax.experimental.topologies import get_topology_desc

    from xlatune.backends.xla.runtime import jax_private

    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if topology.endswith(":1x1") else {}
    if topology.startswith(("v4", "v5p")):
        options["chip_config_name"] = "megacore"  # a chip's two cores are one device
    devices = get_topology_desc(topology, "tpu", **options).devices
    program, given = jax_private.with_donors((folder / "traced.pb").read_bytes(), donated)
    (folder / "given.txt").write_text(given.as_hlo_text())
    (folder / "given.pb").write_bytes(given.as_serialized_hlo_module_proto())
    started = time.perf_counter()
    try:
        executable = jax_private.compile_for(program, devices)
    except RuntimeError as error:
        used = re.search(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMG] hbm", str(error))
        largest = re.search(r"Allocation \(size=(\d+)\) would exceed memory", str(error))
        if not (used or largest):
            raise
        peak = float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1) if used else float(largest[1])  # type: ignore[index]
        result = {"fits": False, "peak": int(peak), "seconds": time.perf_counter() - started}
        (folder / "refusal.txt").write_text(str(error))
    else:
        result = {"fits": True, "seconds": time.perf_counter() - started}
        result["peak"] = executable.get_compiled_memory_stats().peak_memory_in_bytes
        (folder / "compiled.txt").write_text(executable.hlo_modules()[0].to_string())
    (folder / "result.draft").write_text(json.dumps(result))
    (folder / "result.draft").rename(folder / "result.json")


if __name__ == "__main__":
    stop_with_stdin()  # or it would outlive a plan that is killed, and keep libtpu
    _main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
