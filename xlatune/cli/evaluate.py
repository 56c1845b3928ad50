"""`xlatune eval`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xlatune.cli.saved_run import SavedRunParser
from xlatune.config import RunConfig
from xlatune.evaluation import text
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.request import FLAGS, request_for
from xlatune.training.launch import run_task
from xlatune.utils.console import printable

SUMMARY = "Score a model on held-out data, beside its base or a baseline."


def add_flags(parser: SavedRunParser) -> None:
    """Those that `xlatune compare` has too."""
    parser.add_switch("--generate", "Let the models answer, and mark the answers. Unset: as the run did.", None)
    parser.add_argument("--answer_pattern", help="A regular expression whose last match is the final answer.")
    parser.add_argument("--num_answers", type=int, metavar="N", help="Ask only this many questions, drawn at random.")
    parser.add_switch("--json", "Print JSON.")


def show(result: dict[str, Any], lines: Sequence[str], as_json: bool, json_file: str | None) -> None:
    if json_file:
        Path(json_file).write_text(json.dumps(result))
    print(json.dumps(result, indent=2) if as_json else printable("\n".join(lines)))


def run(argv: Sequence[str]) -> int:
    add_flags(parser := SavedRunParser("xlatune eval", SUMMARY, FLAGS))
    parser.add_argument("--output_dir", help="For the figures and the answers. Unset: the run's folder.")
    given = parser.read(argv)
    source, changes, as_json, json_file = map(given.pop, ("source", "changes", "json", "json_file"))
    config, options, record = request_for(source, changes, given)
    found = run_task(config, partial(_evaluate, options=options))
    lines = [*text.table(found["result"]), *text.endings(found["answers"])]
    if found["result"]["tuned"].get("exact_match") == 0 and not (
        options.answer_pattern or "reward_funcs" in vars(config)
    ):
        lines += ["", "exact_match compares whole answers. To compare only the final answer, give --answer_pattern."]
    if record and "base" in found:
        lines += ["", "For a standard benchmark:", text.harness_command(source, record, found["base"])]
    show(found["result"], lines, as_json, json_file)
    return 0


def _evaluate(backend: Any, config: RunConfig, options: EvalOptions) -> dict[str, Any]:
    from xlatune.evaluation.evaluating import evaluate  # transformers comes after the backend has started

    return evaluate(backend, config, options)
