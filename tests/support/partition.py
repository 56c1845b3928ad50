"""A step as it is traced for a TPU, with its kernels, through XLA's SPMD partitioner. That much needs no libtpu."""

import datetime
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from tests.support.children import WARM

KAGGLES_LIBTPU = datetime.date(2025, 6, 1)  # its kernels are of the oldest form
_LATER_PASS = "algsimp"


def partitioned(words, graph=0):
    """For the words of `xlatune plan`: its report by arithmetic, and the text of one of its graphs on one chip."""
    with ProcessPoolExecutor(1, WARM) as pool:
        report, devices, proto = pool.submit(_traced, words, graph).result(timeout=900)
    with tempfile.TemporaryDirectory() as folder:
        compiling = WARM.Process(target=_compile, args=(devices, proto, folder))
        compiling.start()
        while compiling.is_alive() and not any(Path(folder).glob(f"*after_{_LATER_PASS}*")):
            compiling.join(0.2)
        compiling.kill()  # the rest of the CPU's compiler has no use for a TPU's kernels
        compiling.join()
        (dump,) = Path(folder).glob("*after_spmd-partitioning*" if devices > 1 else "*.before_optimizations.txt")
        return report, dump.read_text()


def _traced(words, graph):
    from xlatune import cli
    from xlatune.backends.xla.runtime import environment
    from xlatune.plan.target import Target

    os.environ.pop("USE_TORCH_XLA", None)
    devices, protos = Target.named(words[words.index("--tpu") + 1]).devices, []
    environment.prepare(None, devices)
    from xlatune.backends.xla.runtime import libtpu_build
    from xlatune.plan import compiler, planning

    with (
        patch.object(libtpu_build, "code_date", lambda: KAGGLES_LIBTPU),
        patch.object(compiler, "check_installed"),
        patch.object(compiler, "compile_module", lambda module, _: protos.append(module.proto) or _Accepted),
        patch.object(planning, "_from_compiler", lambda *_: {}),
        redirect_stdout(StringIO()) as printed,
    ):
        assert cli.main(words) == 0
    return json.loads(printed.getvalue()), devices, protos[graph]


class _Accepted:
    fits, peak = True, 0


def _compile(devices, proto, folder):
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder} --xla_dump_hlo_pass_re=spmd-partitioning|{_LATER_PASS}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    from xlatune.backends.xla.runtime.jax_private import compile_for, with_donors

    jax.config.update("jax_num_cpu_devices", devices)
    compile_for(with_donors(proto, [])[0], jax.devices())
