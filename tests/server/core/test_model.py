"""The core's Buffer against a list."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import astuple

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.values import Value
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve

PRIORITIES = st.sampled_from([0.0, 0.5, 1.0, 2.0, 1e-6, 1e12])
CAPACITIES = st.sampled_from([1, 2, 5, 16, 17, 40])
ORDERS = {
    "oldest": lambda item: item["id"],
    "newest": lambda item: -item["id"],
    "highest_priority": lambda item: (-item["priority"], item["id"]),
    "lowest_priority": lambda item: (item["priority"], item["id"]),
}


class Model(list):
    def add(self, item, capacity, eviction):
        if len(self) == capacity:
            self.remove(min(self, key=ORDERS[eviction]))
        self.append(item)

    def find(self, item_id):
        return next((item for item in self if item["id"] == item_id), None)


def columns(rows):
    names = ("ids", "priorities", "probabilities", "times_sampled", "weights")
    read = {name: unpack(getattr(rows, name), name).tolist() for name in names}
    return read | {"x": unpack(rows.items[0], "x").tolist() if rows.items else []}


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        capacity=CAPACITIES,
        sampler=st.sampled_from(["uniform", "prioritized", "oldest", "newest", "highest_priority"]),
        eviction=st.sampled_from(["oldest", "lowest_priority"]),
        most=st.sampled_from([None, None, 1, 3]),
    )
    def create(self, capacity, sampler, eviction, most):
        options = {"capacity": capacity, "sampler": sampler, "eviction": eviction}
        options |= {"max_times_sampled": most, "alpha": 1, "epsilon": 0}
        self.config = resolve(parse_options(options)[0])
        self.buffer, self.model, self.next_id = Buffer("b", self.config, seed=0), Model(), 1
        self.snapshot_cursor = None

    def some_ids(self, data):
        recent = st.integers(max(self.next_id - 60, 0), self.next_id + 1)
        return data.draw(st.lists(recent, max_size=8))

    @rule(priorities=st.lists(PRIORITIES, min_size=1, max_size=50), given=st.booleans())
    def store(self, priorities, given):
        count = len(priorities)
        ids = range(self.next_id, self.next_id + count)
        values = {("x",): Value(np.array(ids) * 10, "array")}
        new_items = self.buffer.storer.prepare(
            values, (count,), np.array(priorities) if given else None
        )
        self.buffer.apply(self.buffer.storer.plan(new_items, self.next_id, count)[0])
        default = max((item["priority"] for item in self.model), default=1.0)
        for item_id, priority in zip(ids, priorities if given else [default] * count, strict=True):
            item = {"id": item_id, "x": item_id * 10, "priority": priority, "times": 0}
            self.model.add(item, self.config.capacity, self.config.eviction)
        self.next_id += count

    @rule(data=st.data())
    def update_priorities(self, data):
        ids = self.some_ids(data)
        priorities = [data.draw(PRIORITIES) for _ in ids]
        change, result = self.buffer.plan_priorities(np.array(ids, np.int64), np.array(priorities))
        self.buffer.apply(change)
        assert result.stale == sum(self.model.find(item_id) is None for item_id in ids)
        assert result.applied == len(ids) - result.stale
        for item_id, priority in zip(ids, priorities, strict=True):
            (self.model.find(item_id) or {})["priority"] = priority

    @rule(data=st.data())
    def update(self, data):
        ids = self.some_ids(data)
        values = {("x",): Value(-np.arange(len(ids)), "array")}
        self.buffer.apply(self.buffer.plan_update(np.array(ids, np.int64), values)[0])
        for position, item_id in enumerate(ids):
            (self.model.find(item_id) or {})["x"] = -position

    @rule(data=st.data())
    def delete(self, data):
        ids = self.some_ids(data)
        change, result = self.buffer.plan_delete(np.array(ids, np.int64))
        self.buffer.apply(change)
        kept = [item for item in self.model if item["id"] not in ids]
        assert result.applied == len(self.model) - len(kept)
        self.model[:] = kept

    @precondition(lambda self: self.snapshot_cursor is None)
    @rule()
    def clear(self):
        self.buffer.apply(self.buffer.plan_clear())
        self.model.clear()

    @precondition(lambda self: self.snapshot_cursor is None)
    @rule(capacity=CAPACITIES)
    def resize(self, capacity):
        self.buffer.apply(self.buffer.storer.plan_resize(capacity))
        self.config = self.config.with_capacity(capacity)
        while len(self.model) > capacity:
            self.model.remove(min(self.model, key=ORDERS[self.config.eviction]))

    @rule(n=st.integers(1, 6), distinct=st.booleans())
    def sample(self, n, distinct):
        n = min(n, self.config.capacity)
        replace = False if distinct else None
        query = self.buffer.reader.query(messages.Sample(n, 1.0, replace, normalize="buffer"))
        weighted = self.config.sampler == "prioritized"
        mass = {item["id"]: item["priority"] if weighted else 1.0 for item in self.model}
        drawable = [value for value in mass.values() if value > 0]
        servable = len(drawable) >= (1 if query.options.replace else n)
        assert (self.buffer.reader.lacks_items(query) is None) == servable
        if not servable:
            return
        change, rows, _ = astuple(self.buffer.reader.plan_sample(query))
        self.buffer.apply(change)
        got = columns(rows)
        assert query.options.replace or len(set(got["ids"])) == n
        if order := ORDERS.get(self.config.sampler):
            assert got["ids"] == [item["id"] for item in sorted(self.model, key=order)[:n]]
            assert got["probabilities"] == [1] * n
        else:
            masses = np.array([mass[item_id] for item_id in got["ids"]])
            np.testing.assert_allclose(got["probabilities"], masses / sum(drawable), rtol=1e-12)
            np.testing.assert_allclose(got["weights"], min(drawable) / masses, rtol=1e-6)
        drawn = [self.model.find(item_id) for item_id in got["ids"]]
        for item in drawn:
            item["times"] += 1
        assert got["x"] == [item["x"] for item in drawn]
        assert got["times_sampled"] == [item["times"] for item in drawn]
        self.model[:] = [i for i in self.model if i["times"] != self.config.max_times_sampled]

    @precondition(lambda self: self.snapshot_cursor is None)
    @rule()
    def start_snapshot(self):
        self.snapshot_cursor, self.blocks = self.buffer.contents.start_snapshot(), []
        self.instant = [dict(item) for item in self.model]

    @precondition(lambda self: self.snapshot_cursor is not None)
    @rule()
    def advance_snapshot(self):
        if (blocks := self.snapshot_cursor.take()) is not None:
            self.blocks += blocks
            return
        copy = Buffer("b", self.config, seed=0, schema=self.buffer.schema)
        for block in reversed(self.blocks):
            copy.apply(block)
        assert_holds(copy, self.instant)
        self.snapshot_cursor = self.buffer.contents.snapshot_cursor = None

    @invariant()
    def holds_the_models_items(self):
        assert_holds(self.buffer, self.model)


def assert_holds(buffer, model):
    got = columns(buffer.reader.get(buffer.ids()))
    assert buffer.size == len(model)
    assert list(
        zip(got["ids"], got["x"], got["priorities"], got["times_sampled"], strict=True)
    ) == [(item["id"], item["x"], item["priority"], item["times"]) for item in model]


TestBufferAgainstAList = BufferMachine.TestCase
TestBufferAgainstAList.settings = settings(max_examples=150, stateful_step_count=40)
