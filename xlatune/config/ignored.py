"""Settings that have no effect beside another. TRL ignores them, and its files and scripts are full of them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from xlatune.config.groups import CheckpointSettings, OptimisationSettings, OutputSettings
from xlatune.config.values import plain

_GROUPS = (CheckpointSettings, OptimisationSettings, OutputSettings)
_DEFAULTS = {entry.name: entry.default for group in _GROUPS for entry in fields(group)}


def ignored_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Their names, each with the reason."""
    reasons = {}  # by how the names begin
    if plain(settings.get("optim")) == "adafactor":
        reasons["adam_"] = "optim is adafactor. Remove one of the two"
    for kind in ("eval", "save"):
        if (strategy := plain(settings.get(f"{kind}_strategy"))) in (False, "epoch", "best"):
            reasons[f"{kind}_steps"] = f"{kind}_strategy is {strategy or 'no'}. Remove one of the two"
    if not plain(settings.get("push_to_hub")):
        reasons["hub_"] = "push_to_hub is not set"
    if plain(settings.get("lr_scheduler_type")) == "constant":
        reasons["warmup_steps"] = "a constant schedule has none. Use constant_with_warmup"
    return {k: why for k in settings for start, why in reasons.items() if k in _DEFAULTS and k.startswith(start)}


def is_default(name: str, value: Any) -> bool:
    return plain(value) == plain(_DEFAULTS[name])
