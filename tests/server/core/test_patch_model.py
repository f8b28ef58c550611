"""Bases and patches under random changes: their bytes, their references, and their replay."""

import numpy as np
import pytest

from replayhub import Field
from replayhub.protocol.data.leaves import unpack_reply
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import to_values
from replayhub_server.core import snapshot_cursor
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.core.storage import patcher
from replayhub_server.persistence import changes
from replayhub_server.persistence.records import DamagedError

SIZES = {"stack": 601, "image": 400}
SCHEMA = Schema.from_tree({"stack": Field("uint8", (2, 601)), "image": Field("uint8", (400,))})


def scenes(size):
    """Four scenes of 30 frames, and 30 frames of noise."""
    frames = np.random.default_rng(size).integers(0, 256, (5, 30, size), np.uint8)
    frames[:4] = frames[:4, :1]
    frames[:4, np.arange(30), np.arange(30) * 13] += 1
    return frames


FRAMES = {name: scenes(size) for name, size in SIZES.items()}


def some_columns(rng, count):
    scene = rng.integers(0, 5, count) if rng.random() < 0.2 else np.full(count, rng.integers(5))
    return {
        ("stack",): FRAMES["stack"][scene[:, None], rng.integers(0, 30, (count, 2))],
        ("image",): FRAMES["image"][scene, rng.integers(0, 30, count)],
    }


def new_buffer(**options):
    options = {"capacity": 40, "frames": {"stack": 0, "image": None}, **options}
    return Buffer("b", resolve(parse_options(options)[0]), 0, SCHEMA)


def replay(change, buffer):
    buffer.apply(changes.from_stored(changes.to_stored(change), buffer))


def check(buffer, stored):
    ids, columns = buffer.ids(), buffer.contents.columns
    for coding in ("patches", True, False):
        for path, column in unpack_reply(buffer.reader.get(ids, coded_frames=coding).items).items():
            assert column.tobytes() == b"".join(stored[id_][path].tobytes() for id_ in ids.tolist())
    frames = np.unique(columns.handles(buffer.contents.slots.find(ids)))
    bases = set(columns.arena.bases(frames).tolist()) - {0}
    assert set(columns.arena.recent_bases().tolist()) == bases
    assert buffer.contents.stored_bytes == columns.arena.sizes([*frames, *bases]).sum()
    return len(bases)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    for name, value in (("_SAMPLE", 8), ("_WIDEST_STRIDE", 1), ("_CHUNK_BYTES", 12 * 601)):
        monkeypatch.setattr(patcher, name, value)
    monkeypatch.setattr(snapshot_cursor, "SLICE_BYTES", 1500)


@pytest.mark.parametrize("max_bytes", [None, 5000, 12_000])
@pytest.mark.parametrize("eviction", ["oldest", "random", "lowest_priority"])
def test_a_buffer_its_journal_and_its_snapshots_hold_the_frames_that_were_given(
    eviction, max_bytes
):
    rng, stored, most_bases = np.random.default_rng(0), {}, 0
    options = {"eviction": eviction, "max_bytes": max_bytes}
    buffer, journaled = new_buffer(**options), new_buffer(**options)

    def commit(change):
        buffer.apply(change)
        replay(change, journaled)

    for turn in range(120):
        count, ids = int(rng.integers(1, 25)), buffer.ids()
        columns = some_columns(rng, count)
        new_items = buffer.storer.prepare(to_values(columns), (count,), rng.random(count))
        # What was prepared stays valid when its bases go meanwhile, as for a store that waits.
        if turn % 3 == 0:
            commit(buffer.plan_delete(ids[rng.random(len(ids)) < rng.choice([0.5, 1])])[0])
        commit(buffer.storer.plan(new_items, len(stored) + 1, count)[0])
        for row in range(count):
            stored[len(stored) + 1] = {path: column[row] for path, column in columns.items()}
        if turn % 4 == 0:
            chosen = buffer.ids()[-3:]
            images = some_columns(rng, len(chosen))["image",]
            commit(buffer.plan_update(chosen, to_values({("image",): images}))[0])
            for id_, image in zip(chosen.tolist(), images, strict=True):
                stored[id_]["image",] = image
            if trim := buffer.storer.plan_trim():
                commit(trim)
        copies = [journaled]
        if turn % 10 == 0:
            cursor = buffer.contents.start_snapshot()
            copies.append(new_buffer(**options))
            for blocks in iter(cursor.take, None):
                for block in blocks:
                    replay(block, copies[-1])
            buffer.contents.snapshot_cursor = None
        most_bases = max(most_bases, check(buffer, stored))
        assert buffer.contents.stored_bytes <= (max_bytes or 1e9)
        for copy in copies:
            check(copy, stored)
            assert copy.contents.stored_bytes == buffer.contents.stored_bytes
    assert most_bases >= 4
    commit(buffer.plan_delete(buffer.ids())[0])
    assert buffer.contents.columns.arena.live_bytes == 0


def test_max_bytes_evicts_no_more_than_it_must():
    """A twin without a limit holds one more item, which would not have fitted."""
    rng, next_id = np.random.default_rng(0), 1
    buffer, twin = new_buffer(capacity=999, max_bytes=8000), new_buffer(capacity=999)
    for _ in range(100):
        new_items = buffer.storer.prepare(to_values(some_columns(rng, 9)), (9,))
        for each in (buffer, twin):
            each.apply(each.storer.plan(new_items, next_id, 9)[0])
        next_id += 9
        if len(evicted := np.setdiff1d(twin.ids(), buffer.ids())):
            twin.apply(twin.plan_delete(evicted[:-1])[0])
            assert twin.contents.stored_bytes > 8000
            twin.apply(twin.plan_delete(evicted[-1:])[0])
        assert twin.contents.stored_bytes == buffer.contents.stored_bytes <= 8000
    assert buffer.counters.evicted > 500


@pytest.mark.parametrize(
    ("base", "complaint"), [(-1, "without its base"), (999, "without its base"), (1, "not a whole")]
)
def test_a_record_whose_patch_has_no_proper_base_is_damaged(base, complaint):
    buffer = new_buffer()
    columns = {
        ("stack",): FRAMES["stack"][0].reshape(15, 2, -1),
        ("image",): FRAMES["image"][0, :15],
    }
    change, _ = buffer.storer.plan(buffer.storer.prepare(to_values(columns), (15,)), 1, 15)
    assert change.blobs.bases[:2].all()
    change.blobs.bases[1] = base
    with pytest.raises(DamagedError, match=complaint):
        replay(change, buffer)
