"""The settings: their types, how they are parsed, and TRL's names for them."""

from xlatune.config.classification import ClassificationConfig, RewardConfig, ScoringConfig
from xlatune.config.distillation import DistillationConfig
from xlatune.config.dpo import DPOConfig, KTOConfig
from xlatune.config.grpo import GRPOConfig, RLOOConfig, RolloutConfig
from xlatune.config.run import RunConfig
from xlatune.config.sft import SFTConfig

__all__ = ["DPOConfig", "GRPOConfig", "RLOOConfig", "RolloutConfig", "RunConfig", "SFTConfig"]
__all__ += ["ClassificationConfig", "DistillationConfig", "KTOConfig", "RewardConfig", "ScoringConfig"]
