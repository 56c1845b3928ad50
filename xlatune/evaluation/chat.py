"""`xlatune chat`: a conversation with a saved run. Answers go to standard output, and all else to standard error."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from transformers import TextStreamer

from xlatune.backends.contract import Backend
from xlatune.config import RunConfig
from xlatune.data.images.loading import Loaded, load
from xlatune.data.types import BadRecord, Message
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.published import open_pair
from xlatune.generation.generator import Events
from xlatune.generation.replies import Reader
from xlatune.generation.sampling import Sampling
from xlatune.utils.console import heartbeat, printable, say, warn

HELP = (
    "/base and /tuned switch between the models, each with its own history. /system TEXT sets the system prompt, "
    "/image FILE shows an image with the next question, /clear forgets, and /exit ends."
)
_USUAL_HISTORY = 1024  # tokens. A longer one needs a larger cache, and so is compiled for anew


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        heartbeat.stop()
        print(printable(text), end="\n" if stream_end else "", flush=True)


def chat(
    backend: Backend,
    config: RunConfig,
    starts_with_base: bool,
    sampling: dict[str, Any],
    questions: list[str] | None,
    options: dict[str, Any],
    images: Sequence[str] = (),
    adapter: str | None = None,
) -> list[str]:
    """Returns the answers to `questions`, which stand in for a conversation. `options` are for the chat template.

    `images` come with each of those, or with a conversation's first.
    """
    pair, chosen = open_pair(backend, config, adapter), replace(Sampling(512), **sampling)
    pair.is_for_answers = True
    pair.prompting = pair.prompting._replace(chat_template_kwargs={**pair.prompting.chat_template_kwargs, **options})
    if not pair.prompting.has_turns(pair.tokenizer):
        say("This model goes on from plain text, so each line is text to go on from, and a system prompt is not used.")
    if images:
        pair.use_vision()
    pair.use("base" if starts_with_base else "tuned")
    shown = [_loaded(pair, name) for name in images]
    if questions:
        turns = ([{"role": "user", "content": question, "images": shown}] for question in questions)
        prompts = [_prompt(pair, turn, pair.config.system_prompt) for turn in turns]
        answers, generator = pair.generate(prompts, chosen), pair.generator()
        if cut := sum(not generator.has_stopped(answer) for answer in answers):
            say(f"{cut:,} answer(s) were cut before their end. max_new_tokens is {chosen.max_new_tokens:,}.")
        return [generator.text(pair.tokenizer, answer) for answer in answers]
    conversation = _Conversation(pair, chosen, shown)
    if backend.tries_float16(config):  # starting over would lose a question that has been read
        pair.generate([_prompt(pair, [{"role": "user", "content": "Hello"}], None)], Sampling(1))
    heartbeat.stop()
    if sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # which gives `input` its editing keys
        say(HELP)
    while (line := backend.process_group.first(lambda: _read(pair.side))) not in (None, "/exit", "/quit"):
        try:
            conversation.take(line)
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            warn(str(error))
    return []


def _loaded(pair: Pair, name: str) -> Loaded:
    if not (pair.files.has_vision and pair.prompting.has_turns(pair.tokenizer)):
        raise UserError("The model was loaded without its vision tower. To show it images, give the first as --image.")
    try:
        return load(name, None, fetches=True)  # whoever types an address means it
    except BadRecord as problem:
        raise UserError(str(problem)[0].upper() + str(problem)[1:]) from None


def _prompt(pair: Pair, turns: list[Message], system: str | None) -> list[int]:
    processing = pair.files.processing if any(turn.get("images") for turn in turns) else None
    return pair.prompting.tokens(pair.tokenizer, turns, system, processing)


def _read(side: str) -> Any:
    try:
        return input(f"{side}> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise UserError(f"The input is not {error.encoding} text.") from None


class _Conversation:
    def __init__(self, pair: Pair, sampling: Sampling, images: list[Loaded]) -> None:
        self._images = images  # for the next question
        self.pair, self._sampling, self._system = pair, sampling, pair.config.system_prompt
        self._reader, self._generator = Reader(pair.tokenizer, pair.stop_tokens), pair.generator(_USUAL_HISTORY)
        self._turns: dict[str, list[Message]] = {}  # by side, or one model would copy the other's answers
        self._asked = 0  # moves the seed, so that asking again draws another answer

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if line in ("/base", "/tuned"):
            self.pair.use("base" if line == "/base" else "tuned")
        elif line == "/clear":
            self._turns, self._images = {}, []
        elif command == "/image" and rest.strip():
            self._images.append(_loaded(self.pair, rest.strip().strip("'\"")))
        elif command == "/system":
            self._system = rest.strip() or None
        elif line.startswith("/") and line[1:].isalpha():
            say(HELP)
        elif line:
            images, self._images = self._images, []
            self._answer([*self._turns.get(self.pair.side, []), {"role": "user", "content": line, "images": images}])

    def _answer(self, turns: list[Message]) -> None:
        pair, prompt, printer = self.pair, self._fitting(turns), _Printer(self.pair.tokenizer)
        sampling, self._asked = replace(self._sampling, seed=self._sampling.seed + self._asked), self._asked + 1
        answer: list[int] = []

        def show(_: int, token: int) -> None:
            answer.append(token)
            if token not in pair.stop_tokens:
                printer.put(torch.tensor([token]))

        try:
            answer = pair.generate([prompt], sampling, Events(show))[0]
        except KeyboardInterrupt:  # at a terminal, that ends only the answer
            if not (sys.stdin.isatty() and answer):
                raise
        printer.end()
        if not self._generator.has_stopped(answer):
            say(f"The answer was cut after {len(answer):,} tokens.")
        text = self._reader.read(prompt, answer).text if pair.prompting.has_turns(pair.tokenizer) else ""
        text = text or self._generator.text(pair.tokenizer, answer)
        self._turns[pair.side] = [*turns, {"role": "assistant", "content": text}]

    def _fitting(self, turns: list[Message]) -> list[int]:
        """Drops the oldest turns, until the model has room for an answer."""
        config = self.pair.meta_model.base.config.get_text_config()
        limit = self._generator.positions or getattr(config, "max_position_embeddings", None)
        while True:
            prompt = _prompt(self.pair, turns, self._system)
            if not limit or len(turns) == 1 or len(prompt) + min(self._sampling.max_new_tokens, limit // 2) <= limit:
                return prompt
            say(f"Forgetting the oldest question and its answer, since the model takes {limit:,} tokens.")
            del turns[:2]
