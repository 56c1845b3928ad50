import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle, runs
from tests.support.children import train
from xlatune import UserError
from xlatune.backends.contract import Shard
from xlatune.checkpoint import format, retention
from xlatune.distributed.mesh import Mesh
from xlatune.export.export import export
from xlatune.utils import storage

# Written by version 1 and never to be written again: step 2 of 4 of the run in settings.json.
VERSION_1 = Path(__file__).with_name("version-1")


def test_a_checkpoint_of_version_1_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    export("run/checkpoint-2", "merged", merge=True, model_name_or_path="base")
    assert oracle.load("merged")(torch.tensor([[5, 6, 7]])).logits[0, -1, :8].tolist() == pytest.approx(
        expected["logits"], abs=1e-5
    )
    train(json.loads(Path("settings.json").read_text()))
    assert runs.column("run") == pytest.approx(expected["losses"], abs=1e-5)
    assert runs.facts("run")["sitting"] == 2


@pytest.mark.parametrize("seed", range(15))
def test_any_region_reads_back_from_any_sharding(tmp_path, seed):
    rng, folder = random.Random(seed), storage.locate(str(tmp_path))
    shape = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3)))
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    (writers, split), (readers, other) = (
        (Mesh(2, rng.randint(1, 5)), rng.choice([None, *range(len(shape))])) for _ in range(2)
    )
    regions = {
        device: writers.region(device, shape, split) for device in range(writers.size) if writers.saves(device, split)
    }
    listings = [
        format.write_shards(folder, "weights", device, [Shard("w", shape, region, whole[region])])
        for device, region in regions.items()
    ]
    format.write_index(folder, {"step": 1}, listings)

    checkpoint = format.Checkpoint(folder)
    assert checkpoint.fault() is None
    for device in range(readers.size):
        region = readers.region(device, shape, other)
        assert torch.equal(checkpoint["w"][region], whole[region])
    assert (
        sum(tensor.numel() for path in tmp_path.glob("*.safetensors") for tensor in load_file(path).values())
        == whole.numel()
    )


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    format.write_index(storage.locate(str(tmp_path)), {"version": format.VERSION + 1}, [])
    with pytest.raises(UserError, match="Upgrade xlatune"):
        format.Checkpoint(storage.locate(str(tmp_path)))


@pytest.mark.parametrize(
    ("limit", "best", "gone"),
    [(None, None, [2]), (None, 2, []), (2, None, [1, 2, 3]), (2, 1, [2, 3, 4]), (1, 5, [1, 2, 3, 4])],
)
def test_which_checkpoints_give_way(limit, best, gone):
    reasons = ["steps", "minutes", "stop", "minutes", "steps"]
    entries = [retention.Entry(1, step, str(step), reason) for step, reason in enumerate(reasons, 1)]
    assert sorted(map(int, retention.surplus(entries, limit, best))) == gone
