"""The spellings of max_shard_size."""

import pytest

from xlatune import UserError
from xlatune.export.export import _bytes_in


def test_a_size_is_in_bytes_whatever_its_case():
    sizes = {"5gb": 5 * 10**9, "1.5 GB": 15 * 10**8, "500M": 5 * 10**8, "2GiB": 2**31, "2Gi": 2**31, "1000": 1000}
    assert {size: _bytes_in(size) for size in sizes} == sizes


@pytest.mark.parametrize("size", ["1,5GB", "-5GB", "5 bananas", ""])
def test_anything_else_is_refused(size):
    with pytest.raises(UserError, match="a size such as"):
        _bytes_in(size)
