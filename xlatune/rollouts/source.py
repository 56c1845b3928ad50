"""The batch source of GRPO and RLOO.

All answers stand in one stream: each batch that was sampled together, `num_iterations` times over. A step takes the
next of that stream, and samples a batch when it comes to it. So a step's number tells its prompts and its draws.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from upath import UPath

from xlatune.checkpoint.record import read_run
from xlatune.config import RolloutConfig, RunConfig
from xlatune.data import sampler
from xlatune.data.collate import BatchShape
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Example
from xlatune.errors import Halt, UserError
from xlatune.generation.sampling import Sampling
from xlatune.generation.sizing import Extent
from xlatune.grading.rollout import Rollout
from xlatune.metrics.hooks import Followed
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.flops import Flops
from xlatune.objectives.policy import Counts, Policy
from xlatune.rollouts import diagnosis, log_probs
from xlatune.rollouts.actor import Actor
from xlatune.rollouts.completions import CompletionsLog, with_sample_group
from xlatune.rollouts.experience import Experience
from xlatune.rollouts.figures import Scored
from xlatune.rollouts.reward_models import ModelReward
from xlatune.rollouts.rewards import Scores
from xlatune.rollouts.sampler import sampling_of
from xlatune.training.batch_source import BatchSource
from xlatune.training.engine import Engine
from xlatune.training.setup import Setup
from xlatune.utils import storage
from xlatune.utils.console import warn
from xlatune.utils.filenames import COMPLETIONS

_MICRO_BATCH_TOKENS = 4096  # on a device. More is no faster, and a step of few answers could not skip the rest
_USUAL_MFU = 0.3


class Rollouts(BatchSource):
    name, unit, may_be_empty = "rollouts", "answers", True
    config: RolloutConfig

    def arrange(self, setup: Setup) -> None:
        super().arrange(setup)
        config, self._devices = self.config, setup.placement.mesh.batch_shards
        self._at_once = config.generation_size(self._devices)
        if self._at_once != self.global_batch:
            self.name = f"rollouts of {self._at_once} answers"
        self.may_log_more = any(not (one.is_model or one.isidentifier()) for one in config.reward_funcs or ())
        self.logs = [COMPLETIONS] * config.log_completions
        self._experience: Experience | None = None
        self._log: CompletionsLog | None = None
        self._scored: Scored | None = None  # the latest batch of this attempt
        self._figures: dict[str, float] = {}
        self._kept: dict[str, Any] = {"num_tokens": 0, "idle_steps": 0, "has_learned": False, "sample_groups": []}

    # What the run is, before a model is loaded.

    def check(self) -> None:
        setup, config = self._setup, self.config
        if why := caching_of(setup.files).why_not:
            raise UserError(f"This model cannot sample on the training device, as {why}. Take another.")
        start = read_run(storage.locate(config.adapter_name_or_path or setup.files.lasting_name)) or {}
        if self.data.prompting.as_text and config.use_chat_template is None and start.get("has_chats"):
            raise UserError(
                "The column prompt holds plain text, which is continued as it is, as in TRL. But the model was tuned "
                "on conversations. To ask each as a question, set use_chat_template=true, or else false."
            )
        _ = self._actor

    @cached_property
    def _actor(self) -> Actor:
        setup, group = self._setup, self._setup.placement.process_group
        return Actor(self.config, self._sets, setup.stop_tokens, group, setup.inputs.reward_tokenizers)

    @property
    def _sets(self) -> list[PackedSequences]:
        data = self._setup.data_if_read
        return [data.train, *filter(None, [data.eval])] if data else []

    @property
    def steps_per_epoch(self) -> int:
        config = self.config
        steps = len(self.data.train) * config.num_generations * config.num_iterations / self.global_batch
        return max(1, math.floor(steps)) if config.dataloader_drop_last else math.ceil(steps)

    def advice(self, total: int) -> str | None:
        return diagnosis.advice_on_rate(self.config)

    def micro_batched(self, config: RunConfig) -> RunConfig:
        size = config.per_device_train_batch_size
        if config.auto_fit:
            size = max(1, min(size, _MICRO_BATCH_TOKENS // config.max_length))
        count = math.ceil(self.global_batch / (size * self._devices))
        return replace(config, per_device_train_batch_size=size, gradient_accumulation_steps=count)

    def shape(self, sequences_per_device: int, parts: int) -> BatchShape:
        """However short the answers are, there are no more than a step or a batch has."""
        length, budgets = self.config.max_length, [one.image_budget for one in self._sets[:1]]
        most = min(length // 2, max(self.global_batch, self._at_once))
        return BatchShape(length, length // parts, length, sequences_per_device, parts, most, next(iter(budgets), None))

    def eval_shape(self, sequences_per_device: int, parts: int) -> None:
        return None

    def generation(self) -> tuple[Extent, Sampling]:
        config, new = self.config, self.config.max_completion_length
        longest = max((int(one.examples.table["length"].max()) for one in self._sets), default=0)
        if config.environment_factory or not longest:
            longest = max(1, config.max_length - new)
        budgets = [budget for one in self._sets if (budget := one.image_budget)]
        patches, image = (max((budget[:2][part] for budget in budgets), default=0) for part in (0, 1))
        return Extent(self._at_once, longest, new, config.num_generations, patches, image), sampling_of(config)

    @cached_property
    def beside_bytes(self) -> int:
        """A plan has no actor."""
        setup, named = self._setup, (str(one) for one in self.config.reward_funcs or () if one.is_model)
        is_plan = setup.files.config_only
        models = [ModelReward(name, None, self.config) for name in named] if is_plan else self._actor.rewards.models
        return sum(one.describe(setup.placement.dtype, setup.placement.four_bit_layer, not is_plan) for one in models)

    def _figure_names(self) -> Iterable[str]:
        return self._actor.figure_names()

    # While it runs.

    def using(self, engine: Engine) -> AbstractContextManager[None]:
        return self._actor.with_reward_models(engine.backend, bool(self.beside_bytes and engine.job.beside))

    @contextmanager
    def following(self, run: Followed, output: UPath) -> Iterator[None]:
        self._run, state = run, self._actor.state
        state.max_steps, state.log_history = run.schedule.total, cast(Any, run.history)
        with ExitStack() as held:
            if self.config.log_completions and run.backend.process_group.is_first:
                self._log = held.enter_context(CompletionsLog.opened(output, run.done))
            yield

    def _use(self, engine: Engine) -> None:
        """Fix the cache's shape, where shapes are compiled."""
        self._actor.state.global_step, self._actor.state.epoch = engine.step, engine.step / self.steps_per_epoch
        if hasattr(self._actor, "generator"):
            return
        if engine.objective.keeps_first_weights and engine.job.optimizer.moments(1):
            engine.backend.keep_weights(replace(engine.job, saved=None))
        self._actor.generator = generator = engine.generator()
        generator.positions = min(generator.positions or self.config.max_length, self.config.max_length - 1)
        if not engine.backend.room().shrinks:
            generator.prepare(self.generation()[0])

    def steps(self, engine: Engine, done: int) -> Iterator[PackedSequences]:
        for step in itertools.count(done + 1):
            self._use(engine)
            taken: list[tuple[Experience, int]] = []
            for place in range((step - 1) * self.global_batch, step * self.global_batch):
                number = place // (self._at_once * self.config.num_iterations)
                if not self._experience or self._experience.number != number:
                    self._experience = self._sampled(engine, number, step)
                taken.append((self._experience, place % self._at_once))
            batches = list({one.number: one.figures for one, _ in taken}.values())
            names = dict.fromkeys(name for figures in batches for name in figures)
            self._figures = {name: float(np.mean([one[name] for one in batches if name in one])) for name in names}
            if self._experience and self._last_step(self._experience.number, self._at_once - 1) == step:
                self._experience = None
            learns = any(one.counts[at] and one.arrays["advantages"][at] for one, at in taken)
            self._kept |= (
                {"idle_steps": 0, "has_learned": True} if learns else {"idle_steps": self._kept["idle_steps"] + 1}
            )
            if step == self._run.schedule.total and not self._kept["has_learned"]:
                warn("No step of this run has had a gradient from its rewards, so the model has learned nothing.")
            yield log_probs.packed(self._examples(taken, step, cast(Policy, engine.objective)), engine)
            self._stop_if_idle()

    def _last_step(self, number: int, answer: int) -> int:
        """That trains on that answer of that batch."""
        return (((number + 1) * self.config.num_iterations - 1) * self._at_once + answer) // self.global_batch + 1

    def _examples(self, taken: Sequence[tuple[Experience, int]], step: int, policy: Policy) -> list[Example]:
        """Those that have a gradient."""
        examples, tokens = [], int(sum(one.counts[at] for one, at in taken))
        values = {"per_token": 1 / max(tokens, 1), "per_answer": 1 / len(taken)}
        for one, at in taken:
            advantage, count = one.arrays["advantages"][at], int(one.counts[at])
            if count and (advantage or policy.has_kl_term):
                weight = policy.token_weight(
                    Counts(count, len(taken), tokens, one.counts.sum() * len(taken) / len(one))
                )
                example, same = (
                    one.example(at),
                    {"advantages": advantage, "weights": weight, "is_stale": one.step < step},
                )
                arrays = {name: np.full(len(example.tokens), value, np.float32) for name, value in same.items()}
                examples.append(replace(example, arrays={**example.arrays, **arrays}, values=values))
        return examples

    def _prompts(self, number: int) -> Examples:
        """An epoch's last batch is filled up from the next epoch."""
        data, count, seed = (
            self.data.train,
            self._at_once // self.config.num_generations,
            sampler.order_seed(self.config),
        )
        epochs, places = np.divmod(np.arange(number * count, (number + 1) * count), len(data))
        orders = {epoch: sampler.epoch(data, 1, seed, epoch).ravel() for epoch in set(epochs.tolist())}
        return data.examples_in(orders[epoch][place] for epoch, place in zip(epochs, places, strict=True))

    def _sampled(self, engine: Engine, number: int, step: int) -> Experience:
        config, actor, times = self.config, self._actor, [time.monotonic()]
        rollouts = actor.sample(
            self._prompts(number), config.num_generations, [number], lambda *_: times.append(time.monotonic())
        )
        experience = Experience.of(number, step, rollouts, config.mask_truncated_completions)
        scored, scores = self._judged(engine, experience, rollouts)
        if not self._scored:
            self._tell_of(engine, experience, scored, scores, times)
        self._scored, total = scored, self._run.schedule.total
        self._kept["num_tokens"] += sum(len(one.prompt) + sum(one.drawn) for one in rollouts)
        groups = with_sample_group(self._kept["sample_groups"], step, total, rollouts, scored, engine.tokenizer)
        self._kept["sample_groups"] = groups
        if self._log:
            self._log.add(step, rollouts, scored, experience.arrays["advantages"], scores.extra)
        return experience

    def _judged(self, engine: Engine, experience: Experience, rollouts: Sequence[Rollout]) -> tuple[Scored, Scores]:
        """Give it its advantages and log-probabilities. The rewards run while the device scores the reference."""
        config, policy, arrays = self.config, cast(Policy, engine.objective), experience.arrays
        results: list[tuple[Scored, Scores]] = []

        def reward() -> None:
            results.extend(
                [] if results else [self._actor.score(rollouts, config.num_generations, [experience.number])]
            )

        def fill_in(name: str, wanted: Sequence[Any]) -> None:
            chosen = [experience.example(at) for at, is_so in enumerate(wanted) if is_so and experience.counts[at]]
            log_probs.fill_in(name, chosen, engine, config.temperature, reward)

        everything = [True] * len(experience)
        if config.beta:
            engine.backend.swap_weights()
            try:
                fill_in("of_reference", everything)
            finally:
                engine.backend.swap_weights()
        if policy.has_kl_penalty:
            fill_in("old", everything)
        reward()
        scored = results[0][0]
        kl = experience.summed(arrays["old"].astype(float) - arrays["of_reference"]) * policy.has_kl_penalty
        advantages = policy.advantages(scored.rewards, scored.weights, kl.reshape(scored.lengths.shape))
        arrays["advantages"], experience.figures = np.nan_to_num(advantages).ravel(), scored.figures()
        if policy.has_kl_penalty:
            experience.figures["kl"] = float(kl.sum() / max(1, experience.counts.sum()))
        else:
            is_late = [self._last_step(experience.number, at) > experience.step for at in range(len(experience))]
            fill_in("old", is_late & ((arrays["advantages"] != 0) | policy.has_kl_term))
        return results[0]

    def _tell_of(
        self, engine: Engine, experience: Experience, scored: Scored, scores: Scores, times: list[float]
    ) -> None:
        config, backend, lengths = self.config, engine.backend, experience.arrays["lengths"]
        diagnosis.tell_of_first_batch(config, scored, scores.seconds)
        flops = Flops(engine.meta_model).of(
            int(lengths.sum()), int(experience.counts.sum()), int((lengths**2).sum()) // 2
        )
        speed = backend.peak_flops and _USUAL_MFU * backend.peak_flops * backend.mesh.size
        batches = (
            self._run.schedule.total * self.global_batch / (self._at_once * config.num_iterations) - experience.number
        )
        training = config.num_iterations * flops / speed if speed else None
        diagnosis.tell_of_hours(batches, diagnosis.sampling_seconds(times), sum(scores.seconds), training)

    def _stop_if_idle(self) -> None:
        """A run that is started again gets as many steps more."""
        idle, limit = self._kept["idle_steps"], self.config.max_steps_without_gradient
        if not (limit and idle and idle % limit == 0 and self._scored):
            return
        lead = f"The last {idle:,} steps have had no gradient, and max_steps_without_gradient is {limit:,}."
        message = f"{lead} {diagnosis.why_no_gradient(self.config, self._scored)}"
        if self._kept["has_learned"]:
            raise Halt(
                f"{message} If the task is solved, `xlatune export` makes the result of this step.", "no gradient"
            )
        raise Halt(message)

    def evaluate(self, engine: Engine, data: PackedSequences) -> dict[str, float]:
        self._use(engine)
        count, sets = self.config.num_generations_eval or self.config.num_generations, {}
        for name, numbers in (data.sets or {"": range(len(data))}).items():
            parts = self._actor.evaluate(data.examples_in(numbers), count, self._at_once)
            sets[name] = Scored.joined([scored for _, scored in parts])
        named = {f"eval_{name}": scored for name, scored in sets.items() if name}
        found = {"eval": Scored.joined(list(sets.values())), **named}
        metrics = {f"{prefix}_{k}": v for prefix, scored in found.items() for k, v in scored.figures().items()}
        if "eval_reward" not in metrics:
            raise Halt("Every reward is None for every evaluation prompt. One must apply to them.")
        return metrics

    def metrics(self) -> dict[str, float]:
        return self._figures | {"num_tokens": self._kept["num_tokens"]}

    def state(self) -> Any:
        return self._kept | {"experience": self._experience.stored if self._experience else None}

    def load_state(self, state: Any) -> None:
        stored, self._kept = state.pop("experience"), state
        if stored:
            images = [one.images for one in self._prompts(stored["number"]) for _ in range(self.config.num_generations)]
            self._experience = Experience.restored(stored, images)

    def flush(self) -> None:
        if self._log:
            self._log.flush()

    def facts(self) -> dict[str, Any]:
        return {"sample_groups": self._kept["sample_groups"]}
