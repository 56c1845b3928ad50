"""What can be seen without starting a device."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from xlatune.backends.hardware import Tpu
from xlatune.utils.resources import free_memory, size_text

REPORT_IT = "Please report this."
_LIBTPU_FOR = {"2.8": "0.0.17", "2.9": "0.0.21"}  # by torch_xla's version
_NARROWS = "It would round the fp32 master weights, so xlatune clears it. Unset it before any other code uses XLA."
_STRAY = {
    "XLA_USE_BF16": _NARROWS,
    "XLA_DOWNCAST_BF16": _NARROWS,
    "XRT_TPU_CONFIG": "It belongs to a runtime that is gone. Unset it.",
    "PT_XLA_DEBUG": "It slows every step. Unset it.",
    "XLA_IR_DEBUG": "It slows tracing. Unset it.",
    "XLA_HLO_DEBUG": "It slows tracing. Unset it.",
    "CUDA_LAUNCH_BLOCKING": "It slows every step. Unset it.",
    "ACCELERATE_USE_FSDP": "xlatune ignores it, but it stops transformers' Trainer on a TPU. Unset it.",
}


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""


def about_versions(versions: Mapping[str, str], tpu: Tpu | None) -> Iterator[Finding]:
    def release(name: str, parts: int = 2) -> str:
        return ".".join(re.findall(r"\d+", versions.get(name, ""))[:parts])

    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()))
    level: Literal["warning", "problem"] = "problem" if tpu else "warning"
    if "torch_xla" in versions and "torch_tpu" in versions:
        yield Finding(level, "torch_xla and torch_tpu cannot share an environment.", "Uninstall one of them.")
    elif "torch_xla" in versions:
        if release("torch") != release("torch_xla"):
            text = f"torch_xla {release('torch_xla')} needs torch of the same version, not {release('torch')}."
            yield Finding(level, text, f"pip install 'torch=={release('torch_xla')}.*'")
        wanted = _LIBTPU_FOR.get(release("torch_xla"))
        if wanted is None:
            yield Finding(level, "xlatune supports torch_xla 2.8 and 2.9.", "Install xlatune[tpu].")
        elif tpu and release("libtpu", 3) != wanted:
            text = f"torch_xla {release('torch_xla')} was built for libtpu {wanted}."
            yield Finding("warning" if "libtpu" in versions else "problem", text, f"pip install libtpu=={wanted}")
        if tpu and "jax" not in versions:
            yield Finding("warning", "Without jax there is no splash kernel.", "pip install jax==0.7.1 jaxlib==0.7.1")
    if "jax" in versions and release("jax", 3) != release("jaxlib", 3):
        yield Finding("warning", "jax and jaxlib differ in version.", f"pip install jaxlib=={versions['jax']}")


def about_variables(environ: Mapping[str, str]) -> Iterator[Finding]:
    stray = [name for name in _STRAY if environ.get(name, "0").lower() not in ("", "0", "false")]
    yield from (Finding("warning", f"{name} is set.", _STRAY[name]) for name in stray)
    if not stray:
        yield Finding("ok", "No stray environment variable.")


def about_holders(proc: Path = Path("/proc")) -> Iterator[Finding]:
    """A command line may hold a secret, so a process is shown by its name alone."""
    for folder in proc.glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            opened = (os.readlink(link) for link in (folder / "fd").iterdir() if link.is_symlink())
            if any(re.fullmatch(r"/dev/(accel|vfio/)\d+", path) for path in opened):
                name = (folder / "comm").read_text().strip()
                remedy = f"Restart that notebook kernel, or end it: kill {folder.name}"
                yield Finding("problem", f"Process {folder.name} ({name}) holds the TPU.", remedy)


def about_room(models: Path) -> Iterator[Finding]:
    memory = free_memory()
    remedy = "Loading takes twice the largest tensor, and Python 2 GiB. End other processes."
    yield Finding("ok" if memory >= 4 * 2**30 else "warning", f"{size_text(memory)} of RAM is free.", remedy)
    for what, folder, least, remedy in (
        ("downloaded models", models, 20, "An 8B model takes 15 GiB. Set HF_HOME to a larger disk."),
        ("this folder", Path.cwd(), 2, "Checkpoints need room. Choose an output_dir elsewhere, or a gs:// URL."),
    ):
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        yield Finding("ok" if free >= least * 2**30 else "warning", f"{size_text(free)} of disk for {what}.", remedy)
