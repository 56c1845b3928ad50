"""`xlatune plan`."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

from xlatune.backends.xla.runtime import environment
from xlatune.config.parsing import build_config, for_any_objective
from xlatune.plan.target import OtherDevices, Target, target_here

SUMMARY = "Compile a run for a TPU, with none at hand: does it fit, and what does it cost?"


def run(argv: Sequence[str]) -> int:
    parser = for_any_objective("xlatune plan", SUMMARY, argv)
    parser.add_argument("--tpu", help="Such as v5e-1, v5e-8, v6e-32 or v4-8. Unset: this machine's own devices.")
    parser.add_switch("--json", "Print the plan as JSON.")
    parser.add_switch("--compile", "false gives only the arithmetic estimate.", default=True)
    parser.add_argument("--save_hlo", metavar="FILE", help="Keep the step's module: as text, or as a proto in a .pb.")
    given = parser.read(argv)
    name, as_json, save_hlo, compiles = (given.pop(key, None) for key in ("tpu", "json", "save_hlo", "compile"))
    target: Target | OtherDevices | None = Target.named(name) if name else None
    config = build_config({"output_dir": "unused"} | given, parser.kind)
    environment.prepare(None, target.devices if target else None)
    if target is None:
        target, backend = target_here(config)
        config, compiles = replace(config, backend=backend), compiles and bool(target.tpu) and backend == "xla"
        environment.prepare(None, target.devices)
    if isinstance(target, Target):
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", target.accelerator_type)  # torch_xla asks, if it sees chips
    from xlatune.plan.planning import plan
    from xlatune.plan.text import as_text

    report = plan(config, target, save_hlo, compiles)
    print(json.dumps(report) if as_json else as_text(report))
    return 0
