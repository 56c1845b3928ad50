"""Splash attention leaves out the blocks between packed examples."""

import json
from unittest.mock import patch

import numpy as np
import pytest

from tests.backends.xla import inside
from tests.support import tiny
from tests.support.commands import Command
from xlatune.backends.xla.kernels import blocks
from xlatune.backends.xla.kernels.blocks import block_size, computed_blocks

# In five blocks of 128: edges inside blocks and between them, an example over three, and a block of padding.
LAYOUTS = [[640], [128, 128, 300, 84], [100, 170, 3, 200], [1, 255, 129, 255]]


@pytest.mark.parametrize("seed", range(20))
def test_a_block_is_computed_if_and_only_if_one_of_its_queries_sees_one_of_its_keys(seed):
    rng = np.random.RandomState(seed)
    segments = 1 + (rng.rand(1 + seed % 3, 64) < rng.choice([0.02, 0.1, 0.4])).cumsum(1)
    segments[0, rng.randint(1, 65) :] = 0
    has_vision = (segments[:, :, None] == segments[:, None]) & (segments[:, None] > 0) & np.tri(64, dtype=bool)
    expected = (has_vision | np.eye(64, dtype=bool)).reshape(-1, 8, 8, 8, 8).any((0, 2, 4))
    assert (computed_blocks(segments, 8) == expected).all()


@pytest.mark.parametrize("seed", range(10))
def test_after_the_diagonal_a_block_is_computed_if_and_only_if_an_image_reaches_it(seed):
    ahead = np.random.RandomState(seed).choice([0] * 40 + [3, 9, 20], (2, 64))
    has_vision = (np.arange(64) <= (np.arange(64) + ahead)[..., None]).reshape(-1, 8, 8, 8, 8).any((0, 2, 4))
    assert (computed_blocks(np.ones((2, 64), int), 8, ahead) == has_vision).all()


def test_an_images_tokens_see_each_other_across_blocks(xla, settings):
    assert xla(1).call(in_small_blocks, inside.splash_around_images, xla(1).settings(settings())) < 1e-4


def test_a_long_sequence_is_padded_to_large_blocks():
    assert [block_size(length) for length in (100, 272, 640, 2176, 3200)] == [128, 384, 384, 512, 512]
    assert all(block_size(length + -length % block_size(length)) == block_size(length) for length in range(1, 9000))


def in_small_blocks(function, *arguments):
    with patch.object(blocks, "LARGEST_BLOCK", 128):
        return function(*arguments)


@pytest.mark.slow(but=["None-False"])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (200, True)])
def test_one_graph_is_right_for_any_packing_and_never_reads_a_skipped_block(xla, settings, window, has_sinks):
    """A block that is computed and then masked would still pass a NaN on."""
    errors, is_finite = xla(1).call(
        in_small_blocks, inside.splash_on, xla(1).settings(settings()), LAYOUTS, window, has_sinks
    )
    assert max(errors) < 1e-4
    assert is_finite == [False, True, False, True]


def test_a_plan_counts_the_blocks_of_its_data(tmp_path):
    """One sequence has all 10 blocks, and the other the diagonal's 4."""
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.tokenised([2048, 512, 512, 512, 512]))
    given = {"model_name_or_path": tiny.model(tmp_path / "m", max_position_embeddings=2048), "dataset_name": data}
    given |= {"max_length": 2048, "per_device_train_batch_size": 1, "tpu": "v5e-1", "compile": False, "json": True}
    command = Command(given, ("xlatune", "plan"))
    assert command.finish() == 0, command.output
    assert json.loads(command.output.splitlines()[-1])["attention_block_share"] == (10 + 4) / 20
