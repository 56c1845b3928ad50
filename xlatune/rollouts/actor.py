"""Sample and score: what training, a run's evaluation and `xlatune eval` all do. Every process must call it alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from transformers import TrainerState

from xlatune.backends.contract import Backend
from xlatune.config import RolloutConfig
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_sets import Prompts
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.generation.generator import Generator
from xlatune.grading.functions import metrics
from xlatune.grading.rollout import Rollout
from xlatune.grading.user_code import in_first_process, seeded
from xlatune.rollouts.figures import OF_TOOLS, Scored, tool_figures
from xlatune.rollouts.reward_models import ModelReward
from xlatune.rollouts.rewards import Rewards, Scores
from xlatune.rollouts.sampler import EVALUATION, Sampler
from xlatune.utils.console import progress, say, warn
from xlatune.utils.seeds import derive_seed


class Actor:
    generator: Generator  # to be set once the model is loaded

    def __init__(
        self,
        config: RolloutConfig,
        sets: Sequence[PackedSequences],
        stop_tokens: Sequence[int],
        group: ProcessGroup,
        reward_tokenizers: Sequence[Any] = (),
    ) -> None:
        prompts = cast(Sequence[Prompts], sets)
        self._config, self._group, self._has_tools = config, group, bool(prompts[0].encoder.toolbox)
        self.rewards = Rewards(config, prompts, reward_tokenizers)
        columns, limits = (
            (name for one in prompts for name in one.columns),
            (config.max_completion_length, config.reward_timeout),
        )
        self.metrics = metrics(
            config.metric_funcs or (), columns, *limits, bool(prompts[0].encoder.toolbox.environments)
        )
        if taken := {*self.metrics.names} & {*Scored.made_up(self.rewards.names).figures()}:
            raise UserError(f"An evaluation has a use of its own for the name {taken.pop()}. Rename that metric.")
        self.sampler, self.state = Sampler(config, prompts[0].encoder, stop_tokens), TrainerState()
        self._load_on_the_host([one for one in self.rewards.models if not one.may_lie_on_the_devices])

    def figure_names(self) -> list[str]:
        """Of an evaluation, without those that the rewards log."""
        return [*Scored.made_up(self.rewards.names).figures(), *OF_TOOLS * self._has_tools, *self.metrics.names]

    def _load_on_the_host(self, models: Sequence[ModelReward]) -> None:
        for model in models:
            self._group.first(model.load_on_the_host)

    @contextmanager
    def with_reward_models(self, backend: Backend, do_fit: bool) -> Iterator[None]:
        """Once the policy is loaded, and they have been described."""
        models = [one for one in self.rewards.models if one.may_lie_on_the_devices]
        with ExitStack() as loaded:
            for model in models:
                if do_fit:
                    say(f"The reward model {model.name} goes on the devices, beside the policy.")
                    loaded.callback(model.unload)
                    model.put_beside(backend)
                else:
                    warn(f"The devices have no room for {model.name} too, so it scores on the host, which is slow.")
            self._load_on_the_host(models)
            yield

    def sample(
        self, prompts: Examples, count: int, key: Sequence[int], on_progress: Callable[[int, int], None]
    ) -> list[Rollout]:
        """`key` begins with the batch's number."""
        with seeded(derive_seed(self._config.seed, "environments", *key)):
            return self.sampler.sample(self.generator, self._group, prompts, count, key[0], on_progress)

    def score(self, rollouts: Sequence[Rollout], count: int, key: Sequence[int]) -> tuple[Scored, Scores]:
        def scores() -> Scores:
            with seeded(derive_seed(self._config.seed, "rewards", *key)):
                found = self.rewards.score(rollouts, self.state)
            return found._replace(metrics=found.metrics | tool_figures(rollouts)) if self._has_tools else found

        for model in self.rewards.models:
            model.score_on_the_devices(rollouts)
        found = Scores(*in_first_process(self._group, scores))
        return Scored.of(self.rewards.names, self.rewards.weights, rollouts, found, count), found

    def evaluate(self, prompts: Examples, count: int, at_once: int) -> Iterator[tuple[list[Rollout], Scored]]:
        """For about `at_once` answers at a time."""
        size = max(1, at_once // count)
        with progress("Evaluating", len(prompts) * count, delay=2) as bar:
            for start in range(0, len(prompts), size):
                key, part = (EVALUATION, start), prompts.where(np.arange(start, min(start + size, len(prompts))))
                rollouts = self.sample(part, count, key, partial(_advance, bar))
                yield rollouts, replace(self.score(rollouts, count, key)[0], marks=self._marks(rollouts, count, key))

    def _marks(self, rollouts: Sequence[Rollout], count: int, key: Sequence[int]) -> dict[str, np.ndarray]:
        def scores() -> list[list[float | None]]:
            with seeded(derive_seed(self._config.seed, "metrics", *key)):
                return self.metrics.score(rollouts, self.state)[0]

        found = np.array(in_first_process(self._group, scores), float)
        return {name: found[:, at].reshape(-1, count) for at, name in enumerate(self.metrics.names)}


def _advance(bar: Any, answers: int, tokens: int) -> None:
    bar.update(answers)
