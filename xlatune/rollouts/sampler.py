"""From prompts to groups of rollouts. Every process must call it alike, and each gets all tokens."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from xlatune.config import RolloutConfig
from xlatune.data import toolbox
from xlatune.data.examples import Examples
from xlatune.data.prompt_records import RecordEncoder
from xlatune.data.types import Chat, Prompt, Text
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import Halt, UserError
from xlatune.generation.generator import Answer, Events, Generator
from xlatune.generation.sampling import PolicySampling, Sampling
from xlatune.grading.rollout import Rollout
from xlatune.grading.user_code import in_first_process, outcomes_of
from xlatune.rollouts.tools import Turns, as_text

EVALUATION = -1  # in place of a batch's number, so that every evaluation draws alike


def sampling_of(config: RolloutConfig) -> Sampling:
    filters = {"top_k": config.top_k or 0, "top_p": config.top_p, "repetition_penalty": config.repetition_penalty}
    return PolicySampling(
        config.max_completion_length,
        None,
        config.temperature,
        seed=config.seed,
        min_p=config.min_p or 0.0,
        **filters,  # type: ignore[arg-type]
    )


class Sampler:
    def __init__(self, config: RolloutConfig, encoder: RecordEncoder, stop_tokens: Sequence[int]) -> None:
        self._config, self._encoder, self._toolbox = config, encoder, encoder.toolbox
        self._turns, self.sampling = Turns(config, encoder, stop_tokens), sampling_of(config)

    def sample(
        self,
        generator: Generator,
        group: ProcessGroup,
        prompts: Examples,
        count: int,
        number: int,
        progress: Callable[[int, int], None] = lambda answers, tokens: None,
    ) -> list[Rollout]:
        """`count` for each prompt, side by side. `number` is the batch's, and decides the draws."""
        rollouts, most = [], generator.positions or 2**31
        for example, corpus, record in zip(prompts, prompts.table["corpus"], prompts.records(), strict=True):
            assert example.place
            place, prompt = f"{example.place[0]}, record {example.place[1] + 1}", Prompt(example.tokens, example.images)
            read = (self._encoder.read(prompts.corpora[corpus].record(record)) for _ in range(count))
            rollouts += [Rollout(place, one, prompt) for one in read]
        if self._toolbox.environments:
            for rollout, text in zip(rollouts, in_first_process(group, partial(self._reset, rollouts)), strict=True):
                self._observe(rollout, text, most)

        def follow_ups(stopped: list[tuple[int, Answer]]) -> list[list[int] | None]:
            for place, answer in stopped:
                rollouts[place].answer = answer
            own = [rollouts[place] for place, _ in stopped]
            rooms = [min(self.sampling.max_new_tokens, most + 1 - len(one.prompt)) - len(one.answer) for one in own]
            return in_first_process(group, partial(self._turns.follow, own, rooms))

        events = Events(follow_ups=follow_ups if any(self._toolbox.schemas.values()) else None, progress=progress)
        answers = generator.generate([rollout.prompt for rollout in rollouts], self.sampling, events, number)
        for rollout, answer in zip(rollouts, answers, strict=True):
            rollout.answer, rollout.has_stopped = answer, generator.has_stopped(answer)
            if group.is_first:
                self._turns.read(rollout)
        return rollouts

    def _reset(self, rollouts: Sequence[Rollout]) -> list[str | None]:
        """Give each its environment. Returns what those add to the prompts."""
        used, calls, limit = Counter[str | None](), [], self._config.reward_timeout
        for rollout in rollouts:
            kind, columns = self._toolbox.kind_of(rollout.record.columns), rollout.record.columns
            rollout.environment, used[kind] = self._toolbox.environment(kind, used[kind]), used[kind] + 1
            cells = {name: cell for name, cell in columns.items() if kind is None or name != toolbox.COLUMN}
            calls.append(partial(rollout.environment.reset, **cells))
        outcomes = outcomes_of(calls, limit)
        for rollout, outcome in zip(rollouts, outcomes, strict=True):
            if outcome.error:
                raise UserError(f"{type(rollout.environment).__name__}.reset {outcome.failure(limit)}, for {rollout}.")
        return [None if one.value is None else as_text(one.value, "An environment's reset") for one in outcomes]

    def _observe(self, rollout: Rollout, text: str | None, most: int) -> None:
        """It joins the prompt's last turn."""
        if not text:
            return
        content: Any = rollout.record.content
        if isinstance(content, Chat):
            images = [image.content() for image in rollout.prompt.images]
            content = replace(content, messages=_with_text(content.messages, text), images=images)
            prompt: Any = _with_text(rollout.record.prompt, text)
        else:
            prompt = f"{rollout.record.prompt}{text}"
            content = Text(prompt, [], closes=False)
        rollout.record = rollout.record._replace(prompt=prompt, content=content)
        rollout.prompt = self._encoder.prompt_of(content, rollout.place)
        if len(rollout.prompt) > most:
            raise Halt(
                f"With what its environment's reset gave, the prompt of {rollout} has {len(rollout.prompt):,} tokens, "
                f"and a sequence holds {most + 1:,}. Return less, or start a run with a larger max_length."
            )


def _with_text(turns: Any, text: str) -> list[Any]:
    before = turns[-1]["content"]
    return [
        *turns[:-1],
        turns[-1] | {"content": before + (text if isinstance(before, str) else [{"type": "text", "text": text}])},
    ]
