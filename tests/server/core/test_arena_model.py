"""Frames, variable lengths and `max_bytes` against a list of Python objects."""

import lz4.block
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from replayhub import Field
from replayhub.protocol.data.leaves import unpack_reply
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import to_values
from replayhub_server.core import snapshot_cursor
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.persistence import changes

FRAME_BYTES = 600
# From all zeros to all noise, so that their sizes cover both kinds of block.
FRAMES = np.random.default_rng(0).integers(0, 256, (7, FRAME_BYTES), np.uint8)
FRAMES *= np.arange(FRAME_BYTES) < 100 * np.arange(7)[:, None]
SIZES = [4 + min(len(lz4.block.compress(frame, store_size=False)), FRAME_BYTES) for frame in FRAMES]
SCHEMA = Schema.from_tree(
    {"stack": Field("uint8", (2, FRAME_BYTES)), "blob": Field("bytes"), "x": Field("int16")}
)

stacks = st.lists(st.integers(0, 6), min_size=2, max_size=2)
blobs = st.builds(
    lambda n, start: bytes((start + i) % 251 for i in range(n)),
    st.sampled_from([0, 1, 31, 32, 33, 255, 256, 257, 700]),
    st.integers(0, 3),
)
items = st.fixed_dictionaries({"stack": stacks, "blob": blobs, "priority": st.integers(0, 3)})


def stored_bytes(stored):
    frames = {frame for item in stored.values() for frame in item["stack"]}
    return sum(SIZES[frame] for frame in frames) + sum(2 + len(i["blob"]) for i in stored.values())


def check_contents(buffer, stored):
    ids = buffer.ids()
    assert ids.tolist() == list(stored)
    assert buffer.contents.stored_bytes == stored_bytes(stored)
    assert buffer.contents.raw_bytes == sum(2 + 1200 + len(i["blob"]) for i in stored.values())
    for coded in (True, False):
        read = unpack_reply(buffer.reader.get(ids, coded_frames=coded).items)
        assert read["blob",].tolist() == [item["blob"] for item in stored.values()]
        assert read["stack",].tobytes() == b"".join(
            FRAMES[i["stack"]].tobytes() for i in stored.values()
        )


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 40),
        eviction=st.sampled_from(["oldest", "lowest_priority", "random"]),
        max_bytes=st.sampled_from([None, 2000, 3500, 9000]),
    )
    def create(self, capacity, eviction, max_bytes):
        options = {"capacity": capacity, "eviction": eviction, "max_bytes": max_bytes}
        self.config = resolve(parse_options({**options, "frames": {"stack": 0}})[0])
        self.buffer = Buffer("b", self.config, 0, SCHEMA)
        self.stored, self.next_id, self.saving = {}, 1, None
        self.slice_bytes, snapshot_cursor.SLICE_BYTES = snapshot_cursor.SLICE_BYTES, 1500

    def teardown(self):
        snapshot_cursor.SLICE_BYTES = getattr(self, "slice_bytes", snapshot_cursor.SLICE_BYTES)

    def overfull(self):
        too_many = len(self.stored) > self.config.capacity
        return too_many or stored_bytes(self.stored) > (self.config.max_bytes or 1e9)

    def evict(self, new_id=None):
        by_priority = self.config.eviction == "lowest_priority"
        while self.config.eviction != "random" and self.overfull():
            others = [id_ for id_ in self.stored if id_ != new_id]
            del self.stored[
                min(others, key=lambda id_: by_priority and self.stored[id_]["priority"])
            ]

    def follow_random_eviction(self):
        if self.config.eviction == "random":
            self.stored = {id_: self.stored[id_] for id_ in self.buffer.ids().tolist()}
            assert not self.overfull()

    def some_ids(self, data):
        return data.draw(st.lists(st.sampled_from(list(self.stored)), min_size=1, max_size=5))

    @rule(new=st.lists(items, min_size=1, max_size=25))
    def store(self, new):
        columns = {
            ("stack",): FRAMES[[item["stack"] for item in new]],
            ("blob",): [item["blob"] for item in new],
            ("x",): np.zeros(len(new), np.int16),
        }
        priorities = np.array([item["priority"] for item in new], np.float64)
        new_items = self.buffer.storer.prepare(to_values(columns), (len(new),), priorities)
        self.buffer.apply(self.buffer.storer.plan(new_items, self.next_id, len(new))[0])
        for item in new:
            self.stored[self.next_id] = item
            self.evict(self.next_id)
            self.next_id += 1
        self.follow_random_eviction()
        assert self.next_id - 1 in self.stored

    @precondition(lambda self: self.stored)
    @rule(data=st.data(), field=st.sampled_from(["stack", "blob"]))
    def update(self, data, field):
        ids = self.some_ids(data)
        new = [data.draw(stacks if field == "stack" else blobs) for _ in ids]
        values = to_values({(field,): FRAMES[new] if field == "stack" else new})
        self.buffer.apply(self.buffer.plan_update(np.array(ids), values)[0])
        if trim := self.buffer.storer.plan_trim():
            self.buffer.apply(trim)
        for id_, value in zip(ids, new, strict=True):
            self.stored[id_] = {**self.stored[id_], field: value}
        self.evict()
        self.follow_random_eviction()

    @precondition(lambda self: self.stored)
    @rule(data=st.data())
    def delete(self, data):
        ids = self.some_ids(data)
        self.buffer.apply(self.buffer.plan_delete(np.array(ids))[0])
        self.stored = {id_: item for id_, item in self.stored.items() if id_ not in ids}

    @rule(slices=st.integers(1, 12))
    def go_on_with_a_snapshot(self, slices):
        if self.saving is None:
            twin = Buffer("b", self.config, 0, SCHEMA)
            self.saving = self.buffer.contents.start_snapshot(), twin, dict(self.stored)
        source, twin, instant = self.saving
        for _ in range(slices):
            if (blocks := source.take()) is None:
                check_contents(twin, instant)
                self.saving = self.buffer.contents.snapshot_cursor = None
                return
            for block in blocks:
                twin.apply(changes.from_stored(changes.to_stored(block), twin))

    @invariant()
    def holds_what_the_model_does(self):
        check_contents(self.buffer, self.stored)
        counters = self.buffer.counters
        assert counters.inserted - counters.evicted - counters.deleted == len(self.stored)
        if not self.stored:
            assert self.buffer.contents.columns.arena.live_bytes == 0


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=60, stateful_step_count=25)
