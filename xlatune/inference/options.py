"""What `xlatune generate` and `predict` are asked. It imports no torch, since a backend starts after it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xlatune.data.writers import format_of
from xlatune.errors import UserError
from xlatune.evaluation.settings import OF_LOADING
from xlatune.generation.sampling import Sampling

NEW_TOKENS = 512
OF_COLUMNS = tuple(f"dataset_{part}_field" for part in ("prompt", "messages", "text", "system", "image", "completion"))
OF_FILES: tuple[str, ...] = (
    "dataset_name",
    "dataset_config",
    "dataset_train_split",
    "dataset_streaming",
    "dataset_filter",
)
OF_FILES += ("dataset_columns", "dataset_encoding", "dataset_quoted_cells", "max_examples")
SETTINGS = (
    *OF_FILES,
    *OF_COLUMNS,
    "dataset_ignore_columns",
    "system_prompt",
    "use_chat_template",
    "chat_template_path",
)
SETTINGS += ("allow_dropped_content", "ignore_images", "fetch_image_urls", "max_minutes", "device_memory_gib")
OF_SCORING = (*OF_FILES, "max_length", "truncation_side", "system_prompt", "use_chat_template", "allow_dropped_content")
OF_SCORING += tuple(
    f"dataset_{part}_field" for part in ("text", "messages", "prompt", "completion", "chosen", "rejected")
)
OF_PREDICTING = (*OF_SCORING, *(name for name in OF_LOADING if name != "adapter_name_or_path"), "max_minutes")


def _check_output(name: str) -> None:
    format_of(name)
    if "://" in name:
        raise UserError("output_file must be on a disk, as it grows line by line. Copy it to the bucket afterwards.")


@dataclass(frozen=True)
class PredictOptions:
    output_file: str
    folds: Sequence[str]  # their folders, or the one model's
    reading: Mapping[str, Any]  # the settings for the data that were given
    overwrite: bool = False
    data: Any = None  # in place of dataset_name
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        _check_output(self.output_file)


@dataclass(frozen=True)
class GenerateOptions:
    output_file: str
    sampling: Sampling = Sampling(NEW_TOKENS)
    num_generations: int = 1
    logprobs: bool = False
    base: bool = False
    overwrite: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    changes: tuple[str, ...] = ()  # the settings that were given
    adapter: str | None = None  # where the one that preference tuning started from is now
    data: Any = None  # in place of dataset_name
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        _check_output(self.output_file)
        if self.num_generations < 1:
            raise UserError(f"num_generations must be at least 1, not {self.num_generations}.")
        if self.num_generations > 1 and not self.sampling.temperature:
            raise UserError("Greedy answers to one prompt would all be the same. Add a temperature to num_generations.")
