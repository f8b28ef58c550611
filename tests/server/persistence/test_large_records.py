"""Large changes are journaled from a thread, and take no second copy."""

import os
import threading
import tracemalloc

import msgspec
import numpy as np
import pytest

from harness import contents, until
from replayhub import StorageError
from replayhub_server.core.change import Change, Counters
from replayhub_server.core.idempotency import CachedReply, Revision
from replayhub_server.persistence import changes, journal
from replayhub_server.persistence.records import record_head, record_pieces


def change_of(count):
    slots = np.arange(count)
    rows = {("x",): np.arange(4 * count).reshape(count, 4), ("y", 0): np.ones(count, np.uint8)}
    return Change(Counters(), slots, slots + 1, slots / 2, {"times_sampled": slots}, rows)


def revisions(*paths):
    found = []
    for path in paths:
        with path.open("rb") as file:
            found += [msgspec.msgpack.decode(one)["mark"][1] for one in journal.FORMAT.read(file)]
    return found


@pytest.mark.parametrize("count", [0, 2047, 2048, 8192, 100_000])
def test_a_record_in_pieces_has_the_same_bytes(count):
    stored = changes.to_stored(change_of(count))
    payload = msgspec.msgpack.encode(stored)
    assert b"".join(record_pieces(stored)) == record_head(payload) + payload


@pytest.mark.parametrize("large", ["rows", "removed", "reply"])
def test_a_large_record_is_not_copied(tmp_path, large):
    change = change_of(200_000 if large == "rows" else 0)
    change.removed = np.arange(500_000) if large == "removed" else None
    reply = CachedReply("channel", 1, "sample", bytes(4_000_000 if large == "reply" else 0))
    log = journal.Journal("b")
    log.rotate(tmp_path / "1")
    tracemalloc.start()
    try:
        log.append(Revision(1, 1), change, reply)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    log.rotate(None)
    log.sync()
    assert peak < 200_000
    assert log.appended == (tmp_path / "1").stat().st_size > 4_000_000
    assert revisions(tmp_path / "1") == [1]


def test_a_record_that_fails_between_its_pieces_is_taken_back(tmp_path, monkeypatch):
    log, write = journal.Journal("b"), os.write

    def until_full(descriptor, data):
        if os.fstat(descriptor).st_size > 1_000_000:
            raise OSError(28, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", until_full)
    log.rotate(tmp_path / "1")
    log.append(Revision(1, 1), change_of(1), None)
    with pytest.raises(StorageError, match="No space"):
        log.append(Revision(1, 2), change_of(100_000), None)
    log.append(Revision(1, 2), change_of(1), None)
    log.rotate(None)
    log.sync()
    assert revisions(tmp_path / "1") == [1, 2]


def test_a_segment_is_not_closed_under_a_record(tmp_path, monkeypatch, background):
    log, write = journal.Journal("b"), os.write
    begun, go_on = threading.Event(), threading.Event()

    def slowly(descriptor, data):
        begun.set()
        go_on.wait()
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", slowly)
    log.rotate(tmp_path / "1")
    appending = background(log.append, Revision(1, 1), change_of(100_000), None)
    begun.wait()
    log.rotate(tmp_path / "2")
    syncing = background(log.sync)
    with pytest.raises(TimeoutError):
        syncing.result(0.2)
    go_on.set()
    appending.result()
    syncing.result()
    log.append(Revision(1, 2), change_of(1), None)
    log.rotate(None)
    log.sync()
    assert revisions(tmp_path / "1", tmp_path / "2") == [1, 2]
    assert not log.needs_sync


# As in the kernel, an append waits while its file is written out. That lasts while `stall` exists.
BUSY_DISK = """
    import os, time
    from replayhub_server.persistence import snapshots

    syncing, fsync, write, finish = set(), os.fsync, os.write, snapshots.SnapshotWriter.finish

    def stall():
        while os.path.exists({stall!r}):
            time.sleep(0.005)

    def slow_sync(descriptor):
        if os.readlink(f"/proc/self/fd/{{descriptor}}").endswith(".journal"):
            syncing.add(descriptor)
            open({stall!r} + ".syncing", "w").close()
            stall()
            syncing.discard(descriptor)
        fsync(descriptor)

    def waiting_write(descriptor, data):
        while descriptor in syncing:
            time.sleep(0.005)
        return write(descriptor, data)

    os.fsync, os.write = slow_sync, waiting_write
    snapshots.SnapshotWriter.finish = lambda writer: (stall(), finish(writer))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux's /proc")
@pytest.mark.parametrize("saved", ["b", "other"])
def test_no_change_waits_for_a_sync_during_a_snapshot(start_server, tmp_path, background, saved):
    stall = tmp_path / "stall"
    server = start_server(prelude=BUSY_DISK.format(stall=str(stall)))
    client = server.client()
    buffer = client.create_buffer("b", capacity=10, durability="journal")
    client.create_buffer("other", capacity=1)
    stall.touch()
    snapshot = background(client.buffer(saved).snapshot)
    until(lambda: server.files(saved, "*.snapshot.partial"))
    buffer.add({"x": 0})
    until((tmp_path / "stall.syncing").exists)
    background(buffer.add, {"x": 1}).result(10)
    stall.unlink()
    snapshot.result()
    buffer.add({"x": 2})
    server.crash()
    assert (contents(buffer), buffer.info().problems) == ([0, 1, 2], [])
