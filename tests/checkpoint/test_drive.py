"""A folder stands in for Colab's mount of Google Drive, which tells in an extended attribute what it has uploaded."""

import os
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.children import train
from xlatune.checkpoint import retention
from xlatune.utils import storage

ID = "user.drive.id"


@pytest.fixture
def mount(tmp_path):
    try:
        os.setxattr(tmp_path, ID, b"root")
    except OSError:
        pytest.skip("needs a file system with extended attributes")
    return tmp_path


def test_what_goes_to_the_trash_takes_no_room(mount, settings):
    """An open file outlives its removal, as one in the Trash does."""
    given = settings(backend="cpu", output_dir=str(mount / "run"), save_steps=1, save_total_limit=1)
    discard, trash = retention.discard, []

    def trashing(folder):
        trash.extend(os.open(file, os.O_RDONLY) for file in Path(folder).glob("*.safetensors"))
        discard(folder)

    with patch.object(retention, "discard", trashing):
        train(given)
    assert len(trash) >= 2 and {os.fstat(file).st_size for file in trash} == {0}
    assert all(file.stat().st_size for file in (mount / "run/checkpoint-3").glob("*.safetensors"))


def test_only_files_that_go_are_emptied(mount, tmp_path_factory):
    kept, elsewhere = mount / "kept", tmp_path_factory.mktemp("disk") / "file"
    for file in (kept, elsewhere):
        file.write_text("text")
    (mount / "old").mkdir()
    (mount / "old/soft").symlink_to(kept)
    (mount / "old/hard").hardlink_to(kept)
    with elsewhere.open() as reader:
        storage.remove(storage.locate(str(mount / "old")))
        storage.remove(storage.locate(str(elsewhere)))
        assert (kept.read_text(), reader.read(), (mount / "old").exists()) == ("text", "text", False)


def test_the_last_checkpoint_that_arrived_is_kept_and_the_run_waits_for_the_rest(mount, settings, capsys):
    output, commit, uploaded = mount / "run", retention.commit, threading.Event()

    def upload():
        uploaded.set()
        for file in output.rglob("*"):
            os.setxattr(file, ID, b"1AbC")

    def publishing(draft, final):
        for file in Path(draft).iterdir():
            os.setxattr(file, ID, b"1AbC" if final.name == "checkpoint-1" else b"local-7")
        commit(draft, final)

    with (
        patch.object(retention, "commit", publishing),
        patch("xlatune.training.output_folder.time", wraps=time) as clock,
    ):
        clock.sleep = lambda _: upload()
        train(settings(backend="cpu", output_dir=str(output), save_steps=1, save_total_limit=1))
    assert sorted(path.name for path in output.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    assert "A lost runtime would go back to checkpoint-1" in capsys.readouterr().err
    assert uploaded.is_set()
