"""The answers to `sample_prompts`, at the end of a run."""

import json
from collections.abc import Callable
from typing import Any

from xlatune.checkpoint.ownership import write_own
from xlatune.config import SFTConfig
from xlatune.errors import RunError, UserError, first_line
from xlatune.generation.answers import answer
from xlatune.utils import storage
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import SAMPLES


def show_samples(config: SFTConfig, load: Callable[[], tuple[Any, Any]]) -> None:
    questions = config.sample_prompts or []
    try:
        pairs = list(zip(questions, answer(*load(), questions), strict=True))
    except Exception as error:  # the run is saved, and must not seem to have failed
        warn(f"No sample answers: {first_line(error)}")
        return
    for question, reply in pairs:
        say(f"{question}\n  -> {reply}")
    lines = (json.dumps({"prompt": question, "answer": reply}) + "\n" for question, reply in pairs)
    try:
        write_own(storage.locate(config.output_dir), {SAMPLES: "".join(lines).encode()}, of_model=True)
    except (UserError, RunError) as error:
        warn(f"The sample answers are not saved: {error}")
