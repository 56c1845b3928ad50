"""The settings of supervised fine-tuning."""

from dataclasses import dataclass
from typing import ClassVar

from xlatune.config.groups import FIXED, AnswerSettings
from xlatune.config.run import RunConfig, taking_trls_names
from xlatune.config.setting import setting, token_setting


@dataclass(kw_only=True)
class SFTSettings:
    """What carries loss, for `xlatune sft` only."""

    dataset_text_field: str | None = token_setting(FIXED, None, "The column to learn as plain text.")
    assistant_only_loss: bool = token_setting(FIXED, True, "In a conversation, learn the assistant's turns only.")
    completion_only_loss: bool = token_setting(FIXED, True, "Of a prompt and a completion, learn the completion only.")
    split_long_text: bool = setting(FIXED, True, "Spread a long plain text over sequences, and cut none of it.")


@taking_trls_names
@dataclass(kw_only=True)
class SFTConfig(AnswerSettings, SFTSettings, RunConfig):
    """Every setting of a fine-tune, as a keyword. `xlatune sft --help` lists them."""

    objective: ClassVar[str] = "sft"
