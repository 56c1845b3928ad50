"""A process's place in a run, and how other launchers tell it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch.distributed as dist

from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    store: dist.Store | None = None
    is_from_launcher: bool = False  # torchrun, accelerate launch or srun, not xlatune
    first_host: str = "127.0.0.1"  # where process 0 is

    def process_group(self) -> ProcessGroup:
        return ProcessGroup(self.index, self.count, self.store and dist.PrefixStore("process_group", self.store))


def launcher_variables(environ: Mapping[str, str]) -> dict[str, str] | None:
    """torchrun's variables for this process, or None if no launcher started it."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        found = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} | dict(environ)
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in found]:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all four, or none.")
    # A batch script sees SLURM_NTASKS too, but only srun's tasks are a step.
    elif int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        found = {
            "RANK": environ["SLURM_PROCID"],
            "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": environ["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": re.split(r"\D", environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0],  # as in 4(x2)
            "MASTER_ADDR": environ.get("MASTER_ADDR") or _first_host(environ["SLURM_STEP_NODELIST"]),
            "MASTER_PORT": environ.get("MASTER_PORT") or str(20000 + int(environ["SLURM_JOB_ID"]) % 10000),
        }
    else:
        return None
    return {k: found[k] for k in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")}


def is_first_process(environ: Mapping[str, str], host: str) -> bool:
    """As far as can be known before a backend has started. A slice's hosts are named ...-w-0, ...-w-1 and so on."""
    if variables := launcher_variables(environ):
        return int(variables["RANK"]) == 0
    worker = re.fullmatch(r"t1v-n-\w+-w-(\d+)", host)
    return environ.get("TPU_WORKER_ID", worker[1] if worker else "0") == "0"


def _first_host(hosts: str) -> str:
    """gpu[03-05,09],other -> gpu03"""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]
