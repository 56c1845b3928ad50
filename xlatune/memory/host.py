"""What a run will take of host memory and disk, known before any weight is read."""

from upath import UPath

from xlatune.backends.contract import Backend
from xlatune.checkpoint import retention
from xlatune.memory.estimate import moment_bytes
from xlatune.model.blueprint import Blueprint
from xlatune.optim import Optimizer
from xlatune.utils import storage
from xlatune.utils.resources import check_disk, check_memory


def state_bytes(blueprint: Blueprint, optimizer: Optimizer) -> int:
    """The trained weights and their moments, which is also a checkpoint's size."""
    return sum(weight.nbytes + moment_bytes(weight, optimizer) for weight in blueprint.trained)


def experts_cure(blueprint: Blueprint) -> str:
    """To follow the other cures for too little disk or memory."""
    if not blueprint.adapts_experts:
        return ""
    own = sum(weight.nbytes for weight in blueprint.expert_weights if weight.trained)
    share = own / sum(weight.nbytes for weight in blueprint.trained)
    return f" The experts have {share:.0%} of the adapter's weights: lower lora_experts_r, or set it to 0."


def loading_bytes(blueprint: Blueprint) -> int:
    """Of host memory, in one process."""
    return 2 * max(weight.nbytes for weight in blueprint.weights)


def check_host_memory(blueprint: Blueprint, backend: Backend) -> None:
    needed = loading_bytes(blueprint) * backend.local_processes
    if backend.device_kind == "CPU":  # its devices' memory is the host's
        # A trained weight counts once more, for its gradient.
        held = state_bytes(blueprint, backend.optimizer) + sum(weight.nbytes for weight in blueprint.weights)
        needed += held * len(backend.devices) * backend.local_processes // backend.mesh.copy_size
    backend.process_group.each(lambda: check_memory(needed, experts_cure(blueprint)))


def check_output_disk(output: UPath, blueprint: Blueprint, backend: Backend, saves: int) -> None:
    """`saves` counts the checkpoints that the schedule still asks for."""
    if not storage.is_local(output):
        return
    config, weights = backend.config, sum(weight.nbytes for weight in blueprint.trained)
    # One more for a stop or a timed save, and one for the best.
    count = saves + bool(config.max_minutes or config.save_minutes) + config.load_best_model_at_end
    if config.save_total_limit:  # an old one goes only after the new one is whole
        most = max(config.save_total_limit, 1 + config.load_best_model_at_end) + 1
        count = min(count, max(1, most - len(retention.entries(output))))
    model = weights if blueprint.is_adapter else weights * blueprint.dtype.itemsize // 4
    needed = (count * state_bytes(blueprint, backend.optimizer) or weights) + model
    cure = "Set save_total_limit, save less often, or choose another output_dir." + experts_cure(blueprint)
    check_disk(output.path, needed, f"{count} checkpoint(s) and the result take", cure)
