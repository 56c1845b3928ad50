"""The settings of classifiers, regressors and reward models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from xlatune.config.groups import FIXED, INDIRECT, NoneUntilSetUp
from xlatune.config.refusals import refuse
from xlatune.config.run import RunConfig, taking_trls_names
from xlatune.config.setting import Condition, setting, token_setting

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
_EXAMPLES_A_STEP = 16
_FOLDS = Condition(lambda c: c.folds, "folds is not set")
_LABEL_TOKENS = Condition(lambda c: c.head == "label_tokens", "head is not label_tokens")


@dataclass(kw_only=True)
class ScoringSettings:
    """Scoring, for `xlatune classify` and `xlatune reward`."""

    per_device_train_batch_size: int | NoneUntilSetUp = setting(
        INDIRECT, None, f"Examples a device and micro-batch. Unset: {_EXAMPLES_A_STEP} over all devices.", least=1
    )
    max_length: int | NoneUntilSetUp = token_setting(FIXED, None, "The most tokens of a text. Unset: all.", least=2)
    truncation_side: Literal["right", "left", "middle"] = token_setting(
        FIXED, "right", "Where a longer text is cut. A template's own tokens stay."
    )
    pad_token: str | None = setting(FIXED, None, "For the result's batches. Unset: the tokenizer's, or its eos_token.")
    router_aux_loss_coef: float | None = setting(FIXED, 0.0, "The weight of a mixture's balancing loss.", least=0)


@dataclass(kw_only=True)
class ClassificationSettings:
    """Labels, for `xlatune classify` only."""

    dataset_text_field: list[str] | None = token_setting(FIXED, None, "The column of the text; several are joined.")
    input_template: str | None = token_setting(FIXED, None, "The text, with columns in braces: 'Q: {q}\\nA: {a}'.")
    dataset_label_field: list[str] | None = token_setting(
        FIXED, None, "The column of the label, or one for each class or target."
    )
    problem_type: ProblemType | None = setting(FIXED, None, "Unset: as the labels show.")
    label_names: list[str] | None = setting(FIXED, None, "The classes in order, or the names of labels 0, 1, 2 and on.")
    dataset_group_field: str | None = token_setting(
        FIXED, None, "Records that agree in this column are held out together. Unset: group."
    )
    dataset_weight_field: str | None = token_setting(FIXED, None, "Each record's weight. Unset: sample_weight.")
    class_weights: Literal["balanced"] | dict[str, float] | None = setting(
        FIXED, None, 'Such as {"spam": 5}. With several labels, they weigh the positive cases.'
    )
    head: Literal["linear", "label_tokens"] = setting(
        FIXED, "linear", "A new layer, or the output layer's scores of each label's tokens."
    )
    label_words: dict[str, str] | None = setting(
        FIXED, None, 'The answer for a class, such as {"0": "No"}. Unset: its name.', needs=[_LABEL_TOKENS]
    )
    folds: int | None = setting(FIXED, None, "Train this many models, each with another part held out.", least=2)
    fold: int | None = setting(FIXED, None, "Train this one alone, counted from 1.", least=1, needs=[_FOLDS])
    overlong_examples: Literal["cut", "drop"] = token_setting(FIXED, "cut", "For a text longer than max_length.")
    warmup_steps: float = setting(FIXED, 0.05, "Steps of warm-up; below 1, a share of the run.", least=0)
    learning_rate: float | None = setting(FIXED, None, "The peak rate. Unset: 5e-4 for an adapter, else 2e-5.", least=0)


@dataclass(kw_only=True)
class RewardSettings:
    """Reward models, for `xlatune reward` only."""

    center_rewards_coefficient: float | None = setting(
        FIXED, None, "The weight of a term that draws a pair's rewards to a sum of 0. Usually 0.01.", least=0
    )
    disable_dropout: bool = setting(FIXED, True, "Train with no dropout.")
    dataset_chosen_field: str | None = token_setting(FIXED, None, "The column of the better answer.")
    dataset_rejected_field: str | None = token_setting(FIXED, None, "The column of the worse answer.")
    overlong_examples: Literal["cut", "drop"] = token_setting(FIXED, "drop", "For a pair longer than max_length.")


@dataclass(kw_only=True)
class ScoringConfig(ScoringSettings, RunConfig):
    counts_examples: ClassVar = True
    own_names: ClassVar[frozenset[str]] = frozenset({"lora_task_type"})

    @classmethod
    def translate_own(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name not in cls.own_names}

    def _check_together(self) -> None:
        super()._check_together()
        if self.sample_prompts and self.has_head:
            refuse("sample_prompts would have no effect: this model gives scores, and no answers.")

    def for_devices(self, count: int) -> Self:
        if self.per_device_train_batch_size:
            return super().for_devices(count)
        return replace(self, batch_is_global=False, per_device_train_batch_size=math.ceil(_EXAMPLES_A_STEP / count))

    @property
    def has_head(self) -> bool:
        return True


@taking_trls_names
@dataclass(kw_only=True)
class ClassificationConfig(ClassificationSettings, ScoringConfig):  # type: ignore[misc]
    """Every setting of a classifier or a regressor, as a keyword. `xlatune classify --help` lists them."""

    objective: ClassVar[str] = "classify"
    default_rates: ClassVar = 2e-5, 5e-4

    def _check_together(self) -> None:
        super()._check_together()
        if self.dataset_prompt_field or self.dataset_completion_field:
            refuse("Name a classifier's columns with dataset_text_field and dataset_label_field.")
        if self.input_template and (self.dataset_text_field or self.dataset_messages_field):
            refuse("input_template names the columns by itself. Remove dataset_text_field or dataset_messages_field.")
        if (names := self.label_names) and len(set(names)) < len(names):
            refuse("label_names names each class once.")
        if isinstance(self.class_weights, dict) and min(self.class_weights.values(), default=0) < 0:
            refuse("class_weights must not be below 0.")
        if self.folds:
            self._check_folds(self.folds)

    def _check_folds(self, folds: int) -> None:
        if (self.fold or 0) > folds:
            refuse(f"fold is {self.fold}, and there are {folds}.")
        if self.eval_dataset_name or self.eval_fraction:
            refuse("Each of the folds is evaluated on its own part. Remove eval_dataset_name or eval_fraction.")
        if not self.fold and (self.push_to_hub or isinstance(self.resume_from_checkpoint, str)):
            refuse("push_to_hub and a named checkpoint are for one model. Choose it with fold.")

    @property
    def has_head(self) -> bool:
        return self.head == "linear"

    @property
    def record_parts(self) -> tuple[str, ...]:
        return "text", "label"


@taking_trls_names
@dataclass(kw_only=True)
class RewardConfig(RewardSettings, ScoringConfig):
    """Every setting of a reward model, as a keyword. `xlatune reward --help` lists them."""

    objective: ClassVar[str] = "reward"

    def _check_together(self) -> None:
        super()._check_together()
        if self.dataset_completion_field:
            refuse("Name a pair's answers with dataset_chosen_field and dataset_rejected_field.")

    @property
    def group_size(self) -> int:
        return 2

    @property
    def record_parts(self) -> tuple[str, ...]:
        return "prompt", "chosen", "rejected"
