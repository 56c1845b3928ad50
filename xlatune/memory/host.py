"""What a run will take of host memory and disk, known before any weight is read."""

from upath import UPath

from xlatune.backends.contract import Backend
from xlatune.checkpoint import retention
from xlatune.config import RunConfig
from xlatune.memory.estimate import moment_bytes
from xlatune.model.meta_model import MetaModel
from xlatune.optim import Optimizer, make_optimizer
from xlatune.utils import storage
from xlatune.utils.resources import check_disk, check_memory


def state_bytes(meta_model: MetaModel, optimizer: Optimizer) -> int:
    """The trained weights and their moments, which is also a checkpoint's size."""
    return sum(weight.nbytes + moment_bytes(weight, optimizer) for weight in meta_model.trained)


def experts_remedy(meta_model: MetaModel) -> str:
    """To follow the other remedies for too little disk or memory."""
    if not meta_model.adapts_experts:
        return ""
    own = sum(weight.nbytes for weight in meta_model.expert_weights if weight.trained)
    share = own / sum(weight.nbytes for weight in meta_model.trained)
    return f" The experts have {share:.0%} of the adapter's weights: lower lora_experts_r, or set it to 0."


def loading_bytes(meta_model: MetaModel) -> int:
    """Of host memory, in one process."""
    return 2 * max(weight.nbytes for weight in meta_model.weights)


def check_host_memory(meta_model: MetaModel, backend: Backend, config: RunConfig) -> None:
    needed = loading_bytes(meta_model) * backend.local_processes
    if backend.device_kind == "CPU":  # its devices' memory is the host's
        # A trained weight counts once more, for its gradient.
        held = state_bytes(meta_model, make_optimizer(config)) + sum(weight.nbytes for weight in meta_model.weights)
        needed += held * len(backend.devices) * backend.local_processes // backend.mesh.copy_size
    backend.process_group.each(lambda: check_memory(needed, experts_remedy(meta_model)))


def check_output_disk(output: UPath, meta_model: MetaModel, config: RunConfig, saves: int) -> int:
    """`saves` counts the checkpoints that the schedule still asks for. Returns the bytes that it counts on."""
    if not storage.is_local(output):
        return 0
    weights = sum(weight.nbytes for weight in meta_model.trained)
    # One more for a stop or a timed save, and one for the best.
    keeps_best = config.load_best_model_at_end or config.save_strategy == "best"
    count = saves + bool(config.max_minutes or config.save_minutes) + keeps_best
    if config.save_total_limit:  # an old one goes only after the new one is whole
        most = max(config.save_total_limit, 1 + keeps_best) + 1
        count = min(count, max(1, most - len(retention.entries(output))))
    model = weights if meta_model.is_adapter else weights * meta_model.dtype.itemsize // 4
    needed = (count * state_bytes(meta_model, make_optimizer(config)) or weights) + model
    remedy = "Set save_total_limit, save less often, or choose another output_dir." + experts_remedy(meta_model)
    check_disk(output.path, needed, f"{count} checkpoint(s) and the result take", remedy)
    return needed
