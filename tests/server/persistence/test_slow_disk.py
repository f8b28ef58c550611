"""What happens while a snapshot or a restore is under way. The disk stalls on a file's word."""

import socket

import httpx
import numpy as np
import pytest

from harness import contents, numbered, until, waiting
from replayhub import WaitTimeoutError

PRELUDE = """
    import os, time
    from replayhub_server.persistence import snapshots
    from replayhub_server.service.buffers import buffer_service
    from replayhub_server.service.buffers.jobs import snapshotter

    def stalling(function):
        def stalled(*arguments):
            while os.path.exists({stall!r}):
                time.sleep(0.005)
            return function(*arguments)
        return stalled

    snapshots.SnapshotWriter.write = stalling(snapshots.SnapshotWriter.write)
    snapshots.load = stalling(snapshots.load)
    buffer_service.MAX_UNWRITTEN_BYTES = 100_000
    snapshotter._JOURNAL_SLACK = 100_000
"""


@pytest.fixture
def stall(tmp_path):
    return tmp_path / "stall"


@pytest.fixture
def server(start_server, stall):
    return start_server(prelude=PRELUDE.format(stall=str(stall)))


def rows(start, stop):
    return {**numbered(start, stop), "padding": np.zeros((stop - start, 10_000), np.uint8)}


def saving(server, stall, background, call):
    stall.touch()
    pending = background(call)
    until(lambda: server.files("b", "*.snapshot.partial"))
    return pending


def test_writes_wait_for_a_disk_that_is_behind_and_samples_do_not(server, stall, background):
    buffer = server.client(timeout=2).create_buffer("b", capacity=20)
    buffer.extend(rows(0, 20))
    snapshot = saving(server, stall, background, buffer.snapshot)
    ids = buffer.extend(rows(20, 35))
    with pytest.raises(WaitTimeoutError, match=r"a snapshot is 14\d\.\d KiB behind"):
        buffer.extend(rows(35, 36), timeout=0.01)
    update = background(buffer.update, ids[:1], {"x": [-1]})
    waiting(buffer)
    assert len(buffer.sample(5, timeout=0)) == 5
    stall.unlink()
    assert update.result().applied == 1
    buffer.restore(snapshot.result())
    assert contents(buffer) == list(range(20))


def test_requests_wait_for_a_restore_and_see_none_of_it_half_done(server, stall, background):
    buffer = server.client().create_buffer("b", capacity=20)
    buffer.extend(numbered(0, 5))
    buffer.snapshot()
    buffer.clear()
    stall.touch()
    restore = background(buffer.restore)
    until(lambda: buffer.info().problems)
    with pytest.raises(WaitTimeoutError, match="is being restored"):
        buffer.sample(1, timeout=0)
    size = background(len, buffer)
    waiting(buffer)
    stall.unlink()
    restore.result()
    assert size.result() == 5


def test_a_clear_that_was_given_up_behind_a_snapshot_does_not_happen(server, stall, background):
    client = server.client()
    buffer = client.create_buffer("b", capacity=20)
    buffer.add({"x": 0})
    snapshot = saving(server, stall, background, buffer.snapshot)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/buffers/b/clear HTTP/1.1\r\nreplayhub-key: c:1\r\n\r\n")
        until(
            lambda: (
                "in a snapshot" in httpx.get(f"{server.url}/v1/channels/c", trust_env=False).text
            )
        )
    stall.unlink()
    snapshot.result()
    buffer.snapshot()
    assert contents(buffer) == [0]


def test_a_crash_while_switching_to_the_journal_is_no_damage(server, stall, background):
    buffer = server.client().create_buffer("b", capacity=20)
    buffer.add({"x": 0})
    hasty = server.client(timeout=0).buffer("b")
    switch = saving(server, stall, background, lambda: hasty.configure(durability="journal"))
    buffer.add({"x": 1})
    server.kill()
    assert switch.exception()
    stall.unlink()
    server.start()
    info = buffer.info()
    assert (info.size, info.config["durability"], info.problems) == (0, "snapshot", [])


def test_a_journal_that_outgrows_its_buffer_is_replaced_by_a_snapshot(server):
    buffer = server.client().create_buffer("b", capacity=2, durability="journal")
    for x in range(20):
        buffer.extend(rows(x, x + 1))
    assert until(lambda: buffer.info().last_snapshot).reason == "timer"
