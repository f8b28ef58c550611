import shutil
import threading
import time

import numpy as np
import pytest

from harness import contents, flip_byte, numbered, until
from replayhub import InvalidRequestError, StorageError
from replayhub_server.persistence import snapshots
from replayhub_server.persistence.records import HEAD_BYTES, RecordFormat

CONFIGS = [
    *({"kind": kind} for kind in ("uniform", "fifo", "random_replace", "prioritized", "queue")),
    {"kind": "prioritized", "eviction": "lowest_priority", "max_times_sampled": 2},
]


def play(buffer, steps):
    """A fixed series of calls, and all that could be seen along it."""
    seen = []
    for x in steps:
        if buffer.info().config["eviction"] == "block" and len(buffer) == 5:
            buffer.sample(2)
        buffer.add({"x": x}, 1 + x * 7 % 5)
        if x % 6 == 1:
            buffer.delete(buffer.ids()[-2:-1])
        if x % 3 == 2:
            batch = buffer.sample(1)
            seen.append((batch["x"].tolist(), batch.probabilities.tolist()))
        rows, info = buffer.get(buffer.ids()), buffer.info()
        seen.append(
            [column.tolist() for column in (rows["x"], rows.priorities, rows.times_sampled)]
        )
        seen.append((info.inserted, info.sampled, info.evicted, info.consumed))
    return seen


@pytest.mark.parametrize("how", ["snapshot and crash", "shutdown"])
def test_a_restarted_server_goes_on_like_a_twin_that_never_stopped(server, client, how):
    trios = []
    for number, config in enumerate(CONFIGS):
        for writes in (0, 3, 5, 7):
            pair = [
                owner.create_buffer(f"b{number}-{writes}", capacity=5, seed=3, **config)
                for owner in (server.client(), client)
            ]
            for buffer in pair:
                play(buffer, range(writes))
            trios.append((*pair, writes, pair[0].ids().tolist()))
    if how == "shutdown":
        server.restart()
    else:
        for restarted, *_ in trios:
            restarted.snapshot()
        server.crash()
    for restarted, twin, writes, ids in trios:
        assert restarted.ids().tolist() == ids
        assert play(restarted, range(writes, 25)) == play(twin, range(writes, 25))


def test_existence_and_config_survive_a_crash_in_every_mode_and_ids_move_on(server):
    client = server.client()
    modes = ("none", "snapshot", "journal")
    buffers = [client.create_buffer(mode, capacity=5, durability=mode) for mode in modes]
    old = [buffer.add({"x": 1}) for buffer in buffers]
    for buffer in buffers:
        buffer.configure(min_size=2)
    client.create_buffer("deleted", capacity=5)
    client.delete_buffer("deleted")
    server.crash()
    crashed = time.monotonic()
    infos = {info.name: (info.size, info.config["min_size"]) for info in client.buffers()}
    assert infos == {"none": (0, 2), "snapshot": (0, 2), "journal": (1, 2)}
    new = [buffer.add({"x": 2}) for buffer in buffers]
    assert min(new) > max(old)
    server.restart()
    assert [len(buffer) for buffer in buffers] == [0, 1, 2]
    server.stop()
    shutil.rmtree(server.data_dir)
    # A crash skips a second's worth of ids. A real restart takes longer, but a forked one does not.
    until(lambda: time.monotonic() > crashed + 1.1)
    server.start()
    assert client.create_buffer("none", capacity=5).add({"x": 3}) > max(new)


def test_restore_replaces_the_contents_keeps_the_config_and_outlasts_a_crash(server, caplog):
    buffer = server.client().create_buffer("b", capacity=10, durability="journal")
    with pytest.raises(InvalidRequestError, match="has no snapshot to restore"):
        buffer.restore()
    ids = buffer.extend(numbered(0, 3))
    first = buffer.snapshot()
    buffer.extend(numbered(3, 6))
    second = buffer.snapshot()
    buffer.extend(numbered(6, 9))
    buffer.configure(min_size=2)
    assert buffer.snapshots() == [first, second]
    assert (buffer.restore(), contents(buffer)) == (second, list(range(6)))
    buffer.restore(first.name)
    assert (buffer.ids().tolist(), buffer.info().config["min_size"]) == (ids.tolist(), 2)
    server.crash()
    assert contents(buffer) == [0, 1, 2]
    buffer.restore(second)
    buffer.add({"x": 9})
    server.crash()
    assert contents(buffer) == [*range(6), 9]
    assert (buffer.info().problems, "may have lost" in caplog.text) == ([], False)


def test_restore_verifies_before_it_replaces_anything(make, shared_server):
    buffer = make()
    buffer.extend(numbered(0, 50))
    name = buffer.snapshot().name
    buffer.add({"x": 50})
    flip_byte(shared_server.files(buffer.name, "*.snapshot")[0], -100)
    with pytest.raises(StorageError, match=f"{name}.*fails its checksum"):
        buffer.restore()
    assert contents(buffer) == list(range(51))


def test_timed_snapshots_follow_changes_and_retention_spares_manual_ones(start_server):
    server = start_server("--snapshot-interval", 0.05, "--keep-snapshots", 3)
    client = server.client()
    buffer, idle = (client.create_buffer(name, capacity=10) for name in ("b", "idle"))
    unsaved = client.create_buffer("unsaved", capacity=10, durability="none")
    unsaved.add({"x": 0})
    saved = [buffer.snapshot()]
    for x in range(5):
        buffer.add({"x": x})
        until(lambda: buffer.info().last_snapshot not in saved)
        saved.append(buffer.info().last_snapshot)
    assert buffer.snapshots() == [saved[0], *saved[-3:]]
    assert idle.snapshots() == unsaved.snapshots() == []
    server.crash()
    assert contents(buffer) == list(range(5))


def test_a_damaged_snapshot_is_named_kept_aside_and_the_previous_one_loads(server):
    client = server.client()
    buffers = {name: client.create_buffer(name, capacity=10) for name in ("b", "bare", "hopeless")}
    for x in range(2):
        for buffer in buffers.values():
            buffer.add({"x": x})
            buffer.snapshot()
    server.kill()
    newest = server.files("b", "*.snapshot")[-1]
    flip_byte(newest, 9)
    for path in server.files("bare", "*.snapshot"):
        path.write_bytes(path.read_bytes()[:-1])
    server.files("hopeless", "buffer.json")[0].write_text("{")
    server.start()
    assert contents(buffers["b"]) == [0]
    assert f"{newest.name} is damaged" in buffers["b"].info().problems[0]
    assert newest.name in server.log
    assert [path.stem for path in server.files("b", "*.damaged")] == [newest.name]

    server.restart()
    for call in (buffers["bare"].ids, lambda: buffers["bare"].writer().add({"x": 1})):
        with pytest.raises(StorageError, match=r"no readable snapshot.*restored, cleared or delet"):
            call()
    with pytest.raises(StorageError, match=r"buffer\.json"):
        buffers["hopeless"].clear()
    client.delete_buffer("hopeless")
    buffers["bare"].clear()
    server.crash()
    buffers["bare"].add({"x": 5})
    assert (contents(buffers["bare"]), len(client.buffers())) == ([5], 2)


def test_a_snapshot_of_a_newer_format_is_refused_by_name_and_left_alone(start_server):
    server = start_server("--keep-snapshots", 1)
    buffer = server.client().create_buffer("b", capacity=10)
    buffer.add({"x": 0})
    older = buffer.snapshot()
    buffer.add({"x": 1})
    server.stop()
    path = server.files("b", "*.snapshot")[-1]
    future = RecordFormat(snapshots.FORMAT.magic, 99).head() + path.read_bytes()[HEAD_BYTES:]
    path.write_bytes(future)
    server.start()
    for call in (buffer.ids, buffer.snapshot, buffer.restore):
        with pytest.raises(StorageError, match=f"{path.name}.*format version 99"):
            call()
    buffer.restore(older.name)
    buffer.add({"x": 2})
    server.restart()
    assert (contents(buffer), path.read_bytes()) == ([0, 2], future)


def filled(server, name, **options):
    """About 130 MB, so that a snapshot has many slices. Each row holds its own number."""
    buffer = server.client().create_buffer(name, capacity=16_000, **options)
    for start in range(0, 16_000, 2000):
        buffer.extend(wide(start, start + 2000))
    return buffer


def wide(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "row": np.repeat(x[:, None], 1024, axis=1)}


def test_after_a_kill_in_the_middle_of_a_snapshot_the_previous_one_loads(server, background):
    buffer = filled(server, "b")
    previous = buffer.snapshot()
    buffer.extend(wide(16_000, 16_010))
    pending = background(server.client(timeout=0).buffer("b").snapshot)
    until(lambda: server.files("b", "*.partial"))
    server.kill()
    assert pending.exception()
    server.start()
    assert (buffer.snapshots(), buffer.info().inserted) == ([previous], 16_000)
    assert not server.files("b", "*.partial")


def test_a_snapshot_is_one_instant_while_stores_and_updates_go_on(server, background):
    buffer = filled(server, "b", kind="prioritized", eviction="random", seed=1)
    twin = filled(server, "twin", kind="prioritized", eviction="random", seed=1)
    done = threading.Event()

    def step(buffer, number):
        buffer.extend(wide(16_000 + 50 * number, 16_050 + 50 * number))
        yield
        ids = buffer.sample(50).ids
        yield
        buffer.update_priorities(ids, np.full(50, number + 2.0))
        yield

    def churn():
        number = 0
        while not done.is_set():
            list(step(buffer, number))
            number += 1

    def counters(buffer):
        info = buffer.info()
        return info.inserted, info.sampled, info.priority_updates

    worker = background(churn)
    until(lambda: buffer.info().sampled)
    buffer.snapshot()
    done.set()
    worker.result()
    at_the_end = counters(buffer)
    buffer.restore()
    assert counters(buffer) < at_the_end
    replay = (None for number in range(10**6) for _ in step(twin, number))
    while counters(twin) != counters(buffer):
        next(replay)
    ours, theirs = buffer.get(buffer.ids()), twin.get(twin.ids())
    np.testing.assert_equal(ours.data, theirs.data)
    np.testing.assert_equal(ours.priorities, theirs.priorities)
    np.testing.assert_equal(ours.times_sampled, theirs.times_sampled)


def test_a_column_of_many_blocks_is_saved_and_restored_exactly(server):
    """No record is larger than a block of 2 MiB, so 4 GiB is no different."""
    buffer = filled(server, "b")
    buffer.snapshot()
    with server.files("b", "*.snapshot")[0].open("rb") as file:
        sizes = [len(record) for record in snapshots.FORMAT.read(file)]
    assert (len(sizes) > 60, max(sizes) < 2.01 * 2**20) == (True, True)
    buffer.clear()
    buffer.restore()
    np.testing.assert_equal(buffer.get(buffer.ids()).data, wide(0, 16_000))


def test_the_copy_that_a_restore_links_to_is_not_the_only_one_kept(server):
    buffer = server.client().create_buffer("b", capacity=10)
    for x in range(2):
        buffer.add({"x": x})
        server.restart()
    for _ in range(3):
        buffer.restore()
    assert [s.reason for s in buffer.snapshots()] == ["shutdown", "shutdown", "restore"]
    server.kill()
    flip_byte(server.files("b", "*.snapshot")[-1], 50)
    server.start()
    assert contents(buffer) == [0]


def test_a_newest_snapshot_that_someone_removed_is_made_again(server):
    buffer = server.client().create_buffer("b", capacity=10, durability="journal")
    buffer.add({"x": 0})
    buffer.snapshot()
    buffer.add({"x": 1})
    server.files("b", "*.snapshot")[0].unlink()
    until(lambda: buffer.info().last_snapshot.reason == "timer")
    server.crash()
    assert (contents(buffer), buffer.info().problems) == ([0, 1], [])
