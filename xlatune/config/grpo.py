"""The settings of reinforcement learning from rewards: those that GRPO and RLOO share, and each one's own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from xlatune.config import grpo_names
from xlatune.config.functions import Function
from xlatune.config.groups import FIXED, FREE, INDIRECT, NoneUntilSetUp
from xlatune.config.refusals import refuse
from xlatune.config.run import RunConfig, taking_trls_names
from xlatune.config.setting import Condition, setting

_ASSUMED_PROMPT = 512  # tokens
_TOOLS = Condition(lambda c: c.tools or c.environment_factory, "there are no tools")


@dataclass(kw_only=True)
class RolloutSettings:
    """Rollouts and rewards, for `xlatune grpo` and `xlatune rloo`."""

    reward_funcs: list[Function] | None = setting(FIXED, None, "Or a dotted path, one of trl's, or a reward model.")
    answer_pattern: str | None = setting(
        FIXED, None, "A regular expression. One more reward is 1 where its last match is the record's answer."
    )
    metric_funcs: list[Function] | None = setting(FREE, None, "Called as rewards are, and only logged, in evaluation.")
    reward_weights: list[float] | None = setting(
        FIXED, None, "One for each reward, answer_pattern last. Unset: 1 each."
    )
    reward_timeout: float = setting(FREE, 600, "Seconds for one call of a reward or a tool.", least=1e-9, below=10**8)
    num_generations: int = setting(FIXED, 8, "Answers to each prompt: a group.", least=2)
    num_generations_eval: int | None = setting(FREE, None, "In evaluation. Unset: as in training.", least=1)
    max_completion_length: int = setting(FIXED, 512, "The most tokens in an answer, tool results included.", least=1)
    max_length: int | NoneUntilSetUp = setting(
        FIXED, None, "Of a prompt with its answer. Longer prompts are left out. Unset: it holds every prompt.", least=2
    )
    temperature: float = setting(FIXED, 1.0, "Of sampling, and of the log-probabilities that are trained.", least=1e-9)
    top_k: int | None = setting(FIXED, 0, "Sample among this many tokens; 0 keeps all.", least=0)
    top_p: float = setting(FIXED, 1.0, "Sample among the most likely tokens that have this share.", least=1e-9)
    min_p: float | None = setting(FIXED, None, "Or this share of the most likely one's probability.", least=0)
    repetition_penalty: float = setting(FIXED, 1.0, "As in transformers.", least=1e-9)
    chat_template_kwargs: dict[str, Any] | None = setting(FIXED, None, 'Such as {"enable_thinking": false}.')
    per_device_train_batch_size: int = setting(INDIRECT, 8, "Answers a device and micro-batch.", least=1)
    steps_per_generation: int | None = setting(
        INDIRECT, None, "Micro-batches that are sampled at once. Unset: those of one step.", least=1
    )
    generation_batch_size: int | None = setting(INDIRECT, None, "The same, as a count of answers.", least=1)
    num_iterations: int = setting(FIXED, 1, "How often each answer is trained on.", least=1)
    beta: float = setting(FIXED, 0.0, "The weight of the KL term, against the model that the run starts from.", least=0)
    epsilon: float = setting(FIXED, 0.2, "The ratio to the policy that sampled is clipped at 1 - epsilon.", least=0)
    epsilon_high: float | None = setting(
        FIXED, None, "And at 1 + this. Unset: epsilon. For cispo it is the highest ratio; unset: 5.", least=0
    )
    importance_sampling_cap: float = setting(
        FIXED, 2.0, "A token counts by the trainer's probability over the sampler's, up to this. 0: by 1.", least=0
    )
    mask_truncated_completions: bool = setting(FIXED, False, "Train on no answer that was cut.")
    disable_dropout: bool = setting(FIXED, False, "Train with no dropout, as answers are sampled.")
    tools: list[Function] | None = setting(FIXED, None, "Functions that the model may call.")
    environment_factory: dict[str, Function] | Function | None = setting(
        FIXED,
        None,
        "Makes an object for each answer, whose methods are tools. A mapping goes by a column, environment.",
    )
    max_tool_calling_iterations: int | None = setting(
        FIXED, None, "The most turns of tool results in an answer.", least=0, needs=[_TOOLS]
    )
    max_steps_without_gradient: int = setting(
        FREE, 50, "Stop once that many steps in a row have had only groups of equal rewards. 0: never.", least=0
    )
    log_completions: bool = setting(FREE, False, "Write every answer with its rewards to completions.jsonl.")


@dataclass(kw_only=True)
class GRPOSettings:
    """GRPO's loss."""

    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = setting(FIXED, "dapo", "As TRL defines it.")
    importance_sampling_level: Literal["token", "sequence"] = setting(FIXED, "token", "sequence is GSPO's ratio.")
    scale_rewards: bool | Literal["group", "batch", "none"] = setting(
        FIXED, "group", "Whose standard deviation divides the advantages."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = setting(
        FIXED, "sum_then_normalize", "The second normalises each reward in its group first."
    )
    delta: float | None = setting(FIXED, None, "Cap the unclipped ratio too.", least=1)
    use_bias_correction_kl: bool = setting(FIXED, True, "Weight the KL term by the ratio.")


@dataclass(kw_only=True)
class RLOOSettings:
    """RLOO's loss."""

    num_generations: int = setting(FIXED, 2, "Answers to each prompt: a group.", least=2)
    beta: float = setting(FIXED, 0.05, "That many times an answer's KL is taken from its reward.", least=0)
    normalize_advantages: bool = setting(FIXED, False, "By the mean and the standard deviation of all sampled at once.")
    reward_clip_range: list[float] | None = setting(FIXED, None, "The lowest and the highest reward.")


@dataclass(kw_only=True)
class RolloutConfig(RolloutSettings, RunConfig):
    default_rates: ClassVar = 1e-6, 5e-5
    own_names: ClassVar[frozenset[str]] = grpo_names.NAMES
    other_names: ClassVar[frozenset[str]] = RunConfig.other_names | own_names

    @classmethod
    def translate_own(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return grpo_names.translate(given)

    def _check_together(self) -> None:
        super()._check_together()
        if self.reward_funcs:  # a trainer may yet bring them
            self.check_reward_weights()
        if max(self.top_p, self.min_p or 0) > 1:
            refuse("top_p and min_p are shares, of at most 1.")
        if 0 < self.importance_sampling_cap < 1:
            refuse("importance_sampling_cap is at least 1, or 0 for no correction.")
        if self.steps_per_generation and self.generation_batch_size:
            refuse("steps_per_generation and generation_batch_size say the same. Keep one.")
        if self.matmul_precision == "int8":
            refuse("int8's rounding would pass for a change of the policy. Remove matmul_precision.")

    def check_reward_weights(self) -> None:
        count = len(self.reward_funcs or ()) + bool(self.answer_pattern)
        if self.reward_weights is not None and len(self.reward_weights) != count:
            refuse(f"reward_weights has {len(self.reward_weights)} entries for {count} reward(s). Give one for each.")

    def step_size(self, devices: int) -> int:
        """In answers. A step that samples for itself is rounded up to whole groups."""
        asked = super().step_size(devices)
        return self.generation_size(devices) if self._asked_at_once(devices) == asked else asked

    def generation_size(self, devices: int) -> int:
        return math.ceil(self._asked_at_once(devices) / self.num_generations) * self.num_generations

    def _asked_at_once(self, devices: int) -> int:
        micro_batches = self.steps_per_generation or self.gradient_accumulation_steps
        return self.generation_batch_size or devices * self.per_device_train_batch_size * micro_batches

    def examples_needed(self, devices: int) -> int:
        at_once = self.generation_size(devices)
        batches = math.ceil(self.max_steps * self.step_size(devices) / (at_once * self.num_iterations))
        return batches * at_once // self.num_generations

    @property
    def length_without_data(self) -> int:
        return self.max_length or math.ceil((_ASSUMED_PROMPT + self.max_completion_length) / 512) * 512


@taking_trls_names
@dataclass(kw_only=True)
class GRPOConfig(GRPOSettings, RolloutConfig):
    """Every setting of GRPO, as a keyword. `xlatune grpo --help` lists them."""

    objective: ClassVar[str] = "grpo"

    def _check_together(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        super()._check_together()


@taking_trls_names
@dataclass(kw_only=True)
class RLOOConfig(RLOOSettings, RolloutConfig):
    """Every setting of RLOO, as a keyword. `xlatune rloo --help` lists them."""

    objective: ClassVar[str] = "rloo"

    def _check_together(self) -> None:
        super()._check_together()
        if (limits := self.reward_clip_range) and not (len(limits) == 2 and limits[0] < limits[1]):
            refuse(f"reward_clip_range is the lowest and the highest reward, not {limits}.")
