"""What the fork server imports, so that no child has to. Nothing here may start a runtime."""

import gc
from contextlib import suppress
from importlib import import_module

MODULES = [
    "xlatune.training.run",
    "gpu_backend.backend",
    "transformers.models.llama.modeling_llama",
    "peft.tuners.lora.bnb",
    "jax.experimental.pallas.ops.tpu.splash_attention",
    "torchax",  # torch_xla tries it. Without flax it fails, but only after its slow part
    "tests.support.commands",
    "tests.support.oracle",
    "tests.support.runs",
]

gc.disable()
for module in MODULES:
    with suppress(ImportError):
        import_module(module)
gc.freeze()  # a run ends with a collection, which would visit all of this and so copy every page of it
gc.enable()
