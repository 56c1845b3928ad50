"""The stand-ins for operations that torch_xla lacks, against torch's own."""

import pytest
import torch

from xlatune.backends.xla.lowering import missing_ops


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 33])
@pytest.mark.parametrize("options", [{}, {"right": True}, {"side": "right"}])
def test_searchsorted_is_torchs(size, options):
    generator = torch.Generator().manual_seed(size)
    ordered = torch.randint(0, 12, (3, size), generator=generator).sort().values
    values = torch.randint(-2, 15, (3, 40), generator=generator)
    for among in (ordered, ordered[0]):
        assert missing_ops.searchsorted(among, values, **options).equal(torch.searchsorted(among, values, **options))


@pytest.mark.parametrize("arguments", [(1, 4, 2), (1, 9, 3), (-1, 2, 2), (0, 1, 1), (-2, 3, 4)])
def test_unfold_is_torchs(arguments):
    tensor = torch.arange(90.0).view(2, 9, 5)
    assert missing_ops.unfold(tensor, *arguments).equal(tensor.unfold(*arguments))


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 33])
@pytest.mark.parametrize("dim", [0, -1])
def test_cummax_is_torchs(size, dim):
    tensor = torch.randint(-9, 9, (size, size), generator=torch.Generator().manual_seed(size))
    assert all(map(torch.equal, missing_ops.cummax(tensor, dim), tensor.cummax(dim)))
