"""Full and read-only disks, object stores, and two runs in one folder."""

import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import runs
from tests.support.children import train, train_until
from tests.support.servers import object_store
from xlatune import RunError, UserError
from xlatune.checkpoint import lock, retention
from xlatune.distributed.process_group import ProcessGroup
from xlatune.export.export import export
from xlatune.utils import storage


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_foreseen_or_named_and_loses_no_checkpoint(cpu, settings, small_disk):
    given = settings(backend="cpu", output_dir=str(small_disk / "run"), max_steps=4, save_steps=1)  # 4 MiB each
    with pytest.raises(UserError, match=r"4 checkpoint\(s\) and the result take 17\.\d MiB.*save_total_limit"):
        train(given)
    with patch("xlatune.memory.host.check_disk"), pytest.raises(RunError, match="No space left.*disk is full"):
        train(given)
    assert [path.name for path in sorted((small_disk / "run").glob("*checkpoint*"))] == ["checkpoint-1", "checkpoint-2"]
    subprocess.run(["mount", "-o", "remount,size=30m", small_disk], check=True)
    assert runs.column(train(given).output_dir) == runs.column(cpu(1).train(settings(max_steps=4)))


def test_a_read_only_folder_is_refused_before_training(settings, small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(UserError, match="Cannot write to .*Read-only file system"):
        train(settings(backend="cpu", output_dir=str(small_disk / "run")))


def test_two_runs_cannot_share_a_folder(settings, tmp_path):
    with (
        lock.claimed(storage.locate(str(tmp_path)), ProcessGroup()),
        pytest.raises(UserError, match="Another run is using"),
    ):
        train(settings(backend="cpu", output_dir=str(tmp_path)))


def test_a_save_that_does_not_read_back_deletes_nothing(settings):
    given = settings(backend="cpu", max_steps=4, save_steps=1, save_total_limit=1)
    blocks = storage.blocks

    def lossy(path):
        return [b""] if "checkpoint-2" in path.path else blocks(path)

    with patch.object(storage, "blocks", lossy), pytest.raises(RunError, match="does not read back"):
        train(given)
    assert [path.name for path in Path(given["output_dir"]).glob("*checkpoint*")] == ["checkpoint-1"]


def test_without_room_for_a_copy_the_save_is_streamed(cpu, settings, capsys):
    with patch("xlatune.checkpoint.saver.free_memory", return_value=0):
        output = train(settings(backend="cpu")).output_dir
    assert "training paused" in capsys.readouterr().err
    assert (
        Path(output, "model.safetensors").read_bytes()
        == Path(cpu(1).train(settings()), "model.safetensors").read_bytes()
    )


@pytest.fixture(scope="module", params=["gs", "s3"])
def bucket(request, tmp_path_factory):
    with object_store(request.param, tmp_path_factory.mktemp("store")) as url, patch.object(lock, "LEASE_SECONDS", 2.0):
        yield url


@pytest.mark.slow(but=["gs"])
def test_data_checkpoints_and_output_in_an_object_store(cpu, settings, chat_files, bucket, tmp_path):
    shared = {"backend": "cpu", "use_peft": True, "max_steps": 6, "save_steps": 2, "save_total_limit": 2}
    storage.locate(f"{bucket}/data/train.jsonl").write_bytes(Path(chat_files["many"][0]).read_bytes())
    given = settings(dataset_name=f"{bucket}/data/*.jsonl", output_dir=f"{bucket}/run", **shared)
    output = storage.locate(train_until(given, 3))
    # What a kill leaves: an upload with no index, and a lease that nobody renews.
    (output / "checkpoint-5/weights-00000-00000.safetensors").write_bytes(b"half")
    (output / ".lock").write_bytes(b'{"owner": "gone"}')
    train(given | {"dataset_name": f"{bucket}/data"})

    unbroken = Path(cpu(1).train(settings(**shared)))
    assert (output / "adapter_model.safetensors").read_bytes() == (unbroken / "adapter_model.safetensors").read_bytes()
    assert (output / "metrics.jsonl").read_text().count("\n") == 6
    assert [entry.name for entry in retention.entries(output)] == ["checkpoint-4", "checkpoint-6"]
    assert not (output / "checkpoint-5/weights-00000-00000.safetensors").exists()
    export(f"{bucket}/run/checkpoint-6", str(tmp_path))
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (
        unbroken / "adapter_model.safetensors"
    ).read_bytes()


def test_a_lease_keeps_a_second_run_out_and_a_displaced_one_from_writing(bucket):
    output = storage.locate(f"{bucket}/leased")
    with lock.claimed(output, ProcessGroup()) as claim:
        with pytest.raises(UserError, match="Another run is using"), lock.claimed(output, ProcessGroup()):
            pass
        claim.confirm()
        with (
            patch.object(lock.Lease, "_read", return_value=b'{"owner": "another"}'),
            pytest.raises(RunError, match="took over"),
        ):
            claim.confirm()
