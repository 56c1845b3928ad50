"""Fine-tune Hugging Face language models on a TPU, a GPU or a CPU, with the same result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from xlatune.config import SFTConfig
from xlatune.errors import RunError, UserError

if TYPE_CHECKING:
    from xlatune.result import TrainResult
    from xlatune.trl_compat.trainer import SFTTrainer

__version__ = "0.2.0"
__all__ = ["RunError", "SFTConfig", "SFTTrainer", "UserError", "train"]


def train(
    config: SFTConfig, train_dataset: object = None, eval_dataset: object = None, *, adapter: object = None
) -> TrainResult:
    """Run the fine-tune that `config` describes and save it to `config.output_dir`.

    `train_dataset` and `eval_dataset` take a `datasets.Dataset` or a list of records, in place of
    the settings `dataset_name` and `eval_dataset_name`. `adapter` takes a `PeftModel`, or a model that
    was given `add_adapter`: the run starts from a copy of its adapter, on the base model of the settings.
    """
    from xlatune import sft  # late, so that `python -m xlatune.sft` does not import itself twice

    return sft.train(config, train_dataset, eval_dataset, adapter=adapter)


def __getattr__(name: str) -> Any:
    """`SFTTrainer` needs torch, which `import xlatune` must not load."""
    if name != "SFTTrainer":
        raise AttributeError(f"module 'xlatune' has no attribute {name!r}")
    from xlatune.backends.xla.runtime.environment import prepare_early

    prepare_early()
    from xlatune.trl_compat.trainer import SFTTrainer

    return SFTTrainer
