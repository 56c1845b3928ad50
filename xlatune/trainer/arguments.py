"""From what a TRL script passes to the settings of a run."""

import dataclasses
from typing import Any

from xlatune import trl_settings
from xlatune.config import SFTConfig
from xlatune.errors import UserError

_OURS = {entry.name: entry.default for entry in dataclasses.fields(SFTConfig)}
# What TRL's trainer does with a TrainingArguments, which has none of these.
_AS_IN_TRL = {"packing": False, "assistant_only_loss": False, "split_long_text": False}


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
