"""`xlatune doctor`."""

import os
from collections.abc import Sequence

from xlatune.backends.hardware import keep_off_metadata_server
from xlatune.config.parsing import Parser, build_config

SUMMARY = "Check this machine, try a short run on it, and print a report."


def run(argv: Sequence[str]) -> int:
    parser = Parser("xlatune doctor", SUMMARY)
    parser.add_argument("--backend", default="auto", help="The one to try; default auto.")
    parser.add_switch("--thorough", "Also try QLoRA, QDoRA and resuming, and time a 1B Llama beside its plan.")
    given, as_given = parser.read(argv), dict(os.environ)
    backend = given["backend"]
    build_config({"model_name_or_path": "unused", "output_dir": "unused", "backend": backend})
    keep_off_metadata_server()
    from xlatune.doctor.report import examine

    report, is_well = examine(backend, as_given, given["thorough"])
    print(report)
    return 0 if is_well else 1
