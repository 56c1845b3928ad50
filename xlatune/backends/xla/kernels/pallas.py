"""Lower a jax function that holds Pallas kernels to a computation that a torch_xla graph can call."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import torch_xla.core.xla_builder as xb

from xlatune.backends.xla.runtime import libtpu_build
from xlatune.patches import jax_private

jax.config.update("jax_platforms", "cpu")  # the variable comes too late if a notebook has imported jax

LANES = 128


def lowered(
    function: Callable[..., Any], inputs: Sequence[Any], interpret: bool, is_manual: bool = False
) -> tuple[Any, list[Any]]:
    """The computation, and the shapes of its tuple of outputs. The first input's type sets the matmuls' precision."""
    target = nullcontext() if interpret else jax_private.lowering_for_libtpu_of(libtpu_build.code_date())
    with target, jax.default_matmul_precision("highest" if inputs[0].dtype == "float32" else "default"):
        traced = jax.jit(function, keep_unused=True).trace(*inputs)
        program: Any = traced.lower(lowering_platforms=("cpu" if interpret else "tpu",))
    if is_manual:
        module = jax_private.all_manual(program.compiler_ir("stablehlo"))
    else:
        module = program.compiler_ir("hlo").as_serialized_hlo_module_proto()
    outputs = [jax.ShapeDtypeStruct(info.shape, info.dtype) for info in program.out_info]
    return xb.computation_from_module_proto(function.__name__, module), outputs
