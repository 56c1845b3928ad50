"""`xlatune inspect`."""

import argparse
from collections.abc import Sequence

from xlatune.backends.xla.runtime import environment
from xlatune.config.parsing import build_config, for_any_objective

SUMMARY = "Show what a run would learn from its data."


def run(argv: Sequence[str]) -> int:
    parser = for_any_objective("xlatune inspect", SUMMARY, argv)
    parser.add_switch("--json", "Print every example as a line of JSON, and nothing else.")
    parser.add_argument("--examples", type=int, default=3, help="How many examples to show; default 3.")
    parser.add_argument("--thumbnails_file", help=argparse.SUPPRESS)  # for a notebook
    given = parser.read(argv)
    as_json, shown, thumbnails = given.pop("json"), given.pop("examples"), given.pop("thumbnails_file")
    config = build_config({"output_dir": "unused"} | given, parser.kind)
    environment.hide_torch_xla()
    from xlatune.cli.inspection import inspect

    inspect(config, as_json, shown, thumbnails)
    return 0
