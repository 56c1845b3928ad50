"""`xlatune chat`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from xlatune.cli.saved_run import SavedRunParser
from xlatune.evaluation.settings import config_of, read_record
from xlatune.training.launch import run_task

SUMMARY = "Talk to a run's model, or to its base. Each line of the input is a turn."


def run(argv: Sequence[str]) -> int:
    parser = SavedRunParser("xlatune chat", SUMMARY, ["system_prompt"])
    parser.add_switch("--base", "Begin with the base model. /base and /tuned switch later.")
    given = parser.read(argv)
    record = read_record(given["source"])
    length = record["settings"]["max_length"] or record["reading"]["length"]
    config = config_of(given["source"], record, {"max_length": length} | given["changes"])
    run_task(config, partial(_chat, starts_with_base=given["base"], sampling=given["sampling"]), reads_input=True)
    return 0


def _chat(backend: Any, **options: Any) -> None:
    from xlatune.evaluation.chat import chat  # transformers comes after the backend has started

    chat(backend, **options)
