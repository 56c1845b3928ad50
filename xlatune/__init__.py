"""Fine-tune Hugging Face language models on a TPU, a GPU or a CPU, with the same result."""

from typing import TYPE_CHECKING, Any

from xlatune.config import SFTConfig
from xlatune.errors import RunError, UserError
from xlatune.training.launch import train
from xlatune.utils.versions import VERSION

if TYPE_CHECKING:
    from xlatune.trl_compat.trainer import SFTTrainer

__version__ = VERSION
__all__ = ["RunError", "SFTConfig", "SFTTrainer", "UserError", "train"]


def __getattr__(name: str) -> Any:
    """`SFTTrainer` needs torch, which `import xlatune` must not load."""
    if name != "SFTTrainer":
        raise AttributeError(f"module 'xlatune' has no attribute {name!r}")
    from xlatune.backends.xla.runtime.environment import prepare_early

    prepare_early()
    from xlatune.trl_compat.trainer import SFTTrainer

    return SFTTrainer
