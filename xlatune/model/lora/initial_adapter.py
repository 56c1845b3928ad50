"""An adapter that exists already, and that a run goes on training."""

import copy
import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import xxhash
from peft import LoraConfig, PeftConfig, get_peft_model_state_dict, load_peft_weights
from safetensors.torch import save_file
from torch import Tensor

from xlatune.errors import UserError, first_line
from xlatune.model.heads import HEAD, HEAD_WEIGHT
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.model.lora import key_mapping
from xlatune.model.lora.expert_targets import with_stacked_experts
from xlatune.utils import storage
from xlatune.utils.filenames import TASK

_PREFIX = "base_model.model."
_HONOURED = (
    "task_type peft_type peft_version auto_mapping base_model_name_or_path revision inference_mode r target_modules "
    "exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights "
    "layers_to_transform layers_pattern rank_pattern alpha_pattern use_dora target_parameters ensure_weight_tying "
    "trainable_token_indices"
)
# A trained adapter cannot do without its lora_bias. The rest do nothing to the layers that xlatune builds.
_HONOURED_ONCE_TRAINED = (
    "lora_bias megatron_core qalora_group_size runtime_config loftq_config eva_config corda_config astra_config "
    "lora_ga_config use_qalora"
)
_SHAPING = ("r", "target_modules", "modules_to_save", "use_dora", "bias", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class InitialAdapter:
    config: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    is_new: bool = False  # untrained, so a script makes it with other random values each time it is run
    labels: Sequence[str] | None = None  # of its head, if it has one and they are known

    @classmethod
    def load(cls, name: str) -> "InitialAdapter":
        try:
            config, tensors = PeftConfig.from_pretrained(name), load_peft_weights(name, device="cpu")
        except Exception as error:  # peft passes on the errors of the hub, of JSON and of safetensors
            raise UserError(f"Cannot load the adapter {name}: {first_line(error)}") from None
        task = files_of(name, None, False).read(TASK)
        return dataclasses.replace(cls.checked(config, tensors), labels=json.loads(task)["labels"] if task else None)

    @classmethod
    def checked(cls, config: Any, tensors: dict[str, Tensor], is_new: bool = False) -> "InitialAdapter":
        config = copy.deepcopy(config)
        if not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
            raise UserError("The given adapter must be a LoRA or DoRA that left its base model as it was.")
        if config.layer_replication:
            raise UserError("The given adapter has repeated layers. Merge it, and train on that.")
        return cls(_to_train(config), tensors, is_new)

    @classmethod
    def of_config(cls, content: bytes) -> "InitialAdapter":
        """The layers alone."""
        return cls(_to_train(LoraConfig.from_peft_type(**json.loads(content))))

    def check_settings(self, has_begun: bool = False) -> None:
        """Refuse those under which peft would run the adapter in another way than xlatune trains it."""
        honoured = _HONOURED.split() + ([] if self.is_new else _HONOURED_ONCE_TRAINED.split())
        honoured += ["monteclora_config"] * has_begun  # it adds noise in training, and leaves a plain LoRA
        plain = LoraConfig()
        for name in (entry.name for entry in dataclasses.fields(LoraConfig) if entry.name not in honoured):
            if (getattr(self.config, name) or None) == (getattr(plain, name) or None):
                continue
            if self.is_new:
                raise UserError(f"xlatune cannot honour {name} in peft_config. Remove it.")
            raise UserError(
                f"xlatune cannot honour {name} in the adapter, and can neither train nor merge it rightly. "
                "Use it with peft, or start a new adapter."
            )

    def for_head(self, labels: Sequence[str]) -> "InitialAdapter":
        """Without what it has for the output layer, or for a head of other labels."""
        config, head = copy.deepcopy(self.config), self.tensors.get(_PREFIX + HEAD_WEIGHT)
        is_same = head is not None and len(head) == len(labels) and self.labels in (None, labels)
        gone = ("lm_head",) if is_same else ("lm_head", HEAD)
        config.modules_to_save = [name for name in config.modules_to_save or () if name != "lm_head"]
        config.ensure_weight_tying = False
        if isinstance(rows := config.trainable_token_indices, dict):
            config.trainable_token_indices = {k: v for k, v in rows.items() if k != "lm_head"} or None
        kept = {
            key: tensor for key, tensor in self.tensors.items() if key.removeprefix(_PREFIX).split(".")[0] not in gone
        }
        return InitialAdapter(config, kept, self.is_new)

    def for_model(self, model: Any, files: ModelFiles) -> "InitialAdapter":
        """With the names of `model`, which has no adapter. It may have been made for another class of that model."""
        config, keys = key_mapping.for_model(self.config, self.tensors, model, files)
        tensors = {keys[key]: tensor for key, tensor in self.tensors.items()}
        if not key_mapping.fits(tensors, model):
            stacked = with_stacked_experts(config, tensors, model)
            tensors = stacked if key_mapping.fits(stacked, model) else tensors
        return InitialAdapter(config, tensors, self.is_new)

    @contextmanager
    def as_folder(self) -> Iterator[str]:
        with storage.scratch_folder() as folder:
            self.config.save_pretrained(str(folder))
            save_file(self.tensors, folder / "adapter_model.safetensors")
            yield str(folder)

    def find(self, names: Sequence[str]) -> Tensor | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def fingerprint(self) -> str:
        config = self.config
        digest = xxhash.xxh3_128(f"{config.lora_alpha} {config.lora_dropout} {config.use_rslora}".encode())
        if self.is_new:
            shape = {name: getattr(self.config, name) for name in _SHAPING}
            digest.update(json.dumps(shape, sort_keys=True, default=sorted).encode())
        for name in sorted(() if self.is_new else self.tensors):
            digest.update(name.encode() + self.tensors[name].float().numpy().tobytes())
        return digest.hexdigest()


def _to_train(config: Any) -> Any:
    """A stored run may have trained a language model under any task_type. A new run refuses another."""
    config.inference_mode, config.task_type = False, config.task_type and "CAUSAL_LM"
    return config


def active_name(model: Any) -> str:
    active = getattr(model, "active_adapters", []) if getattr(model, "peft_config", None) else []
    try:
        names = active() if callable(active) else active
    except ValueError:  # transformers knows only of an adapter that it has added itself
        raise UserError(
            "get_peft_model has put an adapter's layers into this model. Pass the PeftModel that it returned."
        ) from None
    if len(names) != 1:
        raise UserError(f"adapter must be a model with one active adapter; this one has {len(names)}.")
    return names[0]


def adapter_of(model: Any) -> tuple[Any, dict[str, Tensor]]:
    """The settings and a copy of the active adapter of a PeftModel, or of a model that was given `add_adapter`."""
    active = active_name(model)
    tensors = get_peft_model_state_dict(model, adapter_name=active, save_embedding_layers=False)
    return model.peft_config[active], {
        _PREFIX + name.removeprefix(_PREFIX): tensor.detach().cpu().clone().contiguous()
        for name, tensor in tensors.items()
    }


def config_json(config: Any) -> bytes:
    """An adapter_config.json."""
    config = copy.deepcopy(config)
    config.inference_mode = True
    with storage.scratch_folder() as folder:
        config.save_pretrained(str(folder))
        return (folder / "adapter_config.json").read_bytes()


def check_lora(config: Any) -> None:
    if type(config) is not LoraConfig:
        raise UserError(f"peft_config must be a LoraConfig, not a {type(config).__name__}.")
