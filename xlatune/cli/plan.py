"""`xlatune plan`."""

import json
import os
from collections.abc import Sequence

from xlatune.backends.xla.runtime import environment
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.plan.target import Target

SUMMARY = "Compile a run for a TPU, with none at hand: does it fit, and what does it cost?"


def run(argv: Sequence[str]) -> int:
    parser = SettingsParser("xlatune plan", SUMMARY)
    parser.add_argument("--tpu", required=True, help="Such as v5e-1, v5e-8, v6e-32 or v4-8.")
    parser.add_switch("--json", "Print the plan as JSON.")
    parser.add_switch("--compile", "false gives only the arithmetic estimate.", default=True)
    parser.add_argument("--save_hlo", metavar="FILE", help="Keep the step's module: as text, or as a proto in a .pb.")
    given = parser.read(argv)
    target, as_json = Target.named(given.pop("tpu")), given.pop("json")
    options = given.pop("save_hlo"), given.pop("compile")
    config = build_config({"output_dir": "unused"} | given)
    environment.prepare(None, target.devices)
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", target.accelerator_type)  # torch_xla asks, if it sees chips
    from xlatune.plan.planning import plan
    from xlatune.plan.text import as_text

    report = plan(config, target, *options)
    print(json.dumps(report) if as_json else as_text(report))
    return 0
