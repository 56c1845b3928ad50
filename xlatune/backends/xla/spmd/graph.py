"""A function of named tensors that is traced and compiled once, and from then on only run."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor

from xlatune.backends.xla.lowering import missing_ops
from xlatune.backends.xla.runtime import private
from xlatune.errors import RunError, UserError
from xlatune.patches import transformers_private

Tensors = dict[str, Tensor]


@contextmanager
def as_for_xla() -> Iterator[None]:
    """Around a model's forward and backward passes."""
    with (
        # Autograd has no thread for XLA if any backward pass ran before torch_xla was imported.
        torch.autograd.set_multithreading_enabled(False),
        transformers_private.as_if_traced(),
        missing_ops.supplied(),
    ):
        yield


@contextmanager
def tracing() -> Iterator[None]:
    try:
        with private.tracing(), as_for_xla():
            yield
    except RuntimeError as error:
        if "unexpected execution" not in str(error).lower():
            raise
        raise UserError(  # with no fallback: fsdpv2 would compile for each new value, where it does not abort
            "This model's forward pass depends on values that it reads from the device, or on an operation that "
            f"torch_xla lacks{_place_of(error)}, so XLA cannot compile it into one graph. It can train on another "
            "backend."
        ) from error


def _place_of(error: Exception) -> str:
    """The innermost line that is neither torch's nor ours."""
    skipped = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[3]))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(skipped)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""


def trace(function: Callable[[Tensors], Tensors], inputs: Mapping[str, Tensor]) -> tuple[Tensors, list[str | Tensor]]:
    """The outputs, and the graph's parameters: each an input's name, or a tensor that the trace put on the device."""
    xm.wait_device_ops()
    with tracing():
        # Clones share their source's buffer, and keep barriers and sharding marks off the caller's tensors.
        outputs = function({name: tensor.clone() for name, tensor in inputs.items()})
    names = {private.identity(tensor): name for name, tensor in inputs.items()}

    def parameters_for(outputs: Tensors) -> list[str | Tensor]:
        found = private.parameters_of(list(outputs.values()), list(inputs.values()))
        return [names.get(private.identity(tensor), tensor) for tensor in found]

    # XLA hands donated buffers to the outputs of their size in order, and two that cross are both copied twice.
    outputs = dict(sorted(outputs.items(), key=lambda entry: entry[0] in inputs))
    places = {name: place for place, name in enumerate(parameters_for(outputs)) if isinstance(name, str)}
    outputs = dict(sorted(outputs.items(), key=lambda entry: places.get(entry[0], -1 + (entry[0] in inputs) * 2**31)))
    return outputs, parameters_for(outputs)


class Graph:
    """An output named like an input replaces it: the input's buffer is donated, and must not be used again."""

    def __init__(self, function: Callable[[Tensors], Tensors], inputs: Mapping[str, Tensor]) -> None:
        outputs, self._parameters = trace(function, inputs)
        self._outputs = list(outputs)
        self._to_confirm = {name: private.sharding_of(inputs[name]) for name in outputs if name in inputs}
        self._key = private.compile_graph(list(outputs.values()), [inputs[name] for name in self._to_confirm])

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        parameters = [inputs[entry] if isinstance(entry, str) else entry for entry in self._parameters]
        outputs = dict(zip(self._outputs, private.run_graph(self._key, parameters), strict=True))
        # The program takes its buffers on trust, so state that came back laid out otherwise would be misread.
        while self._to_confirm:
            name, expected = self._to_confirm.popitem()
            if (found := private.sharding_of(outputs[name])) != expected:
                raise RunError(f"The compiler changed the sharding of {name} from {expected} to {found}.")
        return outputs
