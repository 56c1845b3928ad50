"""Every patch to torch and every use of its private names, each with its reason. A test fails when one moves."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from xlatune.utils.patching import patched

# A layer's arguments are nested, and transformers registers its output classes with this module alone.
pytree = _pytree


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own, to read and to write. `setattr` refuses a tensor that is no Parameter, such as a traced one."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The same for buffers, so that both can be swapped and put back alike."""
    return module._buffers


@contextmanager
def without_forward_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """FSDP gathers a unit's weights in those. Only their handles can remove them, and for good."""
    with ExitStack() as undo:
        for module in modules:
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                undo.enter_context(patched(module, name, OrderedDict()))
        yield


def outside_function_modes() -> AbstractContextManager[None]:
    """Reading a tensor's shape is a call that a TorchFunctionMode would see. There is no public way to pause one."""
    return torch._C.DisableTorchFunction()


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """It is public only from torch 2.10."""
    return torch._grouped_mm(rows, matrices, offs=ends)


RECOMPILE_LOGGER = "torch._dynamo.convert_frame"  # which alone tells that the limit was reached


@contextmanager
def recompile_limit(variants: int) -> Iterator[None]:
    """At least that many for one function. The public `torch.compiler.config` has no such setting in torch 2.8."""
    from torch._dynamo import config

    names = ("recompile_limit", "accumulated_recompile_limit")
    with config.patch({name: max(variants, getattr(config, name)) for name in names}):
        yield


def recompile_limit_error() -> type[Exception]:
    """What a function that was compiled with `fullgraph` raises at the limit."""
    from torch._dynamo import exc

    return exc.FailOnRecompileLimitHit


def onednn_linear(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """What torch's own compiler calls. The public way to oneDNN copies both factors into a layout of its own."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")


def onednn_packed(weight: torch.Tensor) -> torch.Tensor:
    """A copy in the layout to which `onednn_linear` would otherwise bring it at every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


_OF_XLA = "tracing for XLA: torch_xla lacks it, sends it to the host, or gets it wrong"
# The operations that are replaced for a while, each with who does it and why.
OPERATIONS = {
    "Tensor.normal_": "building a model: a draw on the meta device is slow, and has no effect",
    "nn.functional.linear": "the cpu backend: on AMD's CPUs oneDNN is faster than MKL",
    "nn.functional.softmax": "the step's check: the host rounds as a device does in bf16",
    **dict.fromkeys(("linalg.solve_triangular", "searchsorted", "bucketize", "polar", "view_as_complex"), _OF_XLA),
    **dict.fromkeys(("view_as_real", "Tensor.unfold", "Tensor.cummax", "Tensor.scatter", "Tensor.scatter_"), _OF_XLA),
}


@contextmanager
def operations_by(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    assert functions.keys() <= OPERATIONS.keys()
    with ExitStack() as undo:
        for path, function in functions.items():
            *owners, name = path.split(".")
            undo.enter_context(patched(functools.reduce(getattr, owners, torch), name, function))
        yield
