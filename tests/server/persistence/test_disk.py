"""A disk that is full, or takes no writes."""

import contextlib
import os
import subprocess

import numpy as np
import psutil
import pytest

from harness import contents, numbered
from replayhub import StorageError


def rows(start, stop):
    return {**numbered(start, stop), "padding": np.ones((stop - start, 10_000), np.uint8)}


@contextlib.contextmanager
def full_disk(server):
    """Writes past 100 kB of a file stop short and then fail, as on a disk that fills."""
    if not hasattr(psutil.Process, "rlimit"):
        pytest.skip("needs Linux's prlimit")
    process = psutil.Process(server.process.pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (100_000, before[1]))
    yield
    with contextlib.suppress(psutil.NoSuchProcess):
        process.rlimit(psutil.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(*folders):
    # Permissions do not stop root.
    lock, unlock = (["chattr", "+i"], ["chattr", "-i"])
    if os.geteuid():
        lock, unlock = (["chmod", "a-w"], ["chmod", "u+w"])
    try:
        subprocess.run([*lock, *folders], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this file system cannot make a folder read-only for root")
    try:
        yield
    finally:
        subprocess.run([*unlock, *folders], check=True)


def test_on_a_full_disk_the_last_good_snapshot_stays_and_sampling_goes_on(server):
    buffer = server.client().create_buffer("b", capacity=100)
    buffer.extend(rows(0, 3))
    good = buffer.snapshot()
    buffer.extend(rows(3, 50))
    with full_disk(server):
        with pytest.raises(StorageError, match="cannot write a snapshot of buffer 'b'"):
            buffer.snapshot()
        assert len(buffer.sample(5)) == 5
        assert "the last snapshot failed" in buffer.info().problems[0]
        assert (buffer.snapshots(), server.files("b", "*.partial")) == ([good], [])
        assert server.stop() == 1
    server.start()
    assert contents(buffer) == [0, 1, 2]


def test_a_change_that_the_journal_cannot_take_is_refused_whole_and_can_be_retried(server):
    buffer = server.client().create_buffer("b", capacity=100, durability="journal")
    buffer.extend(rows(0, 5))
    writer = buffer.writer()
    with full_disk(server):
        with pytest.raises(StorageError, match="cannot write the journal of buffer 'b'"):
            buffer.extend(rows(50, 70))
        buffer.extend(rows(5, 6))
        writer.extend(rows(6, 20))
        with pytest.raises(StorageError, match="the writer holds 14 items"):
            writer.flush()
        assert set(buffer.sample(200)["x"]) == set(range(6))
        batches = buffer.batches(6, replace=False)
        for _ in range(5):
            batches.update(next(batches).ids, rows(90, 96))
        with pytest.raises(StorageError, match="cannot write the journal"):
            batches.close()
    writer.close()
    server.crash()
    assert (contents(buffer), buffer.info().problems) == (list(range(20)), [])


def test_on_a_read_only_disk_nothing_is_half_done(server):
    client = server.client()
    buffer = client.create_buffer("b", capacity=100)
    buffer.extend(numbered(0, 3))
    good = buffer.snapshot()
    buffer.add({"x": 3})
    with read_only(server.data_dir / "buffers", server.files("b")[0].parent):
        for call in (
            buffer.snapshot,
            buffer.restore,
            lambda: buffer.configure(min_size=50),
            lambda: buffer.configure(durability="journal"),
            lambda: client.create_buffer("other", capacity=1),
            lambda: client.delete_buffer("b"),
        ):
            with pytest.raises(StorageError, match="cannot"):
                call()
        buffer.add({"x": 4})
        assert set(buffer.sample(200, timeout=0)["x"]) == set(range(5))
    assert ([info.name for info in client.buffers()], buffer.snapshots()) == (["b"], [good])
    buffer.snapshot()
    assert buffer.info().problems == []
