"""Any bytes give a value or a named error, and files of every released format still open."""

import io
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replayhub
from fuzz_mutations import mutate_value
from fuzz_requests import MAX_MEMORY, SEEDS, Requests
from fuzz_targets import TARGETS, Fixture
from programs import ROOT
from replayhub import Field
from replayhub.datasets import _manifest
from replayhub_server.persistence import journal, meta, snapshots
from replayhub_server.persistence.records import DamagedError, TornError

FIXTURES = ROOT / "tests/fixtures"
RING = Fixture(2, "ring")
SNAPSHOT, JOURNAL = RING.snapshot, RING.journal


@st.composite
def mutations(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    if draw(st.booleans()):
        return mutate_value(bytes(data), draw(st.randoms(use_true_random=True)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data) - 1))
        piece = draw(st.binary(min_size=1, max_size=2))
        data[start : start + draw(st.sampled_from([len(piece), len(piece), 0, 5]))] = piece
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_any_bytes_give_a_value_or_a_named_error(name):
    read, seeds = TARGETS[name]
    assert all(read(seed) for seed in seeds)

    @settings(max_examples=600)
    @given(mutations(seeds) | st.binary())
    def check(data):
        read(data)

    check()


def test_any_bytes_on_a_connection_leave_the_server_working(start_server):
    send = Requests(start_server("--max-memory", MAX_MEMORY), patience=30)
    for seed in SEEDS:
        if b"/empty/" in seed:
            send.restock()
        statuses = send(seed)
        assert len(statuses) == 2 * len(seed.split(b"<request>")), seed
        assert max(statuses) < 300, seed
    send.patience = 0.02

    @settings(max_examples=200)
    @given(mutations(SEEDS))
    def check(data):
        send(data)

    check()
    send.restock()


def test_every_damaged_or_missing_byte_of_a_snapshot_is_noticed():
    for position in range(len(SNAPSHOT)):
        flipped = bytearray(SNAPSHOT)
        flipped[position] ^= 1
        for content in (bytes(flipped), SNAPSHOT[:position]):
            with pytest.raises(DamagedError):
                RING.load(content)


def test_a_journal_cut_anywhere_is_torn_and_a_flip_before_its_last_record_is_damage():
    def replay(content):
        run = journal.Replay(*RING.load(SNAPSHOT), RING.reserve)
        ends = []
        try:
            ends.extend(run.segment(io.BytesIO(content), follows_base=True))
        except DamagedError as error:
            return ends, type(error)
        return ends, None

    ends, _ = replay(JOURNAL)
    for position in range(0, len(JOURNAL), 3):
        whole = [end for end in ends if end <= position]
        assert replay(JOURNAL[:position]) in ((whole, TornError), (whole, None))
        flipped = bytearray(JOURNAL)
        flipped[position] ^= 1
        kept, error = replay(bytes(flipped))
        assert kept == whole
        assert error is DamagedError or position >= ends[-2]


def test_there_is_a_fixture_of_the_current_formats():
    newest = max(snapshots.FORMAT.version, journal.FORMAT.version, meta.VERSION)
    assert (FIXTURES / f"format-{newest}").is_dir()
    assert (FIXTURES / f"shards-{newest}").is_dir()
    assert (FIXTURES / f"exports-{_manifest._VERSION}").is_dir()


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_data_folder_of_each_format_opens_whole(fixture, tmp_path):
    """scripts/make_fixture.py wrote the folder. Never write an existing one again."""
    shutil.copytree(fixture, tmp_path / "data")
    with replayhub.local(data_dir=tmp_path / "data") as client:
        assert not any(info.problems for info in client.buffers())
        ring, queue = client.buffer("ring"), client.buffer("queue")
        info, rows = ring.info(), ring.get(ring.ids())
        assert (info.inserted, info.deleted, info.config["alpha"]) == (6, 1, 0.5)
        assert info.schema == {
            "x": Field("int64"),
            "reward": Field("float32"),
            "truncated": Field("bool"),
            "obs": {"parts": (Field("float16", (2,)), Field("bool"))},
        }
        assert rows["x"].tolist() == [0, 20, 3, 4, 2**53 + 1]
        assert rows.priorities.tolist() == [9, 3, 4, 5, 6]
        assert rows["obs.parts.0"].tolist() == [[x, x / 2] for x in (0, 2, 3, 4, 5)]
        assert np.diff(rows.ids).tolist() == [2, 1, 1, 1]
        assert [episode["truncated"].tolist() for episode in ring.episodes()] == [[0, 0, 1]]
        assert info.recent_returns == [1, 9]
        assert ring.extend(ring.get(rows.ids[:1]).data)[0] > rows.ids[-1]
        ring.restore()
        rows = ring.get(ring.ids())
        assert (rows["x"].tolist(), rows.times_sampled.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 1])
        assert [episode["x"].tolist() for episode in ring.episodes()] == [[0, 1]]
        assert queue.sample(3)["x"].tolist() == [2, 3, 4]

        arena = client.buffer("arena")
        frames = np.arange(256).reshape(4, 64) // [[1], [8], [64], [255]]
        rows = arena.get(arena.ids())
        assert np.array_equal(rows["obs"], np.stack([frames[1:3], frames[2:]], axis=-1))
        assert (rows["text"], rows["turns"]) == (["café", "z" * 150], [[], [""]])
        assert [row.tolist() for row in rows["tokens"]] == [[1, 2], [3] * 50]
        arena.restore()
        assert arena.get(arena.ids())["text"] == ["", "café", "c"]

        if fixture.name != "format-1":
            film = client.buffer("film")
            frames = np.where(np.eye(50, 255), 255, np.arange(255))
            assert np.array_equal(film.get(film.ids())["obs"], frames)
            assert film.info().compression_ratio > 10
            film.restore()
            assert np.array_equal(film.get(film.ids())["obs"], frames[:40])

        if fixture.name >= "format-4":
            disk = client.buffer("disk")
            for numbers in [0, 40, 1, 2, 45], [0, 40]:
                rows = disk.get(disk.ids())
                assert rows["row"].tolist() == [list(range(x, x + 40)) for x in numbers]
                assert rows["text"] == ["é" * x for x in numbers]
                disk.restore()
            check_reshaped(client.buffer("reshaped"))


def check_reshaped(buffer):
    assert [saved.name for saved in buffer.snapshots()] == ["step 1/é", "step-2"]
    assert buffer.get(buffer.ids())["note"] == ["é"] * 5 + ["own"]
    for snapshot, numbers in (None, range(3, 9)), ("step-2", range(6)), ("step 1/é", range(4)):
        if snapshot:
            buffer.restore(snapshot)
            assert buffer.get(buffer.ids())["note"] == ["é"] * len(numbers)
        rows = buffer.get(buffer.ids())
        assert (rows["x"].tolist(), buffer.info().capacity) == (list(numbers), 6)
        assert rows["weight"].tolist() == [[x if x in (4, 5) else 0.5] * 2 for x in numbers]
    assert buffer.get(buffer.extend({"x": [9]}))["weight"].tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("shards-*")), ids=lambda path: path.name)
def test_the_shards_of_each_format_open_whole(fixture, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / "data")
    with (
        replayhub.local(data_dir=folder / "0") as first,
        replayhub.local(data_dir=folder / "1") as second,
        replayhub.Client([second.url, first.url]) as client,
    ):
        reshaped = [("reshaped", 12, [])] if fixture.name >= "shards-4" else []
        listed = [(info.name, info.capacity, info.problems) for info in client.buffers()]
        assert listed == [("b", 6, []), *reshaped]
        buffer = client.buffer("b")
        rows = buffer.get(buffer.ids())
        assert sorted(rows["x"]) == list(range(6))
        assert (rows.priorities == rows["x"] + 1).all()
        buffer.restore()
        assert sorted(buffer.get(buffer.ids())["x"]) == list(range(4))
        if reshaped:
            buffer, old = client.buffer("reshaped"), dict.fromkeys(range(4), "é")
            for notes in old | {4: "own"}, old:
                rows = buffer.get(buffer.ids())
                assert sorted(zip(rows["x"], rows["note"], strict=True)) == list(notes.items())
                buffer.restore("step 1/é")
            assert buffer.info().capacity == 12


@pytest.mark.parametrize("name", ["flat.h5", "all.npz"])
def test_the_exports_of_version_2_open_whole(name, make):
    buffer = make(group_by="key", group_size=2)
    replayhub.datasets.load(FIXTURES / "exports-2" / name, buffer)
    rows = buffer.get(buffer.ids())
    assert (rows["key"], rows["chat"]) == (["é", "b", "é", "b"], [[{"n": 0}], None, 2, "3"])
    assert rows.missing["reward"].tolist() == [False, False, False, True]
    assert buffer.sample(1)["reward"].tolist() == [0, 2]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("exports-1/*")), ids=lambda path: path.name)
def test_the_exports_of_version_1_open_whole(path, make):
    buffer = make()
    replayhub.datasets.load(path, buffer)
    rows = buffer.get(buffer.ids())
    assert (rows["x"].tolist(), rows["text"]) == ([0, 1, 2, 3], ["", "é", "éé", "ééé"])
    assert rows["obs.parts.0"].dtype == np.float16
    assert rows["obs.parts.0"].tolist() == [[x, x / 2] for x in range(4)]
    assert [episode["x"].tolist() for episode in buffer.episodes()] == [[0, 1]]
