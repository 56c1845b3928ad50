"""Choose the attention kernel for XLA."""

from xlatune.backends.contract import Job
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.blocked import Blocked
from xlatune.backends.xla.spmd.sharding import HEADS, Sharding
from xlatune.errors import UserError, first_line
from xlatune.model import kernel_check
from xlatune.model.attention import Kernel
from xlatune.utils.console import say, warn


def choose_kernel(asked: str, tpu: Tpu | None, job: Job, sharding: Sharding, run: kernel_check.Runner) -> str:
    blueprint = job.blueprint
    if blueprint.why_unpacked:
        return "model"
    if asked == "plain" or (asked == "auto" and not tpu):
        say("Attention: plain" + (", as asked." if asked == "plain" else ", since the splash kernel needs a TPU."))
        return "plain"
    try:
        from xlatune.backends.xla.kernels.splash import LARGEST_BLOCK, Splash
    except (ImportError, RuntimeError) as error:
        warn(f"The splash kernel needs jax ({first_line(error)}). Using plain attention, which takes more memory.")
        return "plain"
    length = min(job.train_shape.length, 2 * LARGEST_BLOCK)
    # The probe's longest example is 70% of its sequence. Saying so probes the windowed mask too.
    kernel = Splash(sharding, length * 3 // 4 + 1, tpu)
    is_trusted = kernel_check.trusted("splash", kernel, blueprint.capabilities.heads, blueprint.dtype, length, run)
    return "splash" if is_trusted else "plain"


def make_kernel(name: str, tpu: Tpu | None, job: Job, sharding: Sharding) -> Kernel:
    ways = sharding.mesh.count(HEADS[1])
    if heads := next((heads.queries for heads in job.blueprint.capabilities.heads if heads.queries % ways), None):
        raise UserError(f"context × tensor is {ways}, which does not divide the model's {heads} attention heads.")
    if name != "splash":
        return Blocked(job.longest_example)
    from xlatune.backends.xla.kernels.splash import Splash

    return Splash(sharding, job.longest_example, tpu)
