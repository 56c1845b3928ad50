"""Make room in a model for the biases of an adapter that has lora_bias."""

from collections.abc import Callable
from typing import Any

from torch import nn

NO_ROOM = "The adapter has lora_bias on layers that can have no bias in this model, so it cannot be merged."
_SWITCHES = ("attention_bias", "mlp_bias", "use_bias", "qkv_bias", "use_qkv_bias")


def with_room(adapted: nn.Module, build: Callable[..., Any]) -> Any:
    """The plain model from `build`, with the needed biases switched on in its config. None if that cannot be."""
    plain = build()
    names = (name for name, _ in adapted.named_parameters(remove_duplicate=False))
    needed = {name.replace(".lora_B.default.", ".") for name in names if name.endswith(".lora_B.default.bias")}
    changes: dict[str, bool] = {}
    for switch in _SWITCHES:
        missing = needed - plain.state_dict().keys()
        if missing and getattr(plain.config.get_text_config(), switch, None) is False:
            wider = build(**changes, **{switch: True})
            if missing & wider.state_dict().keys():
                plain, changes[switch] = wider, True
    return plain if needed <= plain.state_dict().keys() else None
