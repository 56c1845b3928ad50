"""`xlatune eval`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xlatune.checkpoint import migrations
from xlatune.checkpoint.folds import runs_in
from xlatune.cli.saved_run import SavedRunParser
from xlatune.config import RolloutConfig, RunConfig
from xlatune.config.grpo import FUNCTIONS
from xlatune.config.registry import SETTINGS
from xlatune.errors import UserError
from xlatune.evaluation import text
from xlatune.evaluation.options import EvalOptions
from xlatune.evaluation.settings import check_loadable, config_of, config_of_model, find_record, for_new_data
from xlatune.training.launch import run_task
from xlatune.utils.console import printable

SUMMARY = "Score a model on held-out data, beside its base or a baseline."
_OF_TRAINING = ("dataset_weights", "dataset_fractions", "dataset_train_split", "dataset_streaming", "dataset_num_proc")
_OF_DATA = [
    *(entry.name for entry in SETTINGS.values() if entry.name.startswith("dataset_")),
    *("eval_dataset_name", "system_prompt", "max_length", "use_chat_template", "allow_dropped_content"),
    *("ignore_images", "fetch_image_urls"),
]
_OF_DATA = [name for name in _OF_DATA if name not in _OF_TRAINING]
_OF_REWARDS = (*FUNCTIONS, "reward_weights", "reward_timeout", "num_generations_eval")


def run(argv: Sequence[str]) -> int:
    settings = [*_OF_DATA, *_OF_REWARDS, "truncation_side", "ref_model_name_or_path", "per_device_eval_batch_size"]
    parser = SavedRunParser("xlatune eval", SUMMARY, settings)
    parser.add_switch("--generate", "Let both models answer, and mark the answers.")
    parser.add_argument("--answer_pattern", help="A regular expression whose last match is the final answer.")
    parser.add_argument("--num_answers", type=int, metavar="N", help="Ask only this many questions, drawn at random.")
    parser.add_argument("--output_dir", help="For the figures and the answers. Unset: the run's folder.")
    parser.add_switch("--json", "Print JSON.")
    given = parser.read(argv)
    source, changes, as_json = given.pop("source"), given.pop("changes"), given.pop("json")
    json_file = given.pop("json_file")
    runs = runs_in(source)
    if runs != [source]:
        given |= {"folds": tuple(runs), "output_dir": given["output_dir"] or source}
    source = runs[0]
    record, of_data = find_record(source), tuple(name for name in _OF_DATA if name in changes)
    if record and issubclass(migrations.config_class(record), RolloutConfig):  # it is judged by its answers alone
        changes |= {"answer_pattern": pattern} if (pattern := given["answer_pattern"]) else {}
        given["generate"] = True
    elif idle := [name for name in _OF_REWARDS if name in changes]:
        raise UserError(f"--{idle[0]} would have no effect: it is for a run of `xlatune grpo`, and {source} is none.")
    options = EvalOptions(of_data, changes.get("adapter_name_or_path"), **given)
    config = _of_run(source, record, changes, of_data) if record else _of_model(source, changes)
    found = run_task(config, partial(_compare, options=options))
    if json_file:
        Path(json_file).write_text(json.dumps(found["result"]))
    if as_json:
        print(json.dumps(found["result"], indent=2))
        return 0
    lines = [*text.table(found["result"]), *text.endings(found["answers"])]
    if record and "base" in found:
        lines += ["", "For a standard benchmark:", text.harness_command(source, record, found["base"])]
    print(printable("\n".join(lines)))
    return 0


def _of_run(source: str, record: dict[str, Any], changes: dict[str, Any], of_data: Sequence[str]) -> RunConfig:
    check_loadable(record, changes)
    changes.pop("adapter_name_or_path", None)
    if changes.get("eval_dataset_name"):
        changes = for_new_data(record, changes["eval_dataset_name"]) | changes
    else:
        _check_own_data(record, of_data)
    return config_of(source, record, changes)


def _of_model(source: str, changes: dict[str, Any]) -> RunConfig:
    if "dataset_name" in changes or not changes.get("eval_dataset_name"):
        raise UserError(f"{source} is no run, so it has no data of its own. Give the data as --eval_dataset_name.")
    return config_of_model(source, changes)


def _check_own_data(record: dict[str, Any], given: Sequence[str]) -> None:
    settings, remedy = record["settings"], "Give data that it has not seen as --eval_dataset_name."
    if not record["fingerprints"]["eval_data"]:
        raise UserError(f"This run held no data out. {remedy}")
    if (changed := [name for name in given if name != "dataset_name"]) and (
        settings["eval_fraction"] or settings.get("folds")
    ):
        raise UserError(
            f"The held-out examples are drawn by their tokens, so --{changed[0]} could draw some that were trained on. "
            f"Remove it. Or: {remedy}"
        )
    was_an_object = record.get("eval_was_an_object")
    has_files = settings["dataset_name"] or "dataset_name" in given
    if not settings["eval_dataset_name"] and (was_an_object or not has_files):
        remedy += " Or give a file with its training data as --dataset_name." * (not was_an_object)
        raise UserError(f"This run was passed its data in Python, so its folder does not say where that is. {remedy}")


def _compare(backend: Any, config: RunConfig, options: EvalOptions) -> dict[str, Any]:
    from xlatune.evaluation.comparing import compare  # transformers comes after the backend has started

    return compare(backend, config, options)
