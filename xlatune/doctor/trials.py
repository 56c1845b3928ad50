"""The self-test's runs, each in a process of its own, so that a crash or a hang is reported too."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from xlatune.backends.choose import choose, look_around
from xlatune.config import RunConfig
from xlatune.doctor import self_test
from xlatune.doctor.findings import REPORT_IT, Finding
from xlatune.utils import storage
from xlatune.utils.console import say
from xlatune.utils.paths import child_environment

_PATIENCE = 600  # seconds
_STRATEGIES = ("spmd", "fsdpv2")


class _Failed(Exception):
    pass


def run_all(backend: Any, thorough: bool) -> list[Finding]:
    choice = choose(RunConfig(model_name_or_path="unused", output_dir="unused", backend=backend), look_around())
    checks = [*(_STRATEGIES if choice.name == "xla" else ["LoRA"]), *(["QLoRA", "QDoRA", "speed"] if thorough else [])]
    with storage.scratch_folder() as folder:
        found = {check: _run(Path(folder, check), backend, check) for check in checks}
        if (timed := Path(folder, self_test.TIMED_SETTINGS)).exists():
            found["plan"] = [_planned(timed, backend)]
    working = [name for name in _STRATEGIES if name in found and all(one.level != "problem" for one in found[name])]
    for name in set(_STRATEGIES) - set(working) if working else ():
        remedy = f"Set xla_strategy={working[0]}, which works here. {REPORT_IT}"
        found[name] = [Finding("warning", one.text, remedy) if one.level == "problem" else one for one in found[name]]
    return [one._replace(text=f"{check}: {one.text}") for check, each in found.items() for one in each]


def _python(*words: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", *words]
    try:
        done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise _Failed(f"It did not end in {_PATIENCE} s.") from None
    if done.returncode:
        raise _Failed("\n".join([f"It ended with status {done.returncode}:", *done.stderr.splitlines()[-15:]]))
    return done


def _run(folder: Path, backend: str, check: str) -> list[Finding]:
    say(f"Running the self-test: {check}.")
    folder.mkdir()
    try:
        said = _python(self_test.__name__, str(folder), backend, check).stderr.splitlines()
    except _Failed as failure:
        return [Finding("problem", str(failure), REPORT_IT)]
    warnings = dict.fromkeys(line.partition("xlatune: warning: ")[2] for line in said if "xlatune: warning: " in line)
    found = json.loads((folder / self_test.FINDINGS).read_text())
    return [*(Finding("warning", text, REPORT_IT) for text in warnings), *(Finding(*one) for one in found)]


def _planned(settings: Path, backend: str) -> Finding:
    say("Planning the same run.")
    try:
        plan = json.loads(_python("xlatune", "plan", str(settings), f"--backend={backend}", "--json").stdout)
    except _Failed as failure:
        return Finding("warning", str(failure), REPORT_IT)
    text = f"Estimated for {plan['tpu']}: {plan['estimate']['peak_hbm_gib']:.2f} GiB a device by arithmetic"
    if "estimated_step_seconds" not in plan:
        return Finding("ok", f"{text}. A step's time is estimated only for the xla backend on a TPU.")
    return Finding(
        "ok", f"{text} and {plan['peak_hbm_gib']:.2f} by the compiler; {plan['estimated_step_seconds']:.3f} s a step."
    )
