"""The answers to `sample_prompts`: before training, at each evaluation and at the end."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from upath import UPath

from xlatune.checkpoint.ownership import write_own
from xlatune.data.chat_template.prompt import Prompting
from xlatune.errors import RunError, UserError, first_line
from xlatune.generation.generator import Generator
from xlatune.generation.sampling import Sampling
from xlatune.training.engine import Engine
from xlatune.training.fallback import forget_the_trace
from xlatune.training.host_generation import HostModels
from xlatune.utils.console import say, warn
from xlatune.utils.filenames import SAMPLES

Answers = dict[str, dict[str, str]]  # by the step, as JSON has it, and then by the prompt


class Samples:
    """They are a look at the run, so no failure of theirs ends it."""

    def __init__(self, engine: Engine, prompting: Prompting, earlier: Answers) -> None:
        self._engine, self._config, self._prompting, self.answers = engine, engine.config, prompting, dict(earlier)
        self._questions = self._config.sample_prompts or []
        self._is_on_device = bool(self._questions) and not engine.caching.why_not
        if self._questions and not self._is_on_device:
            say(f"transformers will answer sample_prompts on the host, at the end, as {engine.caching.why_not}.")

    @cached_property
    def _prompts(self) -> list[list[int]]:
        turns = ([{"role": "user", "content": question}] for question in self._questions)
        return [self._prompting.tokens(self._engine.tokenizer, turn, self._prompting.system_prompt) for turn in turns]

    @cached_property
    def _generator(self) -> Generator:
        return self._engine.generator()

    def _lacks(self, step: int) -> bool:
        return not set(self._questions) <= self.answers.get(str(step), {}).keys()

    def take(self, step: int) -> None:
        """From the weights that are on the devices."""
        if self._is_on_device and self._lacks(step):
            with _or_warn("No sample answers on the device, so transformers will make them at the end"):
                self._is_on_device = False
                self._answer(self._generator, step)
                self._is_on_device = True

    def _answer(self, generator: Generator, step: int) -> None:
        made = generator.generate(self._prompts, Sampling(self._config.sample_max_tokens))
        texts = (generator.text(self._engine.tokenizer, answer) for answer in made)
        self.answers = self.answers | {str(step): dict(zip(self._questions, texts, strict=True))}
        for question, answer in self.answers[str(step)].items():
            say(f"step {step}: {question}\n  -> {answer}")

    def write(self, output: UPath, step: int) -> None:
        """In the first process, once `output` holds the weights of that step as its result."""
        if self._lacks(step):
            with _or_warn("No sample answers"):
                engine = self._engine
                config = replace(self._config, model_name_or_path=engine.meta_model.files.lasting_name)
                start = config.adapter_name_or_path
                on_host = HostModels(output, config, engine.stop_tokens, engine.caching.positions, start)
                self._answer(on_host, step)
                if self._lacks(0):
                    on_host.use("base")
                    self._answer(on_host, 0)
        if self._questions and not self._lacks(step):
            lines = (json.dumps(self._line(question, step)) + "\n" for question in self._questions)
            try:
                write_own(output, {SAMPLES: "".join(lines).encode()}, of_model=True)
            except (UserError, RunError) as error:
                warn(f"The sample answers are not saved: {error}")

    def _line(self, question: str, last: int) -> dict[str, object]:
        by_step = {int(step): answers[question] for step, answers in self.answers.items() if question in answers}
        earlier = [{"step": step, "answer": answer} for step, answer in sorted(by_step.items()) if step < last]
        return {"prompt": question, "answer": by_step[last], "earlier": earlier}


def are_written(output: UPath, questions: list[str] | None) -> bool:
    try:
        return [json.loads(line)["prompt"] for line in (output / SAMPLES).read_text().splitlines()] == questions
    except (OSError, ValueError, KeyError, TypeError):
        return False


@contextmanager
def _or_warn(lead: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{lead}: {first_line(error)}")
        forget_the_trace(error)
