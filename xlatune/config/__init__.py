"""The settings: their types, how they are parsed, and TRL's names for them."""

from xlatune.config.dpo import DPOConfig
from xlatune.config.run import RunConfig
from xlatune.config.sft import SFTConfig

__all__ = ["DPOConfig", "RunConfig", "SFTConfig"]
