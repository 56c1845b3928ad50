"""Fine-tune Hugging Face language models on a TPU, a GPU or a CPU, with the same result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xlatune.backends.xla.runtime.environment import prepare_early
from xlatune.config import DPOConfig, SFTConfig
from xlatune.errors import RunError, UserError
from xlatune.training.launch import train
from xlatune.utils.versions import VERSION

if TYPE_CHECKING:
    from xlatune.objectives.contract import Objective
    from xlatune.objectives.sft import SFT
    from xlatune.trl_compat.dpo_trainer import DPOTrainer
    from xlatune.trl_compat.trainer import SFTTrainer

__version__ = VERSION
_LATE = {
    "Objective": "xlatune.objectives.contract",
    "SFT": "xlatune.objectives.sft",
    "DPOTrainer": "xlatune.trl_compat.dpo_trainer",
    "SFTTrainer": "xlatune.trl_compat.trainer",
    # What a script imports from trl beside its trainer.
    "DataCollatorForCompletionOnlyLM": "xlatune.trl_compat.collators",
    "ModelConfig": "xlatune.trl_compat.parser",
    "TrlParser": "xlatune.trl_compat.parser",
    "get_kbit_device_map": "xlatune.trl_compat.dropped",
    "setup_chat_format": "xlatune.trl_compat.dropped",
    "DatasetMixtureConfig": "trl",
    "ScriptArguments": "trl",
    "apply_chat_template": "trl",
    "clone_chat_template": "trl",
    "get_dataset": "trl",
    "get_peft_config": "trl",
    "get_quantization_config": "trl",
    "get_training_chat_template": "trl",
    "init_zero_verbose": "trl",
    "is_conversational": "trl",
    "maybe_apply_chat_template": "trl",
    "maybe_convert_to_chatml": "trl",
}
__all__ = ["SFT", "DPOConfig", "DPOTrainer", "Objective", "RunError", "SFTConfig", "SFTTrainer", "UserError", "train"]


def __getattr__(name: str) -> Any:
    """These need torch, which `import xlatune` must not load. A TPU's variables are set before it is."""
    if name not in _LATE:
        raise AttributeError(f"module 'xlatune' has no attribute {name!r}")
    prepare_early()
    return getattr(import_module(_LATE[name]), name)
