"""From what a TRL script passes to the settings of a run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from xlatune import trl_settings
from xlatune.config import SFTConfig
from xlatune.errors import UserError

_OURS = {entry.name: entry.default for entry in dataclasses.fields(SFTConfig)}
# What TRL's trainer does with a TrainingArguments, which has none of these.
_AS_IN_TRL = {"packing": False, "assistant_only_loss": False, "split_long_text": False}
_LORA = (
    "task_type peft_type peft_version auto_mapping base_model_name_or_path revision inference_mode r target_modules "
    "exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights "
    "layers_to_transform layers_pattern rank_pattern alpha_pattern use_dora target_parameters ensure_weight_tying"
)


def settings_of(args: Any) -> dict[str, Any]:
    """Every value of a transformers or TRL settings object holds, defaults included."""
    if isinstance(args, SFTConfig):
        return dataclasses.asdict(args)
    kind = next((k for k in type(args).__mro__ if k.__module__.startswith(("trl.", "transformers."))), None)
    if kind is None or not dataclasses.is_dataclass(kind):
        raise UserError(f"args must be an SFTConfig or a TrainingArguments, not a {type(args).__name__}.")
    given = {}
    for entry in dataclasses.fields(kind):
        value = getattr(args, entry.name)
        value = getattr(value, "value", value)
        if entry.init and (entry.name in _OURS or value != entry.default):
            given[entry.name] = value
    if getattr(given.pop("accelerator_config", None), "split_batches", False):
        given["batch_is_global"] = True
    if "activation_checkpointing" in given:  # transformers fills one in from the other
        given["gradient_checkpointing"] = given.pop("activation_checkpointing")
    for name in ("disable_tqdm", "do_eval", "local_rank"):  # it sets these by itself
        given.pop(name, None)
    if given.get("max_length", 0) is None:
        raise UserError(
            "xlatune cannot honour max_length=None: rows have one length. `xlatune inspect` shows the longest."
        )
    given["completion_only_loss"] = given.get("completion_only_loss") is not False
    given["torch_compile"] = given.get("torch_compile") or None
    given["hub_private_repo"] = bool(given.get("hub_private_repo"))
    given["gradient_checkpointing"] = bool(given.get("gradient_checkpointing"))
    settings = trl_settings.translate(_AS_IN_TRL | given)
    # An object cannot leave a value out, so only those that were set are worth a word.
    set_ones = [name for name in settings if settings[name] not in (_OURS.get(name), False)]
    return trl_settings.without_moot(settings, settings, set_ones)


def four_bit_settings(quantisation: Any) -> dict[str, Any]:
    if not getattr(quantisation, "load_in_4bit", False) or set(quantisation.llm_int8_skip_modules or ()) - {"lm_head"}:
        raise UserError("quantization_config must be a BitsAndBytesConfig with load_in_4bit, and no modules to skip.")
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": quantisation.bnb_4bit_quant_type,
        "use_bnb_nested_quant": quantisation.bnb_4bit_use_double_quant,
    }


def check_lora(config: Any) -> None:
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise UserError(f"peft_config must be a LoraConfig, not a {type(config).__name__}.")
    plain = LoraConfig()
    for entry in dataclasses.fields(LoraConfig):
        if entry.name not in _LORA.split() and getattr(config, entry.name) != getattr(plain, entry.name):
            raise UserError(f"xlatune cannot honour {entry.name} in peft_config. Remove it.")


def formatted(dataset: Any, format: Callable[[Any], Any]) -> Any:
    """As texts. In 2024 the function took a batch of columns and gave a list; today it takes one record."""
    if isinstance(dataset, list | tuple):
        from datasets import Dataset

        dataset = Dataset.from_list(list(dataset))
    first = next(iter(dataset), None)
    if not isinstance(first, Mapping):  # the reader will say what is wrong with it
        return dataset
    try:
        takes_one = not isinstance(text := format(first), list)
    except (TypeError, IndexError):
        takes_one = False
    if takes_one and not isinstance(text, str):
        raise UserError(f"formatting_func must return a record's text, and returned {text!r}.")
    return dataset.map(lambda given: {"text": format(given)}, batched=not takes_one, remove_columns=list(first))


def text_field(dataset: Any, name: str | None) -> str | None:
    """TRL reads its text field only where a record is no conversation, no prompt and not tokenised."""
    first = next(iter(dataset), None) if name == "text" and not isinstance(dataset, Mapping | None) else None
    if name != "text":
        return name
    is_text = isinstance(first, Mapping) and "text" in first and not first.keys() & {"messages", "prompt", "input_ids"}
    return name if is_text else None
