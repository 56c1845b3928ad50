"""Fine-tune Hugging Face language models on a TPU, a GPU or a CPU, with the same result."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from xlatune.backends.xla.runtime.environment import prepare_early
from xlatune.config import (
    ClassificationConfig,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from xlatune.config.registry import OBJECTIVES
from xlatune.errors import RunError, UserError
from xlatune.training.launch import train
from xlatune.utils.versions import VERSION

if TYPE_CHECKING:
    from xlatune.inference.api import generate, predict
    from xlatune.objectives.contract import Objective
    from xlatune.objectives.sft import SFT
    from xlatune.trl_compat.distillation_trainer import DistillationTrainer
    from xlatune.trl_compat.dpo_trainer import DPOTrainer, KTOTrainer
    from xlatune.trl_compat.grpo_trainer import GRPOTrainer, RLOOTrainer
    from xlatune.trl_compat.reward_trainer import RewardTrainer
    from xlatune.trl_compat.sft_trainer import SFTTrainer

__version__ = VERSION
_LATE = {
    "xlatune.data.encoder": "Encoder",
    "xlatune.data.types": "Example",
    "xlatune.generation.sampling": "Sampling",
    "xlatune.objectives.contract": "Objective",
    "xlatune.objectives.sft": "SFT",
    "xlatune.training.batch_source": "BatchSource",
    "xlatune.trl_compat.dpo_trainer": "KTOTrainer",
    # What a script imports from trl beside its trainer.
    "xlatune.trl_compat.collators": "DataCollatorForCompletionOnlyLM",
    "xlatune.trl_compat.parser": "ModelConfig TrlParser",
    "xlatune.trl_compat.dropped": "get_kbit_device_map setup_chat_format",
    "trl": """DatasetMixtureConfig ScriptArguments apply_chat_template clone_chat_template get_dataset get_peft_config
        get_quantization_config get_training_chat_template init_zero_verbose is_conversational
        maybe_apply_chat_template maybe_convert_to_chatml""",
}
__all__ = ["SFT", "DPOConfig", "DPOTrainer", "Objective", "RunError", "SFTConfig", "SFTTrainer", "UserError", "train"]
__all__ += ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer", "generate"]
__all__ += ["ClassificationConfig", "RewardConfig", "RewardTrainer", "predict", "KTOConfig", "KTOTrainer"]
__all__ += ["DistillationConfig", "DistillationTrainer"]


def __getattr__(name: str) -> Any:
    """These need torch, which `import xlatune` must not load. A TPU's variables are set before it is."""
    if name in ("generate", "predict"):  # each is slow to import, and starts its backend as `train` does
        return resolve_name(f"xlatune.inference.api:{name}")
    for module, names in [
        *_LATE.items(),
        *(entry.trainer.split(":") for entry in OBJECTIVES.values() if entry.trainer),
    ]:
        if name in names.split():
            prepare_early()
            return resolve_name(f"{module}:{name}")
    raise AttributeError(f"module 'xlatune' has no attribute {name!r}")
