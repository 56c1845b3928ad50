"""An adapter that exists already, and that a run goes on training."""

import copy
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from peft import LoraConfig, PeftConfig, get_peft_model_state_dict
from peft.utils import load_peft_weights
from safetensors.torch import save_file
from torch import Tensor

from xlatune.errors import UserError, first_line

_PREFIX = "base_model.model."
_LORA = (
    "task_type peft_type peft_version auto_mapping base_model_name_or_path revision inference_mode r target_modules "
    "exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights "
    "layers_to_transform layers_pattern rank_pattern alpha_pattern use_dora target_parameters ensure_weight_tying"
)
_SHAPING = ("r", "target_modules", "modules_to_save", "use_dora", "bias", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class GivenAdapter:
    config: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    is_new: bool = False  # untrained, so a script makes it with other random values each time it is run

    @classmethod
    def load(cls, name: str) -> "GivenAdapter":
        try:
            config, tensors = PeftConfig.from_pretrained(name), load_peft_weights(name, device="cpu")
        except Exception as error:  # peft passes on the errors of the hub, of JSON and of safetensors
            raise UserError(f"Cannot load the adapter {name}: {first_line(error)}") from None
        return cls.checked(config, tensors)

    @classmethod
    def checked(cls, config: Any, tensors: dict[str, Tensor], is_new: bool = False) -> "GivenAdapter":
        config = copy.deepcopy(config)
        if not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
            raise UserError("The given adapter must be a LoRA or DoRA that left its base model as it was.")
        if config.trainable_token_indices or config.layer_replication:
            raise UserError("The given adapter has trainable tokens or repeated layers. Merge it, and train on that.")
        config.inference_mode = False
        return cls(config, tensors, is_new)

    @classmethod
    def of_config(cls, content: bytes) -> "GivenAdapter":
        """The layers alone."""
        config = LoraConfig.from_peft_type(**json.loads(content))
        config.inference_mode = False
        return cls(config)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors or self.tensors[name].shape != shape:
            raise UserError(f"The given adapter has no {name} of the shape {shape}. Was it made for this model?")
        return self.tensors[name]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(
            f"{self.config.lora_alpha} {self.config.lora_dropout} {self.config.use_rslora}".encode()
        )
        if self.is_new:
            shape = {name: getattr(self.config, name) for name in _SHAPING}
            digest.update(json.dumps(shape, sort_keys=True, default=sorted).encode())
        for name in sorted(() if self.is_new else self.tensors):
            digest.update(name.encode() + self.tensors[name].float().numpy().tobytes())
        return digest.hexdigest()


def adapter_of(model: Any) -> tuple[Any, dict[str, Tensor]]:
    """The settings and a copy of the active adapter of a PeftModel, or of a model that was given `add_adapter`."""
    active = getattr(model, "active_adapters", []) if getattr(model, "peft_config", None) else []
    names = active() if callable(active) else active
    if len(names) != 1:
        raise UserError(f"adapter must be a model with one active adapter; this one has {len(names)}.")
    tensors = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
    return model.peft_config[names[0]], {
        _PREFIX + name.removeprefix(_PREFIX): tensor.detach().cpu().clone().contiguous()
        for name, tensor in tensors.items()
    }


@contextmanager
def as_folder(model: Any) -> Iterator[str]:
    """A model's adapter, for any process to load."""
    config, tensors = adapter_of(model)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        yield folder


def check_lora(config: Any) -> None:
    if type(config) is not LoraConfig:
        raise UserError(f"peft_config must be a LoraConfig, not a {type(config).__name__}.")
    plain = LoraConfig()
    for entry in dataclasses.fields(LoraConfig):
        if entry.name not in _LORA.split() and getattr(config, entry.name) != getattr(plain, entry.name):
            raise UserError(f"xlatune cannot honour {entry.name} in peft_config. Remove it.")
