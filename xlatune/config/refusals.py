"""Gather what must be refused, so that one try shows every cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xlatune.errors import UserError

_causes: ContextVar[list[UserError] | None] = ContextVar("causes", default=None)


@contextmanager
def all_at_once() -> Iterator[None]:
    """At its end, raises one error with all that was `noted` inside. Inside another, it leaves that to the outer."""
    if _causes.get() is not None:
        yield
        return
    causes: list[UserError] = []
    token = _causes.set(causes)
    try:
        with noted():
            yield
    except Exception:
        if not causes:  # otherwise it came of going on without what was refused
            raise
    finally:
        _causes.reset(token)
    messages = list(dict.fromkeys(map(str, causes)))
    if len(messages) == 1:
        raise causes[0]
    if messages:
        lines = ("  - " + message.replace("\n", "\n    ") for message in messages)
        raise UserError("\n".join([f"{len(messages)} things must change:", *lines]))


@contextmanager
def noted() -> Iterator[None]:
    """Inside `all_at_once`, a refusal ends this block only."""
    try:
        yield
    except UserError as error:
        if (causes := _causes.get()) is None:
            raise
        causes.append(error)


def refuse(message: str) -> None:
    with noted():
        raise UserError(message)


def has_refused() -> bool:
    return bool(_causes.get())
