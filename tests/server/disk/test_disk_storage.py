"""Buffers with `storage="disk"`: what is on disk, how much, and what a bad disk does to them."""

import os
import shutil
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import replayhub
from harness import flip_byte, until
from programs import ROOT, require, run, source_environment
from replayhub import Field, MemoryLimitError, StorageError
from replayhub_server.api.access import INSIDE_PREFIX

WIDTH, MIB = 20_000, 1 << 20
NOISE = np.random.default_rng(0).integers(0, 256, WIDTH + 4096, np.uint8)
# The disk stalls for as long as the file `stall` exists, and says so in `stalled`.
SLOW = """
    import os, pathlib, time
    from replayhub_server.persistence import value_files

    def stalling(function):
        def stalled(*arguments):
            while os.path.exists({folder!r} + "/stall"):
                pathlib.Path({folder!r}, "stalled").touch()
                time.sleep(0.005)
            return function(*arguments)
        return stalled

    value_files.try_to_read, os.pwrite = stalling(value_files.try_to_read), stalling(os.pwrite)
"""


def images(x):
    return np.lib.stride_tricks.sliding_window_view(NOISE, WIDTH)[np.asarray(x) % 4096]


def rows(start, stop):
    return {"x": (x := np.arange(start, stop)), "image": images(x)}


def create(server, name="b", capacity=100, **options):
    return server.client().create_buffer(name, capacity=capacity, storage="disk", seed=0, **options)


def fill(buffer, start, stop, step=50):
    for first in range(start, stop, step):
        buffer.extend(rows(first, min(first + step, stop)))


def checked(buffer):
    """The field `x` of every item, whose image must be the one that belongs to it."""
    batch = buffer.get(buffer.ids())
    assert_array_equal(batch["image"], images(batch["x"]))
    return batch["x"].tolist()


def value_files(server, name="b"):
    return server.files(name, "values/*.values")


def on_disk(server, name="b"):
    total = 0
    for path in value_files(server, name):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


def test_a_buffer_larger_than_memory_fits_and_the_refusal_says_so(start_server):
    server = start_server("--max-memory", "10MB")
    small = server.client().create_buffer("small", capacity=5000)
    with pytest.raises(MemoryLimitError, match='storage="disk"'):
        small.extend(rows(0, 1))
    buffer, process = create(server, capacity=10_000), psutil.Process(server.process.pid)
    fill(buffer, 0, 500)
    before = process.memory_info().rss
    fill(buffer, 500, 10_000)
    batch = buffer.sample(64)
    assert_array_equal(batch["image"], images(batch["x"]))
    assert process.memory_info().rss - before < 42 * MIB
    info = buffer.info()
    assert info.memory_bytes < 2 * MIB
    assert info.raw_bytes == info.stored_bytes == 10_000 * (WIDTH + 8)
    assert 0 <= info.disk_bytes - 10_000 * WIDTH < 4096
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    line = next(line for line in metrics.splitlines() if 'disk_bytes{buffer="b"}' in line)
    assert float(line.split()[-1]) == info.disk_bytes


def test_narrow_fields_and_indexes_still_need_memory(start_server):
    with pytest.raises(MemoryLimitError, match="narrow fields and indexes stay in memory"):
        create(start_server("--max-memory", "10MB"), capacity=10**6)


def test_snapshots_and_the_journal_do_not_hold_the_values(server):
    buffer = create(server, capacity=500, durability="journal")
    fill(buffer, 0, 500)
    assert sum(path.stat().st_size for path in server.files("b", "*.journal")) < 500 * 150
    assert buffer.snapshot().file_bytes < 500 * 150
    server.crash()
    assert checked(buffer) == list(range(500))


@pytest.mark.parametrize("eviction", ["oldest", "random"])
def test_files_stay_within_twice_the_values_and_a_snapshot_outlives_its_items(server, eviction):
    buffer, most = create(server, capacity=2000, eviction=eviction), 0
    bound = 2 * 2000 * WIDTH + 20 * MIB
    for first in range(0, 10_000, 50):
        fill(buffer, first, first + 50)
        most = max(most, on_disk(server))
    assert most <= bound
    saved, snapshot = checked(buffer), buffer.snapshot()
    buffer.clear()
    for first in range(10_000, 18_000, 50):
        fill(buffer, first, first + 50)
        most = max(most, on_disk(server))
    assert most <= 2 * bound
    server.restart()
    buffer.restore(snapshot)
    assert checked(buffer) == saved
    assert buffer.info().problems == []


def test_clear_delete_and_the_end_of_a_snapshot_give_the_space_back(server):
    buffer = create(server, capacity=1000, durability="none")
    fill(buffer, 0, 1000)
    buffer.delete(np.delete(buffer.ids(), np.s_[::50]))
    until(lambda: on_disk(server) < 5 * MIB)
    assert checked(buffer) == list(range(0, 1000, 50))
    older = buffer.snapshot()
    buffer.clear()
    buffer.snapshot()
    assert on_disk(server)
    buffer.delete_snapshot(older.name)
    until(lambda: not on_disk(server))
    fill(buffer, 0, 10)
    checked(buffer)
    server.client().delete_buffer("b")
    assert not list(server.data_dir.glob("buffers/*"))
    links = (os.readlink(path) for path in os.scandir(f"/proc/{server.process.pid}/fd"))
    assert not psutil.LINUX or not [link for link in links if link.endswith("values (deleted)")]


@pytest.mark.parametrize("journal_until", [0, 300, 3000])
def test_a_crash_finds_the_values_of_whatever_it_goes_back_to(server, journal_until):
    buffer = create(server, capacity=200, eviction="random", durability="journal")
    fill(buffer, 0, 200)
    buffer.snapshot()
    fill(buffer, 200, journal_until)
    saved = checked(buffer)
    buffer.configure(durability="snapshot")
    for _ in range(2):
        fill(buffer, 3000, 6000)
        server.crash()
        assert checked(buffer) == saved


def test_a_damaged_value_is_named_and_the_others_stay_readable(server):
    buffer = create(server, kind="queue")
    ids = buffer.extend(rows(0, 10))
    (path,) = value_files(server)
    flip_byte(path, 3 * WIDTH + 5)
    message = f"{path} is damaged at byte 60,000.*items that need it: {ids[3]}$"
    for read in (lambda: buffer.get(ids), lambda: buffer.sample(5)):
        with pytest.raises(StorageError, match=message):
            read()
    assert len(buffer) == 10
    assert str(path) in buffer.info().problems[0]
    assert buffer.get(ids, fields="x")["x"].tolist() == list(range(10))
    buffer.delete(ids[3:4])
    assert checked(buffer) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    until(lambda: not buffer.info().problems)


@pytest.mark.parametrize("harm", ["is missing", "is cut short"])
def test_a_file_that_is_missing_or_cut_is_named_and_can_be_put_back(server, tmp_path, harm):
    buffer = create(server)
    fill(buffer, 0, 10)
    snapshot = buffer.snapshot()
    server.stop()
    (path,) = value_files(server)
    shutil.copy(path, tmp_path / "copy")
    path.unlink() if harm == "is missing" else os.truncate(path, 5 * WIDTH + 1)
    server.start()
    assert f"{path} {harm}" in buffer.info().problems[0]
    fill(buffer, 10, 12)
    for call in (lambda: checked(buffer), lambda: buffer.restore(snapshot)):
        with pytest.raises(StorageError, match=f"{path} {harm}"):
            call()
    shutil.move(tmp_path / "copy", path)
    assert checked(buffer) == list(range(12))
    until(lambda: not buffer.info().problems)


def wait_for_compaction(server, buffer):
    """Stores items and deletes them again, until a file of theirs is gone."""
    before = set(value_files(server))
    ids = [buffer.extend(rows(0, 50)) for _ in range(10)]
    first = min(set(value_files(server)) - before)
    buffer.delete(np.concatenate(ids))
    until(lambda: not first.exists())


def test_a_damaged_snapshot_is_named_and_keeps_its_values(server):
    buffer = create(server, capacity=1000)
    fill(buffer, 0, 300)
    buffer.snapshot("one")
    buffer.clear()
    server.stop()
    (path,) = server.files("b", "*=one.snapshot")
    flip_byte(path, 60)
    server.start()
    wait_for_compaction(server, buffer)
    assert f"{path.name} is damaged" in buffer.info().problems[0]
    flip_byte(path, 60)
    until(lambda: not buffer.info().problems)
    buffer.restore("one")
    assert checked(buffer) == list(range(300))


def test_a_damaged_journal_keeps_its_values_until_it_is_removed(server):
    buffer = create(server, capacity=1000, durability="journal")
    buffer.snapshot()
    fill(buffer, 0, 300)
    server.kill()
    paths = value_files(server)
    flip_byte(max(server.files("b", "*.journal"), key=lambda path: path.stat().st_size), 60)
    server.start()
    buffer = server.client().buffer("b")
    assert not len(buffer)
    wait_for_compaction(server, buffer)
    assert all(path.exists() for path in paths)
    for aside in server.files("b", "*.damaged"):
        aside.unlink()
    until(lambda: not any(path.exists() for path in paths))


def test_a_buffer_whose_snapshots_are_missing_says_so_and_keeps_its_values(server, tmp_path):
    buffer = create(server)
    fill(buffer, 0, 10)
    server.stop()
    (path,) = server.files("b", "*.snapshot")
    shutil.move(path, tmp_path / "away")
    server.start()
    with pytest.raises(StorageError, match="snapshots of buffer 'b' are missing"):
        buffer.sample(1, timeout=0)
    server.stop()
    shutil.move(tmp_path / "away", path)
    server.start()
    assert checked(buffer) == list(range(10))


def test_a_buffer_that_deleted_its_last_snapshot_misses_none(server):
    buffer = create(server, durability="none")
    fill(buffer, 0, 10)
    buffer.delete_snapshot(buffer.snapshot().name)
    buffer.configure(durability="snapshot")
    server.crash()
    info = server.client().buffer("b").info()
    assert (info.size, info.problems) == (0, [])


def test_a_restore_does_not_forget_damage_that_it_still_needs(server):
    buffer = create(server)
    fill(buffer, 0, 10)
    snapshot = buffer.snapshot()
    flip_byte(path := value_files(server)[0], 5)
    with pytest.raises(StorageError, match="is damaged"):
        checked(buffer)
    buffer.restore(snapshot)
    assert f"{path} is damaged" in buffer.info().problems[0]


def test_compaction_passes_over_a_damaged_file_and_names_it(server):
    buffer = create(server, capacity=1000)
    fill(buffer, 0, 1000)
    first, *_ = value_files(server)
    flip_byte(first, 5)
    buffer.delete(np.delete(buffer.ids(), np.s_[::50]))
    until(lambda: on_disk(server) < 10 * MIB)
    until(lambda: any(f"{first} is damaged" in line for line in buffer.info().problems))
    buffer.delete(buffer.ids()[:1])
    assert checked(buffer) == list(range(50, 1000, 50))


def test_a_take_that_cannot_be_read_leases_nothing(server):
    buffer = create(server, kind="queue", max_deliveries=1)
    ids = buffer.extend(rows(0, 10))
    flip_byte(value_files(server)[0], 3 * WIDTH)
    with pytest.raises(StorageError, match=f"items that need it: {ids[3]}$"):
        buffer.take(5)
    buffer.delete(ids[3:4])
    assert buffer.take(9, timeout=0)["x"].tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_damage_that_the_dashboard_finds_is_listed_with_its_items(server):
    buffer = create(server)
    ids = buffer.extend(rows(0, 2))
    flip_byte(value_files(server)[0], 0)
    reply = httpx.get(f"{server.url}{INSIDE_PREFIX}b/items", trust_env=False)
    message = reply.json()["error"]["message"]
    assert message.endswith(f"items that need it: {ids[0]}")
    assert buffer.info().problems == [message]


def test_new_values_do_not_follow_a_file_that_was_moved_away(server, tmp_path):
    buffer = create(server)
    fill(buffer, 0, 2)
    value_files(server)[0].rename(tmp_path / "moved")
    ids = buffer.extend(rows(2, 4))
    assert_array_equal(buffer.get(ids)["image"], images([2, 3]))


def test_a_failed_switch_to_the_journal_keeps_the_values_of_the_last_one(start_server):
    server = start_server(
        prelude="""
        from replayhub_server.persistence.snapshots import SnapshotWriter

        def fail(self):
            raise OSError(28, "No space left on device")

        SnapshotWriter.finish = fail
        """
    )
    buffer = create(server, capacity=200, durability="journal")
    fill(buffer, 0, 200)
    buffer.configure(durability="snapshot")
    fill(buffer, 200, 1000)
    with pytest.raises(StorageError, match="No space left"):
        buffer.configure(durability="journal")
    fill(buffer, 1000, 3000)
    server.crash()
    assert checked(buffer) == list(range(200))


def test_no_snapshot_succeeds_until_its_values_are_synced(start_server, tmp_path):
    server = start_server(
        prelude=f"""
        import os
        from replayhub_server.persistence import value_files

        def sync(descriptor):
            if os.path.exists({str(tmp_path / "fail")!r}):
                raise OSError(5, "Input/output error")

        value_files.sync_descriptor = sync
        """
    )
    buffer = create(server)
    (tmp_path / "fail").touch()
    fill(buffer, 0, 10)
    until(lambda: "cannot sync the values" in str(buffer.info().problems))
    with pytest.raises(StorageError, match="Input/output error"):
        buffer.snapshot()
    (tmp_path / "fail").unlink()
    buffer.snapshot()
    assert buffer.info().problems == []


def test_records_whose_values_a_power_cut_lost_are_not_loaded(start_server):
    server = start_server(
        prelude="""
        from replayhub_server.persistence.value_files import ValueFiles
        ValueFiles.sync = lambda self: None
        """
    )
    buffer = create(server, durability="journal")
    fill(buffer, 0, 30, step=10)
    server.kill()
    (path,) = value_files(server)
    os.truncate(path, 25 * WIDTH)
    server.start()
    assert checked(buffer) == list(range(20))
    assert f"{path} is cut short" in buffer.info().problems[0]


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
@pytest.mark.parametrize("durability", ["snapshot", "journal"])
def test_a_full_disk_refuses_the_store_and_loses_nothing(server, durability):
    buffer, process = create(server, capacity=10, durability=durability), server.process
    ids = buffer.extend(rows(0, 10))
    before = psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE)
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (11 * WIDTH, before[1]))
    message = r"cannot write the values of buffer 'b': File too large \(.*\.values\)"
    with pytest.raises(StorageError, match=message):
        buffer.extend(rows(10, 15))
    with pytest.raises(StorageError, match=message):
        buffer.update(ids[:2], {"image": images([7, 8])})
    assert checked(buffer) == list(range(10))
    assert on_disk(server) == 10 * WIDTH
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, before)
    buffer.extend(rows(10, 15))
    server.restart()
    assert checked(buffer) == list(range(5, 15))


def test_a_file_system_that_the_values_have_filled_can_be_freed(tmp_path):
    mount = f'mount -t tmpfs -o size=40m tmpfs "{tmp_path}" && exec "$@"'
    prefix = [require("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if (trial := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(f"mount namespaces are not available: {trial.stderr}")
    paths = [str(ROOT / "tests"), os.path.dirname(__file__)]
    code = f"import sys; sys.path += {paths}; import test_disk_storage as t; t.fill_up_and_free()"
    run(*prefix, sys.executable, "-c", code, cwd=tmp_path, env=source_environment(DATA=tmp_path))


def fill_up_and_free():
    with replayhub.local(data_dir=os.environ["DATA"]) as client:
        buffer = client.create_buffer("b", capacity=5000, storage="disk", durability="journal")
        for step in (50, 1):
            with pytest.raises(StorageError, match=r"the disk is full \(.*values\)"):
                fill(buffer, len(buffer), 5000, step)
        count = len(buffer)
        assert count > 1500
        buffer.delete(np.delete(buffer.ids(), np.s_[::4]))
        until(lambda: buffer.info().disk_bytes < 20 * MIB)
        fill(buffer, 5000, 5100)
        buffer.snapshot()
        assert checked(buffer) == [*range(0, count, 4), *range(5000, 5100)]


@pytest.mark.parametrize("call", ["sample", "extend"])
def test_small_calls_that_wait_for_the_disk_are_charged(start_server, tmp_path, background, call):
    server = start_server("--max-in-flight", "1MB", prelude=SLOW.format(folder=str(tmp_path)))
    buffer = create(server)
    fill(buffer, 0, 10, step=2)
    buffer.snapshot()
    narrow = {"ids": buffer.ids()[:1].tolist(), "fields": ["x"]}
    (tmp_path / "stall").touch()
    argument = 2 if call == "sample" else rows(0, 2)
    slow = [background(getattr(buffer, call), argument) for _ in range(40)]

    def has_no_room():
        try:
            reply = httpx.post(
                f"{server.url}/v1/buffers/b/get", json=narrow, trust_env=False, timeout=1
            )
        except httpx.ReadTimeout:
            return True
        return "--max-in-flight" in reply.text

    until(has_no_room)
    (tmp_path / "stall").unlink()
    assert [len(one.result()) for one in slow] == [2] * 40


def test_a_snapshot_does_not_wait_for_the_end_of_compaction(start_server):
    server = start_server(
        prelude="""
        import time
        from replayhub_server.service.buffers.jobs.compactor import Compactor

        copy = Compactor._copy
        Compactor._copy = lambda *arguments: time.sleep(0.2) or copy(*arguments)
        """
    )
    buffer = create(server, capacity=5000, durability="none")
    fill(buffer, 0, 5000)
    files = value_files(server)
    buffer.delete(np.delete(buffer.ids(), np.s_[::50]))
    until(lambda: not all(path.exists() for path in files))
    snapshot = buffer.snapshot()
    assert sum(path.exists() for path in files) > 5
    buffer.clear()
    buffer.restore(snapshot)
    assert checked(buffer) == list(range(0, 5000, 50))


@pytest.mark.parametrize("call", ["sample", "get", "take", "extend"])
def test_a_slow_disk_holds_up_only_the_calls_that_need_it(start_server, tmp_path, background, call):
    server = start_server(prelude=SLOW.format(folder=str(tmp_path)))
    buffer = create(server, capacity=10, kind="queue" if call == "take" else "prioritized")
    ids, other = buffer.extend(rows(0, 10)), server.client().create_buffer("other", capacity=9)
    # The timer's sync would stall too.
    buffer.snapshot()
    (tmp_path / "stall").touch()
    arguments = {"get": ids, "extend": rows(10, 12)}
    slow = background(getattr(buffer, call), arguments.get(call, 4))
    until((tmp_path / "stalled").exists)
    other.extend(rows(0, 3))
    assert len(other.sample(2)) == 2
    assert buffer.update_priorities(ids, np.ones(10)).applied == len(buffer) == 10
    assert len(buffer.sample(4, fields="x")) == 4
    # What was drawn is still read as it was.
    buffer.delete(ids)
    assert len(buffer) == 0
    assert not slow.done()
    (tmp_path / "stall").unlink()
    if call == "extend":
        slow.result()
        assert checked(buffer) == [10, 11]
    else:
        assert_array_equal(slow.result()["image"], images(slow.result()["x"]))


def test_values_of_every_kind_come_back_after_a_crash(server):
    schema = {
        "key": Field("str"),
        "stack": Field("uint8", (2, 40, 40)),
        "tokens": Field("int32", (None,)),
        "chat": Field("json"),
        "late": Field("float32", (100,), late=True),
    }
    options = {"group_by": "key", "group_size": 2, "frames": {"stack": 0}}
    buffer = create(server, schema=schema, durability="journal", **options)
    given = {
        "key": ["k" * 200] * 2 + ["other"] * 2,
        "stack": images(range(4))[:, :3200].reshape(4, 2, 40, 40),
        "tokens": [np.arange(n) for n in (0, 3, 300, 17)],
        "chat": [None, {"a": "é" * 100}, [1], "x" * 65],
    }
    ids = buffer.extend(given)
    buffer.update(ids[2:], {"late": np.ones((2, 100))})
    server.crash()
    batch = buffer.get(ids)
    assert (batch["key"], batch["chat"]) == (given["key"], given["chat"])
    assert [row.tolist() for row in batch["tokens"]] == [row.tolist() for row in given["tokens"]]
    assert_array_equal(batch["stack"], given["stack"])
    assert batch["late"].sum(axis=1).tolist() == [0, 0, 100, 100]
    assert buffer.sample(1)["key"] == ["other"] * 2


def test_an_update_of_items_that_are_gone_writes_nothing(server):
    buffer = create(server)
    ids = buffer.extend(rows(0, 2))
    buffer.delete(ids[:1])
    assert buffer.update(ids[:1], {"image": images([5])}).stale == 1
    assert on_disk(server) == 2 * WIDTH


def test_shards_keep_their_values_on_disk(start_server):
    servers = [start_server(), start_server()]
    client = replayhub.Client([server.url for server in servers])
    buffer = client.create_buffer("b", capacity=100, storage="disk")
    fill(buffer, 0, 100, step=10)
    assert sorted(checked(buffer)) == list(range(100))
    assert [on_disk(server) for server in servers] == [50 * WIDTH] * 2
    assert 0 <= buffer.info().disk_bytes - 100 * WIDTH < 8192
