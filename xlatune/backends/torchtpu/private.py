"""Every use of torch_tpu's private names, each with its reason. A test fails when one moves."""

import os

import torch


def cut_only_when_told() -> None:
    """Call this before the first deferred operation.

    By default a run of repeated operations, such as the optimizer's, is cut off and compiled on another thread.
    That program's outputs are the tensors still alive when the thread gets to it, so any step may compile a new one.
    """
    os.environ["TORCH_TPU_INTERNAL_DETECT_REPEATED_OPS"] = "off"


def compilations() -> int:
    """So far in this process. There is no public counter."""
    return torch.tpu._get_cache_misses()  # type: ignore[attr-defined]
