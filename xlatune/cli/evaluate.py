"""`xlatune eval`."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xlatune.cli.saved_run import SavedRunParser
from xlatune.errors import UserError
from xlatune.evaluation import text
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.settings import config_of, read_record
from xlatune.training.launch import run_task
from xlatune.utils.console import printable, warn

SUMMARY = "Compare a run's model with its base, on held-out data."
_OF_DATA = """
    eval_dataset_name dataset_config dataset_test_split dataset_text_field dataset_messages_field dataset_prompt_field
    dataset_completion_field dataset_system_field dataset_columns dataset_encoding system_prompt max_length
    use_chat_template allow_dropped_content dataset_chosen_field dataset_rejected_field dataset_label_field
""".split()  # noqa: SIM905


def run(argv: Sequence[str]) -> int:
    parser = SavedRunParser("xlatune eval", SUMMARY, [*_OF_DATA, "per_device_eval_batch_size"])
    parser.add_switch("--generate", "Let both models answer, and mark the answers.")
    parser.add_argument("--answer_pattern", help="A regular expression whose last match is the final answer.")
    parser.add_argument("--num_answers", type=int, metavar="N", help="Ask only this many questions, drawn at random.")
    parser.add_argument("--output_dir", help="For the figures and the answers. Unset: the run's folder.")
    parser.add_switch("--json", "Print JSON.")
    given = parser.read(argv)
    source, changes, as_json = given.pop("source"), given.pop("changes"), given.pop("json")
    json_file = given.pop("json_file")
    options, record = EvalOptions(changes.keys().isdisjoint(_OF_DATA), **given), read_record(source)
    if changes.get("eval_dataset_name"):
        changes = {"eval_fraction": None, "max_examples": None} | changes
    else:
        _check_own_data(record, [name for name in _OF_DATA if name in changes])
    config = config_of(source, record, changes)
    if changes.get("eval_dataset_name") and (seen := _files(config.eval_dataset_name) & _files(config.dataset_name)):
        warn(f"The run was trained on {min(seen)}, so these figures will flatter it.")
    found = run_task(config, partial(_compare, options=options))
    if json_file:
        Path(json_file).write_text(json.dumps(found["result"]))
    if as_json:
        print(json.dumps(found["result"], indent=2))
        return 0
    harness = text.harness_command(source, record, config.model_name_or_path)
    lines = [*text.table(found["result"]), *text.endings(found["answers"]), "", "For a standard benchmark:", harness]
    print(printable("\n".join(lines)))
    return 0


def _check_own_data(record: dict[str, Any], changed: list[str]) -> None:
    settings, cure = record["settings"], "Give data that it has not seen as --eval_dataset_name."
    if not record["fingerprints"]["eval_data"]:
        raise UserError(f"This run held no data out. {cure}")
    if changed and settings["eval_fraction"]:
        raise UserError(
            f"The held-out examples are drawn by their tokens, so --{changed[0]} could draw some that were trained on. "
            f"Remove it. Or: {cure}"
        )
    names_it = settings["eval_dataset_name"] or (settings["dataset_name"] and not record.get("eval_was_an_object"))
    if not names_it:
        raise UserError(f"This run was passed its data in Python, so its folder does not say where that is. {cure}")


def _files(names: Any) -> set[str]:
    if isinstance(names, dict | list):
        return set().union(*map(_files, names.values() if isinstance(names, dict) else names))
    return {os.path.realpath(names)} if names and os.path.isfile(names) else set()


def _compare(backend: Any, options: EvalOptions) -> dict[str, Any]:
    from xlatune.evaluation.comparing import compare  # transformers comes after the backend has started

    return compare(backend, options)
