"""Every objective by its name, which is also its command. Classes that need torch are named, and imported late."""

from dataclasses import Field, fields
from typing import Any, NamedTuple

from xlatune.config.classification import ClassificationConfig, RewardConfig
from xlatune.config.distillation import DistillationConfig
from xlatune.config.dpo import DPOConfig
from xlatune.config.grpo import GRPOConfig, RLOOConfig
from xlatune.config.run import RunConfig
from xlatune.config.setting import Role
from xlatune.config.sft import SFTConfig


class Entry(NamedTuple):
    config: type[RunConfig]
    objective: str
    trainer: str | None  # for TRL's scripts
    summary: str
    batch_source: str = "xlatune.training.batch_source:DatasetSource"
    run: str = "xlatune.training.run:run"


_ENTRIES = (
    Entry(SFTConfig, "xlatune.objectives.sft:SFT", "xlatune.trl_compat.sft_trainer:SFTTrainer", "Fine-tune a model."),
    Entry(
        DPOConfig,
        "xlatune.objectives.preference:Preference",
        "xlatune.trl_compat.dpo_trainer:DPOTrainer",
        "Tune a model on preferences: DPO, IPO, ORPO, SimPO, KTO and their kin.",
    ),
    Entry(
        GRPOConfig,
        "xlatune.objectives.policy:GRPO",
        "xlatune.trl_compat.grpo_trainer:GRPOTrainer",
        "Train a model on the rewards of its own answers: GRPO, DAPO, Dr. GRPO, GSPO, CISPO.",
        "xlatune.rollouts.source:Rollouts",
    ),
    Entry(
        RLOOConfig,
        "xlatune.objectives.policy:RLOO",
        "xlatune.trl_compat.grpo_trainer:RLOOTrainer",
        "The same, by REINFORCE with a leave-one-out baseline.",
        "xlatune.rollouts.source:Rollouts",
    ),
    Entry(
        ClassificationConfig,
        "xlatune.objectives.classification:Classification",
        None,
        "Train a classifier or a regressor on labelled texts.",
        "xlatune.classification.source:Labelled",
        "xlatune.classification.folds:run_folds",
    ),
    Entry(
        RewardConfig,
        "xlatune.objectives.reward:Reward",
        "xlatune.trl_compat.reward_trainer:RewardTrainer",
        "Train a reward model on preferences.",
        "xlatune.classification.source:Pairs",
    ),
    Entry(
        DistillationConfig,
        "xlatune.objectives.distillation:Distillation",
        "xlatune.trl_compat.distillation_trainer:DistillationTrainer",
        "Teach a small model the distributions of a large one.",
        "xlatune.distillation.source:Taught",
    ),
)
OBJECTIVES = {entry.config.objective: entry for entry in _ENTRIES}
DEFAULT = SFTConfig  # its settings also serve an objective that the user brings
SETTINGS: dict[str, Field[Any]] = {  # each as the first objective that has it declares it
    one.name: one for entry in _ENTRIES[::-1] for one in fields(entry.config)
}


def names_with(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, entry in SETTINGS.items() if entry.metadata["role"] in roles)
