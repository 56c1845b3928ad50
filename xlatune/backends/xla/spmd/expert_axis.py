"""How many devices share a mixture's experts by keeping them in place."""

import math
from dataclasses import replace

from xlatune.config import RunConfig
from xlatune.distributed.mesh import Mesh, parse_mesh
from xlatune.errors import UserError
from xlatune.model.meta_model import MetaModel

# Of the other devices' tokens in a layer: hidden states and results, then both their gradients and the former again.
_TOKEN_TRANSFERS = 5


def with_expert_axis(mesh: Mesh, config: RunConfig, meta_model: MetaModel) -> Mesh:
    """Unless the settings say, as many of `fsdp` as can move fewer bytes of tokens than it would of weights."""
    mixtures, asked = meta_model.capabilities.mixtures, parse_mesh(config.mesh)
    count = math.gcd(*(mixture.experts for mixture in mixtures))
    if mesh.expert > 1 and not mixtures:
        raise UserError("This model has no experts that xlatune can keep in place. Remove expert from mesh.")
    if count % mesh.expert:
        raise UserError(f"expert is {mesh.expert} in mesh, which does not divide a layer's {count} experts.")
    if not mixtures or asked.keys() & {"fsdp", "expert"} or config.sorts_all_tokens:
        return mesh
    size, tokens = meta_model.dtype.itemsize, config.per_device_train_batch_size * config.sequence_length
    moved = _TOKEN_TRANSFERS * tokens * sum(m.hidden for m in mixtures) * size / (mesh.context * mesh.tensor)
    # A weight is gathered for each pass, and a trained one's gradient goes back.
    gathered = sum(3 * w.nbytes * size // 4 if w.trained else 2 * w.nbytes for w in meta_model.expert_weights)
    ways = max(
        ways
        for ways in range(1, mesh.fsdp + 1)
        if math.gcd(count, mesh.fsdp) % ways == 0 and (ways - 1) * moved <= gathered * (1 - 1 / mesh.copy_size)
    )
    return replace(mesh, fsdp=mesh.fsdp // ways, expert=ways)
