"""Every patch to jax and every use of its private names, each with its reason. A test fails when one moves."""

import datetime
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from xlatune.utils.patching import patched


@contextmanager
def lowering_for_libtpu_of(date: datetime.date) -> Iterator[None]:
    """Make Pallas write kernels that a libtpu of that date can read.

    jax picks its Mosaic version by asking its own backend how old it is. Ours is held to the CPU,
    so jax would take the newest version off a TPU, and the oldest on one.
    """
    from jax._src import cloud_tpu_init, tpu_custom_call
    from jax._src.pallas.mosaic import lowering  # noqa: F401

    def older_than(year: int, month: int, day: int, *_: Any) -> bool:
        return date < datetime.date(year, month, day)

    original = cloud_tpu_init.is_cloud_tpu_older_than
    with ExitStack() as patches:
        if older_than(2025, 7, 27):  # jax 0.7 goes back only to version 7 by itself; Kaggle's libtpu reads 4
            patches.enter_context(patched(tpu_custom_call, "get_ir_version", lambda context: 4))
        for name, module in list(sys.modules.items()):
            if name.startswith("jax.") and vars(module).get("is_cloud_tpu_older_than") is original:
                patches.enter_context(patched(module, "is_cloud_tpu_older_than", older_than))
        yield


def all_manual(module: Any) -> bytes:
    """A StableHLO module as HLO, with each operation marked as one device's own work.

    Left to find that out, XLA's sharding propagation aborts the process on a scatter into a constant.
    """
    from jax._src.lib import _jax
    from jax._src.lib.mlir import ir

    def mark(operation: Any) -> Any:
        # A loop's mark would not cover the values that it captures. Those of its body lead to the right one.
        if len(operation.results) and operation.name not in ("stablehlo.while", "stablehlo.case", "stablehlo.if"):
            operation.attributes["mhlo.sharding"] = ir.StringAttr.get("{manual}")
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(mark)
        text = module.operation.get_asm()
    return _jax.mlir.mlir_module_to_xla_computation(text, False, False).as_serialized_hlo_module_proto()


def with_donors(proto: bytes, donated: Sequence[int]) -> tuple[str, Any]:
    """An HLO module as StableHLO, which jax's client takes, and as HLO again. The way there drops donated buffers."""
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax
    from jax._src.lib.mlir import ir

    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(proto))
        main = ir.SymbolTable(module.operation)["main"]
        given = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [()] * len(main.arguments)
        attributes = [{entry.name: entry.attr for entry in entries} for entries in given]
        for number in donated:
            attributes[number]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entries) for entries in attributes])
        text = module.operation.get_asm()
    return text, _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)


def compile_for(program: str, devices: Sequence[Any]) -> Any:
    """With the options that torch_xla sets. jax's public way compiles only what jax has traced."""
    import numpy as np
    from jax._src.compiler import get_compile_options
    from jax._src.lib import _jax

    client = devices[0].client
    options = get_compile_options(1, len(devices), np.array([devices]), backend=client)
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = False
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    method = client.compile_and_load if client.platform == "cpu" else client.compile
    return method(program.encode(), _jax.DeviceList(tuple(devices)), options)
