"""What a GGUF adapter can hold: pairs of LoRA matrices, and one alpha."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xlatune.errors import UserError
from xlatune.utils.filenames import ADAPTER_CONFIG


def check_adapter(config: dict[str, Any], keys: Iterable[str]) -> None:
    """The converter would drop some of these in silence."""
    others = [key for key in keys if not re.search(r"(?<!lm_head)\.lora_[AB]\.weight$", key)]
    faults = {
        "DoRA": config.get("use_dora"),
        "LoRA on experts": config.get("target_parameters"),
        "a scale for each layer": config.get("alpha_pattern")
        or config.get("use_rslora")
        and config.get("rank_pattern"),
        "the rows of new tokens": config.get("trainable_token_indices"),
        f"the tensor {min(others, default='')}": others,
    }
    if fault := next((name for name, is_there in faults.items() if is_there), None):
        raise UserError(f"A GGUF adapter cannot hold {fault}. Leave out --gguf_adapter, to export the merged model.")


def with_plain_scale(folder: Path) -> None:
    """llama.cpp scales by alpha / r, and rsLoRA by alpha / sqrt(r)."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if config.get("use_rslora"):
        config |= {"use_rslora": False, "lora_alpha": config["lora_alpha"] * math.sqrt(config["r"])}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
