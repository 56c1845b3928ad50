"""Change an attribute for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Of one object, such as a layer of the run's own model."""
    assert not isinstance(owner, ModuleType | type), "a patch to a library belongs in xlatune.patches"
    return patched(owner, name, value)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Of a module or a class too. It must have `name`, so that an upstream rename shows."""
    before, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
