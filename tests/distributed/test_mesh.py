import math
import random

import pytest
import torch

from xlatune import UserError
from xlatune.distributed.mesh import AXES, Mesh, fit_mesh


@pytest.mark.parametrize("seed", range(40))
def test_hosts_save_each_value_once_and_feed_each_sequence_once(seed):
    rng = random.Random(seed)
    mesh = Mesh(*(rng.choice([1, 2, 3]) for _ in AXES))
    shape = tuple(rng.randint(1, 20) for _ in range(rng.randint(1, 3)))
    split = {}
    for axis in rng.sample(AXES, rng.randint(0, 4)):
        dim = rng.randrange(len(shape))
        split[dim] = (*split.get(dim, ()), axis)
    saved, held = torch.zeros(shape), torch.zeros(shape)
    for device in range(mesh.size):
        held[mesh.region(device, shape, split)] += 1
        saved[mesh.region(device, shape, split)] += mesh.saves(device, split)
    assert saved.eq(1).all()
    assert held.eq(mesh.size / math.prod(getattr(mesh, axis) for axes in split.values() for axis in axes)).all()
    leaders = range(0, mesh.size, mesh.context * mesh.tensor)
    fed = [row for device in leaders for row in mesh.sequences(device, 3)]
    assert fed == list(range(3 * mesh.data * mesh.fsdp * mesh.expert))
    assert all(mesh.sequences(device + leaders.step - 1, 3) == mesh.sequences(device, 3) for device in leaders)


@pytest.mark.parametrize(
    ("text", "mesh"),
    [(None, (1, 8)), ("data=2", (2, 4)), ("fsdp=2", (4, 2)), ("tensor=2", (1, 4, 1, 2)), ("fsdp=4, data=2", (2, 4))],
)
def test_the_axis_left_out_takes_the_remaining_devices(text, mesh):
    assert fit_mesh(text, 8) == Mesh(*mesh)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fsdp=3", "multiply to 8"),
        ("fspd=8", "Did you mean fsdp"),
        ("fsdp=0", "1 or more"),
        ("data=2,data=4", "one size"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        fit_mesh(text, 8)
