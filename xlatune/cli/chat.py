"""`xlatune chat`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xlatune.cli.saved_run import SavedRunParser
from xlatune.config import RunConfig
from xlatune.config.values import coerce
from xlatune.evaluation.settings import config_for_answers
from xlatune.training.launch import run_task
from xlatune.utils.console import printable

SUMMARY = "Talk to a model, or to a run's and its base. Each line of the input is a turn."


def run(argv: Sequence[str]) -> int:
    parser = SavedRunParser("xlatune chat", SUMMARY, ["system_prompt"])
    parser.add_switch("--base", "Begin with the base model. /base and /tuned switch later.")
    parser.add_argument("--ask", action="append", metavar="TEXT", help="Answer this, and end. May be repeated.")
    parser.add_argument("--image", action="extend", nargs="+", metavar="FILE", help="For the first turn or each --ask.")
    parser.add_argument("--chat_template_kwargs", default="{}", metavar="JSON", help="Such as enable_thinking.")
    given = parser.read(argv)
    config, adapter = (
        config_for_answers(given["source"], given["changes"]),
        given["changes"].get("adapter_name_or_path"),
    )
    options = {"starts_with_base": given["base"], "sampling": given["sampling"], "questions": given["ask"]}
    options |= {"images": given["image"] or [], "adapter": adapter}
    options["options"] = coerce("chat_template_kwargs", given["chat_template_kwargs"], dict[str, Any])
    answers = run_task(config, partial(_chat, **options), reads_input=not given["ask"])
    if given["json_file"]:
        Path(given["json_file"]).write_text(json.dumps(answers))
    elif answers:
        print(*map(printable, answers), sep="\n")
    return 0


def _chat(backend: Any, config: RunConfig, **options: Any) -> list[str]:
    from xlatune.evaluation.chat import chat  # transformers comes after the backend has started

    return chat(backend, config, **options)
