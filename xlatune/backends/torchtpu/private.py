"""Every use of torch_tpu's private names, each with its reason. A test fails when one moves."""

import torch


def compilations() -> int:
    """So far in this process. There is no public counter."""
    return torch.tpu._get_cache_misses()  # type: ignore[attr-defined]
