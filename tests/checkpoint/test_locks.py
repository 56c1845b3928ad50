"""Where there is no flock, and two runs that start together."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from tests.support import servers, tiny
from xlatune import SFTConfig, UserError
from xlatune.checkpoint import lock
from xlatune.data.build import DataRequest, build_data
from xlatune.data.tokenize import ModelLimits
from xlatune.distributed.process_group import ProcessGroup
from xlatune.utils import storage


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request):
    with patch("fcntl.flock", side_effect=OSError(request.param, "no locks")), patch.object(lock, "LEASE_SECONDS", 1.5):
        yield


@pytest.mark.parametrize("left", [b"4242\nanother-host\n", b'{"owner": "another-host/1"}'])
def test_without_flock_a_killed_run_lets_its_successor_in_and_a_live_one_does_not(no_flock, tmp_path, left):
    output = storage.locate(str(tmp_path))
    (tmp_path / ".lock").write_bytes(left)
    with lock.claimed(output, ProcessGroup()) as claim:
        with pytest.raises(UserError, match="Another run is using"), lock.claimed(output, ProcessGroup()):
            pass
        claim.confirm()
    assert list(tmp_path.iterdir()) == []


def test_a_lease_never_looks_free_while_it_is_renewed(tmp_path):
    lease, seen = lock.Lease(storage.locate(str(tmp_path / ".lock"))), set()
    with patch.object(lock, "LEASE_SECONDS", 0.003):
        assert lease.acquire()
        while len(seen) < 300:
            seen.add((tmp_path / ".lock").read_bytes())
        lease.release()
    assert all(b"owner" in text for text in seen)


def test_without_flock_the_token_cache_never_waits(no_flock, chat_files, tmp_path, monkeypatch):
    monkeypatch.setenv("XLATUNE_CACHE", str(tmp_path))
    config = SFTConfig("unused", dataset_name=chat_files["many"][0])

    def read(words):
        return build_data(DataRequest(config, words, ModelLimits(None, None, 384), 1)).train.fingerprint

    with ThreadPoolExecutor(3) as threads:
        prints = set(threads.map(read, [tiny.tokenizer() for _ in range(3)]))
    next(tmp_path.glob("tokens/*.lock")).write_text("4242\nanother-host\n")
    assert prints == {read(tiny.tokenizer())}
    assert len([path for path in tmp_path.glob("tokens/*") if path.is_dir()]) == 1


@pytest.mark.slow(but=["None"])
@pytest.mark.parametrize("left", [None, b'{"owner": "gone"}'])
def test_of_two_that_start_together_on_s3_one_gets_the_lease(tmp_path, left):
    """Both read the lease before either writes, and the second writes only after the first has checked its own."""
    together, read, create = threading.Barrier(2), lock.Lease._read, lock.Lease._write

    def start(delay):
        lease = lock.Lease(storage.locate(f"{bucket}/run/.lock"))
        lease._read = lambda: (read(lease), looks or looks.append(together.wait()))[0]
        lease._write = lambda: (time.sleep(delay), create(lease))
        looks = []
        return lease if lease.acquire() else None

    with servers.conditional_s3(tmp_path) as bucket, patch.object(lock, "LEASE_SECONDS", 3.0):
        if left:
            storage.locate(f"{bucket}/run/.lock").write_bytes(left)
        with ThreadPoolExecutor(2) as threads:
            holders = list(filter(None, threads.map(start, [0.2, 0.8])))
        for lease in holders:
            lease.release()
    assert len(holders) == 1
