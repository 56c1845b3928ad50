"""XLA's own count of a module's work on one of its devices."""

from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest

from tests.support.children import WARM

HAS_LIBTPU = find_spec("libtpu") is not None
needs_libtpu = pytest.mark.skipif(not HAS_LIBTPU, reason="needs libtpu, the TPU's compiler")


def flops_of(modules):
    """For pairs of a device count and an HLO proto. In a child process, since jax fixes its devices once."""
    with ProcessPoolExecutor(1, WARM) as pool:
        return pool.submit(_count, modules).result(timeout=900)


def _count(modules):
    import os

    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    import jax

    from xlatune.patches.jax_private import compile_for, with_donors

    jax.config.update("jax_num_cpu_devices", max(devices for devices, _ in modules))
    programs = (compile_for(with_donors(proto, [])[0], jax.devices()[:devices]) for devices, proto in modules)
    return [program.cost_analysis()["flops"] for program in programs]
