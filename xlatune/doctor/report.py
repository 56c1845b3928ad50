"""Gather the findings into a report that is safe to paste."""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from xlatune.backends.choose import choose, look_around
from xlatune.backends.hardware import find_tpu
from xlatune.config import RunConfig
from xlatune.doctor import findings, trials
from xlatune.doctor.findings import Finding
from xlatune.errors import UserError, first_line
from xlatune.utils.console import printable
from xlatune.utils.versions import installed


def examine(backend: Any, environ: Mapping[str, str], thorough: bool = False) -> tuple[str, bool]:
    """The report, and whether it is free of problems. `environ` is as the user set it."""
    tpu = find_tpu()
    found = [*_about_hardware(backend), *findings.about_versions(installed(), tpu), *findings.about_variables(environ)]
    found += [*(findings.about_holders() if tpu else ()), *findings.about_room(Path(constants.HF_HUB_CACHE))]
    if any(finding.level == "problem" for finding in found):
        found.append(Finding("warning", "The self-test was not run.", "Fix the problems above first."))
    else:
        found += trials.run_all(backend, thorough)
    lines = [f"{level:8}{text}" + (f"\n{'':8}-> {remedy}" if level != "ok" else "") for level, text, remedy in found]
    is_well = all(finding.level != "problem" for finding in found)
    return without_secrets(printable("\n".join(["xlatune doctor", *lines])), environ), is_well


def _about_hardware(backend: Any) -> Iterator[Finding]:
    yield Finding("ok", f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores.")
    try:
        machine = look_around()
        choice = choose(RunConfig(model_name_or_path="unused", output_dir="unused", backend=backend), machine)
    except UserError as error:
        yield Finding("problem", "No backend can start.", str(error))
    except Exception as error:  # a broken torch fails in many ways
        yield Finding("problem", f"torch does not start: {first_line(error)}", "Install it again.")
    else:
        is_unused = machine.has_nvidia_driver and not machine.gpus and not machine.tpu
        yield Finding(
            "warning" if is_unused else "ok", f"Backend {choice.name}: {choice.reason}.", "Install a CUDA torch."
        )


def without_secrets(text: str, environ: Mapping[str, str]) -> str:
    for name, value in environ.items():
        if len(value) >= 8 and re.search("TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH", name, re.I):
            text = text.replace(value, f"<{name}>")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+", "<hidden>", text)
    return re.sub(rf"{re.escape(str(Path.home()))}(?=/)", "~", text)
