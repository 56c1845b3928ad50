"""The settings of preference tuning: the shared ones, and one group more."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from xlatune.config import dpo_names
from xlatune.config.groups import FIXED, INDIRECT, AnswerSettings
from xlatune.config.run import RunConfig, taking_trls_names
from xlatune.config.setting import Condition, setting, token_setting
from xlatune.errors import UserError

LossType = Literal[
    "sigmoid", "robust", "ipo", "hinge", "apo_zero", "apo_down", "sft", "orpo", "simpo", "kto", "apo_zero_unpaired"
]
_WITHOUT_REFERENCE, _UNPAIRED = {"sft", "orpo", "simpo"}, {"kto", "apo_zero_unpaired"}


def _with_loss(*names: str) -> Condition:
    return Condition(lambda c: not set(c.loss_type).isdisjoint(names), f"loss_type has none of {', '.join(names)}")


_LABELLED = _with_loss(*sorted(_UNPAIRED))


@dataclass(kw_only=True)
class PreferenceSettings:
    """Preferences, for `xlatune dpo` only."""

    loss_type: list[LossType] = setting(FIXED, ("sigmoid",), "The loss, or several to add up. sft adds the SFT term.")
    loss_weights: list[float] | None = setting(FIXED, None, "One for each of loss_type. Unset: 1 each.")
    beta: float = setting(FIXED, 0.1, "Scales the log-ratios; higher stays nearer the reference.", least=1e-9)
    label_smoothing: float = setting(
        FIXED, 0.0, "The share taken as flipped.", least=0, below=0.5, needs=[_with_loss("sigmoid", "robust", "simpo")]
    )
    simpo_gamma: float = setting(FIXED, 0.5, "SimPO's target margin.", least=0, needs=[_with_loss("simpo")])
    desirable_weight: float = setting(FIXED, 1.0, "KTO's weight of a good answer.", least=0, needs=[_LABELLED])
    undesirable_weight: float = setting(FIXED, 1.0, "KTO's weight of a bad answer.", least=0, needs=[_LABELLED])
    ref_model_name_or_path: str | None = setting(
        INDIRECT,
        None,
        "The reference, as a model or an adapter. Unset: the model that the run starts from.",
        needs=[Condition(lambda c: c.needs_reference, "this loss_type has no reference")],
    )
    disable_dropout: bool = setting(FIXED, True, "Train with no dropout, as the reference is computed.")
    dataset_chosen_field: str | None = token_setting(FIXED, None, "The column of the better answer.")
    dataset_rejected_field: str | None = token_setting(FIXED, None, "The column of the worse answer.")
    dataset_label_field: str | None = token_setting(FIXED, None, "The column of good or bad labels.", needs=[_LABELLED])
    dataset_good_label: str | bool | None = token_setting(
        FIXED, None, "The label of a good answer; any other is bad. Unset: true, yes, 1, good.", needs=[_LABELLED]
    )


@taking_trls_names
@dataclass(kw_only=True)
class DPOConfig(PreferenceSettings, AnswerSettings, RunConfig):
    """Every setting of preference tuning, as a keyword. `xlatune dpo --help` lists them."""

    objective: ClassVar[str] = "dpo"
    default_rates: ClassVar = 1e-6, 1e-5
    own_names: ClassVar[frozenset[str]] = dpo_names.NAMES
    other_names: ClassVar[frozenset[str]] = RunConfig.other_names | own_names

    @classmethod
    def translate_own(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return dpo_names.translate(given)

    def _check_together(self) -> None:
        kinds, weights = self.loss_type, self.loss_weights
        if not kinds or len(set(kinds)) < len(kinds) or (self.is_unpaired and len(kinds) > 1):
            raise UserError("loss_type names each loss once, and one for labelled answers stands alone.")
        if weights is not None and (len(weights) != len(kinds) or min(weights) < 0 or not any(weights)):
            raise UserError(f"loss_weights needs a weight for each of the {len(kinds)} in loss_type, and none below 0.")
        super()._check_together()
        if self.dataset_completion_field and not self.is_unpaired:
            raise UserError("Name a pair's answers with dataset_chosen_field and dataset_rejected_field.")
        if self.matmul_precision == "int8" and self.needs_reference:
            raise UserError("int8's rounding would pass for a difference from the reference. Remove matmul_precision.")

    @property
    def needs_reference(self) -> bool:
        return not set(self.loss_type) <= _WITHOUT_REFERENCE

    @property
    def is_unpaired(self) -> bool:
        return not _UNPAIRED.isdisjoint(self.loss_type)

    @property
    def group_size(self) -> int:
        return 1 if self.is_unpaired else 2

    @property
    def record_parts(self) -> tuple[str, ...]:
        return ("prompt", "label", "completion") if self.is_unpaired else ("prompt", "chosen", "rejected")


@taking_trls_names
@dataclass(kw_only=True)
class KTOConfig(DPOConfig):
    """A `DPOConfig` for answers that are labelled good or bad."""

    loss_type: list[LossType] = setting(FIXED, ("kto",), "kto or apo_zero_unpaired.")

    def _check_together(self) -> None:
        if not self.is_unpaired:
            raise UserError(
                "KTO's loss_type is kto or apo_zero_unpaired. For the others, use DPOConfig and DPOTrainer."
            )
        super()._check_together()
