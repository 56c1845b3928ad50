"""What is declared beside each setting. The flags, the checks, a run's identity and the manual all read it."""

from collections.abc import Callable, Sequence
from dataclasses import Field, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from xlatune.config.values import coerce
from xlatune.errors import UserError


class Role(Enum):
    """Whether a resumed run may change a setting."""

    FIXED = "fixed"
    FREE = "free"
    INDIRECT = "by effect"  # the run knows what it leads to: the model's or the data's content, or the global batch
    LENGTH = "if asked"  # it may change under resume_from_checkpoint


class Condition(NamedTuple):
    """On the other settings. Where it does not hold, a setting has no effect."""

    holds: Callable[[Any], Any]
    otherwise: str  # may name other settings in braces


class AtLeast(int):
    """A default that the run may raise. It is a number, since scripts read it from their settings."""


def setting(
    role: Role,
    default: Any,
    help: str,
    *,
    least: float | None = None,
    below: float | None = None,
    needs: Sequence[Condition] = (),
    changes_tokens: bool = False,
) -> Any:
    about = {"role": role, "help": help, "least": least, "below": below, "needs": needs}
    return field(default=default, metadata=about | {"changes_tokens": changes_tokens})


# Readers and encoders see only these settings, which also key the token cache.
token_setting = partial(setting, changes_tokens=True)


def checked(entry: Field[Any], given: Any) -> Any:
    """In the setting's type, and within its bounds."""
    value, least, below = coerce(entry.name, given, entry.type), entry.metadata["least"], entry.metadata["below"]
    if value is not None and least is not None and value < least:
        bound = "above 0" if 0 < least < 1 else f"at least {least}"
        raise UserError(f"{entry.name} must be {bound}, not {value}.")
    if value is not None and below is not None and value >= below:
        raise UserError(f"{entry.name} must be below {below}, not {value}.")
    return value
