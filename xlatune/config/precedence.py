"""Which value a setting gets when it is given more than once.

Settings come in layers, such as a file and the flags. A later layer overrides an earlier one, however
each spells the setting. Within one layer, two spellings must agree.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xlatune.config.refusals import refuse
from xlatune.config.values import plain, shown
from xlatune.utils.console import say

UNSET: Any = object()
_SWITCHES = {"bf16": "bfloat16", "fp16": "float16"}


class Choice(NamedTuple):
    name: str  # ours
    value: Any
    spelling: str  # the user's
    is_implied: bool = False

    @property
    def yields(self) -> bool:
        """Whether it leaves the matter to any other choice in its layer."""
        return self.is_implied or plain(self.value) in (None, "auto")


def settle(layers: Sequence[Iterable[Choice]]) -> dict[str, tuple[int, Choice]]:
    """For each setting, the layer that decides it and its choice."""
    standing: dict[str, tuple[int, list[Choice]]] = {}
    for number, layer in enumerate(layers):
        by_name: dict[str, list[Choice]] = {}
        for given in layer:
            for choice in (given, *_implied(given)):
                by_name.setdefault(choice.name, []).append(choice)
        standing |= {name: (number, choices) for name, choices in by_name.items()}
    settled = {name: (number, _agreed(choices)) for name, (number, choices) in standing.items()}
    settled = {name: entry for name, entry in settled.items() if entry[1].value is not UNSET}
    chosen = {name: choice for name, (_, choice) in settled.items()}
    if clash := _clash_of_types(chosen):
        refuse(clash)
        return {name: entry for name, entry in settled.items() if name not in _SWITCHES}
    if _is_mixed_precision(chosen):
        del settled["dtype"]
    return settled


def _implied(choice: Choice) -> list[Choice]:
    """Three settings choose the compute type, so one of them overrides all three in an earlier layer."""
    others: dict[str, Any] = {}
    if choice.name == "dtype":
        others = dict.fromkeys(_SWITCHES, False)
    elif choice.name in _SWITCHES and plain(choice.value) == 1:
        others = dict.fromkeys(_SWITCHES.keys() - {choice.name}, False) | {"dtype": UNSET}
    return [Choice(name, value, choice.spelling, is_implied=True) for name, value in others.items()]


def _agreed(choices: list[Choice]) -> Choice:
    first, *others = sorted(choices, key=lambda choice: (choice.yields, choice.is_implied))
    for other in others:
        if not other.yields and plain(other.value) != plain(first.value):
            refuse(
                f"{first.spelling} and {other.spelling} ask for different values of {first.name}: "
                f"{shown(first.value)} and {shown(other.value)}. Keep one."
            )
    return first


def _types(choices: dict[str, Choice]) -> tuple[list[str], Any]:
    """The switches that are on, and dtype."""
    on = [name for name in _SWITCHES if name in choices and plain(choices[name].value) == 1]
    return on, plain(choices["dtype"].value) if "dtype" in choices else None


def _clash_of_types(choices: dict[str, Choice]) -> str | None:
    on, dtype = _types(choices)
    if len(on) > 1 or (on and dtype in _SWITCHES.values() and dtype != _SWITCHES[on[0]]):
        other = on[1] if len(on) > 1 else f"{choices['dtype'].spelling}={dtype}"
        return f"{on[0]} and {other} ask for different types. Set only one of them."
    return None


def _is_mixed_precision(choices: dict[str, Choice]) -> bool:
    """TRL's dtype is that of the weights, so float32 beside a 16-bit switch is its usual recipe."""
    on, dtype = _types(choices)
    if on and dtype == "float32":
        say(
            f"{choices['dtype'].spelling}=float32 beside {on[0]} is mixed precision, as in TRL: the run computes in "
            f"{_SWITCHES[on[0]]}, and trained weights have float32 masters. To compute in float32, set {on[0]}=false."
        )
    return bool(on) and dtype == "float32"
