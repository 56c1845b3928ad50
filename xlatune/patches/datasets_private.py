"""Every use of datasets' private names, each with its reason. A test fails when one moves."""

from typing import Any


def fingerprint_of(dataset: Any) -> str | None:
    """It changes with a Dataset's content, so the token cache need not read that. None for other objects."""
    return getattr(dataset, "_fingerprint", None)
