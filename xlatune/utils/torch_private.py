"""Every use of torch's private names, each with its reason. A test fails when one moves."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

# A layer's arguments are nested, and transformers registers its output classes with this module alone.
pytree = _pytree


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own, to read and to write. `setattr` refuses a tensor that is no Parameter, such as a traced one."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The same for buffers, so that both can be swapped and put back alike."""
    return module._buffers


def outside_function_modes() -> AbstractContextManager[None]:
    """Reading a tensor's shape is a call that a TorchFunctionMode would see. There is no public way to pause one."""
    return torch._C.DisableTorchFunction()


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """It is public only from torch 2.10."""
    return torch._grouped_mm(rows, matrices, offs=ends)
