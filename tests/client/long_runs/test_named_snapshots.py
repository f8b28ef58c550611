"""Snapshots with names of their own, and deleting snapshots."""

import shutil

import pytest

import replayhub
from harness import contents, numbered
from replayhub import ConflictError, InvalidRequestError
from replayhub.protocol import commands, messages

pytestmark = pytest.mark.also_on_shards


def names(buffer):
    return [saved.name for saved in buffer.snapshots() if saved.name != "newest"]


def test_a_snapshot_is_restored_and_deleted_by_its_name(make):
    buffer = make(durability="none")
    buffer.extend(numbered(0, 9))
    saved = buffer.snapshot(name="step-1000")
    assert (saved.name, saved.reason) == ("step-1000", "manual")
    assert buffer.info().last_snapshot == saved
    buffer.extend(numbered(9, 12))
    unnamed = buffer.snapshot()
    assert names(buffer) == ["step-1000", unnamed.name]
    assert buffer.restore("step-1000") == saved
    assert sorted(contents(buffer)) == list(range(9))
    buffer.delete_snapshot("step-1000")
    buffer.delete_snapshot(unnamed)
    assert not {"step-1000", unnamed.name} & set(names(buffer))
    for call in (buffer.restore, buffer.delete_snapshot):
        with pytest.raises(InvalidRequestError, match="no snapshot named 'step-1000'"):
            call("step-1000")


def test_a_name_that_is_used_again_means_the_newer_snapshot(make):
    buffer = make(durability="none")
    for stop in (3, 6):
        buffer.extend(numbered(stop - 3, stop))
        buffer.snapshot("latest")
    assert names(buffer) == ["latest"]
    buffer.clear()
    buffer.restore("latest")
    assert sorted(contents(buffer)) == list(range(6))


AWKWARD = ["../../x", "/etc/x", "a\\b:c*?", ".", "%41", "A", "a", "é" * 32, "x=1-2-3-4.snapshot"]


def test_any_text_is_only_a_name(make):
    buffer = make()
    for number, name in enumerate(AWKWARD):
        buffer.add({"x": number})
        buffer.snapshot(name)
    assert names(buffer) == AWKWARD
    for count, name in enumerate(AWKWARD, 1):
        assert (buffer.restore(name).name, len(buffer)) == (name, count)


def test_named_files_stay_in_their_folder_and_outlive_retention(start_server):
    server = start_server("--keep-snapshots", 1)
    buffer = server.client().create_buffer("b", capacity=20)
    for name in AWKWARD:
        buffer.snapshot(name)
    for number in range(2):
        buffer.add({"x": number})
        server.restart()
    assert names(buffer)[:-1] == AWKWARD
    assert sorted(server.data_dir.parent.rglob("*.snapshot")) == server.files("b", "*.snapshot")


@pytest.mark.parametrize(
    "name",
    ["", " a", "a\n", "\x1b[0m", "\ud800", "é" * 33, 7, "newest", "000001-20260101T000000Z-timer"],
    ids=ascii,
)
def test_other_names_are_refused(make, name):
    buffer = make()
    with pytest.raises(InvalidRequestError, match=r"snapshot name .* is not allowed"):
        buffer.snapshot(name)
    assert buffer.snapshots() == []


def test_the_server_checks_names_too(make):
    with pytest.raises(InvalidRequestError, match=r"snapshot name .* is not allowed"):
        make()._backend.call(commands.SNAPSHOT, messages.TakeSnapshot(name="x" * 300))


@pytest.mark.parametrize("durability", ["snapshot", "journal"])
def test_deleting_the_newest_snapshot_loses_nothing_in_a_crash(server, durability):
    buffer = server.client().create_buffer("b", capacity=20, durability=durability)
    buffer.extend(numbered(0, 3))
    buffer.snapshot("a")
    buffer.extend(numbered(3, 5))
    buffer.delete_snapshot("a")
    (kept,) = buffer.snapshots()
    assert (kept.reason, buffer.info().last_snapshot) == ("kept", kept)
    with pytest.raises(ConflictError, match="would load it at the next start"):
        buffer.delete_snapshot(kept)
    server.crash()
    assert contents(buffer) == list(range(5 if durability == "journal" else 3))
    buffer.snapshot("b")
    buffer.delete_snapshot(kept)
    assert names(buffer) == ["b"]


def test_without_durability_a_start_loads_the_newest_that_is_left(server):
    buffer = server.client().create_buffer("b", capacity=20, durability="none")
    for name in range(2):
        buffer.add({"x": name})
        buffer.snapshot(str(name))
    buffer.delete_snapshot("1")
    server.restart()
    assert (contents(buffer), buffer.info().problems) == ([0], [])
    buffer.delete_snapshot("0")
    assert (server.files("b", "*.snapshot"), buffer.info().last_snapshot) == ([], None)


def test_a_crash_before_the_earlier_one_is_gone_does_not_bring_it_back(server, tmp_path):
    buffer = server.client().create_buffer("b", capacity=20)
    buffer.snapshot("a")
    (earlier,) = server.files("b", "*.snapshot")
    shutil.copy(earlier, tmp_path)
    buffer.add({"x": 1})
    buffer.snapshot("a")
    assert not earlier.exists()
    shutil.copy(tmp_path / earlier.name, earlier)
    server.crash()
    assert (names(buffer), contents(buffer)) == (["a"], [1])
    buffer.delete_snapshot("a")
    assert [saved.reason for saved in buffer.snapshots()] == ["kept"]


def test_shards_keep_a_whole_set_until_another_of_its_name_is_whole(start_server):
    servers = [start_server(), start_server()]
    buffer = replayhub.Client([s.url for s in servers]).create_buffer("b", capacity=20)
    buffer.extend(numbered(0, 20))
    buffer.snapshot("a")
    buffer.clear()
    # What a client leaves that dies while it takes a snapshot.
    shard_map = buffer._backend._cache.current().shard_map
    part = {shard_map.shards[0]: messages.TakeSnapshot("0" * 8, "a")}
    shard_map.ask(commands.SNAPSHOT, part, every=True)
    buffer.restore("a")
    assert len(buffer) == 20
    buffer.snapshot("a")
    assert [len(server.files("b", "*=a.snapshot")) for server in servers] == [1, 1]
    with pytest.raises(InvalidRequestError, match="'newest' cannot be deleted"):
        buffer.delete_snapshot("newest")
