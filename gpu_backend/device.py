"""Choose this process's device and compute type, and join the process group."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from xlatune.distributed.process_group import PATIENCE
from xlatune.distributed.rank import Rank
from xlatune.errors import UserError
from xlatune.utils.console import say

# Dense bf16 (on a T4 or V100, fp16) FLOP a second, nominal. The first match counts.
_PEAK_FLOPS = {
    "H200": 989e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "L40": 181e12,
    "L4": 121e12,
    "V100": 125e12,
    "Tesla T4": 65e12,
}


def attention_kernels(asked: str, capability: tuple[int, int] | None) -> list[str]:
    """To try in turn. Below compute capability 8, flex attention's matmuls use no tensor cores."""
    if asked == "flex" or (asked == "auto" and capability and capability >= (8, 0)):
        return ["flex", "sdpa"]
    return [] if asked == "plain" else ["sdpa"]


def peak_flops(kind: str) -> float | None:
    return next((flops for name, flops in _PEAK_FLOPS.items() if name in kind), None)


def open_device(name: str, rank: Rank) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = 0 if gpus == 1 and rank.is_from_launcher else rank.local_index  # SLURM may show each task one GPU
    if index >= gpus:
        raise UserError(f"{rank.local_count} processes were started on a host with {gpus} GPU(s). Start one a GPU.")
    check_built_for(
        torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_built_for(name: str, capability: tuple[int, int], architectures: Sequence[str]) -> None:
    """A binary runs on its own major version, from its minor one on. PTX is compiled for any later GPU."""
    found = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", entry) for entry in architectures]
    built = [(entry[1], (int(entry[2]), int(entry[3]))) for entry in found if entry]  # ROCm's are of another form
    if not built or any(own <= capability and (kind == "compute" or own[0] == capability[0]) for kind, own in built):
        return
    remedy = "Install a newer torch, built for the newest CUDA."
    if capability < min(own for _, own in built):
        remedy = "Choose another GPU (on Kaggle, T4 x2), or install a torch that is built for CUDA 12.6."
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {name}, of compute capability {capability[0]}."
        f"{capability[1]}. It has {', '.join(architectures)}. {remedy}"
    )


def choose_dtype(asked: str, capability: tuple[int, int] | None) -> torch.dtype:
    """`capability` is the GPU's. torch's own test for bf16 counts emulation, and so passes a T4."""
    if capability is None:
        name, reason = "float32", "most CPUs are slow in 16 bits"
    elif capability >= (8, 0):
        name, reason = "bfloat16", "this GPU has it"
    elif asked == "bfloat16":
        raise UserError("This GPU has no bfloat16. Leave dtype on auto, which takes float16 with loss scaling.")
    else:
        name, reason = "float16", "this GPU has no bfloat16. The first batch will show if the model fits it"
    if asked == "auto":
        say(f"Computing in {name}: {reason}.")
    return getattr(torch, name if asked == "auto" else asked)


@contextmanager
def without_greeting() -> Iterator[None]:
    """Gloo writes a line to the standard output for each new group, from C++, and has no switch for it."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def join_group(device: torch.device, rank: Rank) -> bool:
    """Returns whether the group is ours to destroy."""
    if dist.is_initialized():
        if dist.get_world_size() != rank.count:
            raise UserError("This process is already in a process group of another size. Destroy that one first.")
        return False
    store = dist.PrefixStore("group", rank.store) if rank.store else dist.HashStore()
    kind = "nccl" if device.type == "cuda" else "gloo"
    with without_greeting():
        dist.init_process_group(kind, store=store, rank=rank.index, world_size=rank.count, timeout=PATIENCE)
    return True
