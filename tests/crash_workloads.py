"""Clients that check everything they are told, while run_crashes.py kills their server.

None of them knows about the kills. The SDK's retries must hide those, so any error is a failure.
"""

import contextlib
import functools
import itertools
import threading
from collections import Counter

import numpy as np
from numpy.testing import assert_array_equal

import replayhub
from harness import contents, numbered
from reference_model import COUNTERS, Model, Stream
from replayhub import Field
from replayhub.protocol.limits import MAX_LATE_FIELDS

FRAMES = {"obs": 0, "next_obs": 0}
SCHEMA = {
    **dict.fromkeys(FRAMES, Field("uint8", (2, 16, 16))),
    **dict.fromkeys(("terminated", "truncated"), Field("bool")),
    "number": Field("int64"),
    "reward": Field("float32"),
    "note": Field("str"),
}
_BACKGROUND = np.random.default_rng(0).integers(0, 256, 256, np.uint8)


def stacks(numbers):
    """Neighbours share a frame, and all frames share a background, so that they become patches."""
    moments = np.stack([numbers, numbers + 1], axis=1).astype("<i8")
    frames = np.tile(_BACKGROUND, (len(numbers), 2, 1))
    frames[..., :8] = moments[..., None].view(np.uint8)
    return frames.reshape(-1, 2, 16, 16)


def columns_of(numbers):
    return {
        "number": numbers,
        "obs": stacks(numbers),
        "next_obs": stacks(numbers + 1),
        "reward": (numbers % 1000).astype(np.float32),
        "note": np.array([f"é{number}" * (number % 9) for number in numbers.tolist()], object),
        "terminated": np.zeros(len(numbers), bool),
        "truncated": np.zeros(len(numbers), bool),
    }


def as_sent(columns):
    return {name: c.tolist() if c.dtype == object else c for name, c in columns.items()}


class Workload:
    """`run_crashes` calls `step` over and over in one thread, and at the end `finish`."""

    def __init__(self):
        self.done = Counter()

    def finish(self):
        pass


class Episodes(Workload):
    """Makes every kind of change to a buffer and to its model, and compares the two."""

    def __init__(self, server, name, seed, **options):
        super().__init__()
        self._server, self._rng = server, np.random.default_rng(seed)
        self._buffer = server.client(timeout=120).create_buffer(
            name, capacity=150, schema=SCHEMA, durability="journal", **options
        )
        self._model = Model(self._buffer.info().config, 0)
        # By item number. An id is learnt once, and must then stay the same.
        self._ids = {}
        self._saved = self._writer = self._checked_on = None
        self._new_writer()
        self._extend()

    def step(self):
        weights = {
            self._write: 20,
            self._end_episode: 4,
            self._add_episode: 8,
            self._extend: 8,
            self._update: 12,
            self._update_priorities: 12,
            self._learn: 8,
            self._delete: 10,
            self._snapshot: 1,
            self._restore: 0.5,
            self._clear: 0.3,
            self._resize: 3,
            self._add_field: 0.5,
        }
        chances = np.array(list(weights.values()))
        change = list(weights)[self._rng.choice(len(chances), p=chances / chances.sum())]
        change()
        self.done[change.__name__.strip("_")] += 1
        self._compare_ids()
        # After each restart, before a lost or doubled change could be overwritten.
        if self._checked_on is not self._server.process:
            self._checked_on = self._server.process
            self._compare()

    def finish(self):
        self._compare()
        self._writer.close()

    def _new_writer(self):
        if self._writer is not None:
            self._writer.close()
        self._writer, self._stream = self._buffer.writer(batch_size=8), Stream()

    def _new_items(self):
        count, first = self._rng.integers(1, 25), self._model.next_number
        columns = columns_of(numbers := np.arange(first, first + count))
        for name, default in self._model.defaults.items():
            if self._rng.random() < 0.3:
                columns[name] = columns["note"] if default.dtype == object else numbers
        return columns, self._priorities(count)

    def _priorities(self, count):
        return self._rng.uniform(0.5, 2, count)

    def _some(self):
        """The numbers and ids of a few recent items, of which some may be gone."""
        known = list(self._model.items)[:20] + list(self._ids)[-170:]
        numbers = self._rng.choice(known, self._rng.integers(1, 12)).tolist()
        return numbers, [self._ids[number] for number in numbers]

    def _new_values(self, count):
        columns = columns_of(self._rng.integers(0, 1 << 40, count))
        names = self._rng.choice(["reward", "note", "obs"], self._rng.integers(1, 4), replace=False)
        return {name: columns[name] for name in names.tolist()}

    def _write(self):
        columns, priorities = self._new_items()
        columns["terminated"] = self._rng.random(len(priorities)) < 0.05
        self._writer.extend(as_sent(columns), priorities)
        self._writer.flush()
        self._model.store(columns, priorities, [self._stream] * len(priorities))

    def _end_episode(self):
        self._writer.end_episode()
        self._writer.flush()
        self._model.end_episode(self._stream)

    def _add_episode(self):
        columns, priorities = self._new_items()
        columns["terminated"][-1] = True
        ids = self._buffer.add_episode(as_sent(columns), priorities)
        self._ids.update(zip(columns["number"].tolist(), ids.tolist(), strict=True))
        self._model.store(columns, priorities, [Stream()] * len(priorities))

    def _extend(self):
        columns, priorities = self._new_items()
        ids = self._buffer.extend(as_sent(columns), priorities)
        self._ids.update(zip(columns["number"].tolist(), ids.tolist(), strict=True))
        self._model.store(columns, priorities)

    def _update(self):
        numbers, ids = self._some()
        values = self._new_values(len(ids))
        result = self._buffer.update(ids, as_sent(values))
        assert (result.applied, result.stale) == self._model.update(numbers, values)

    def _update_priorities(self):
        numbers, ids = self._some()
        priorities = self._priorities(len(ids))
        result = self._buffer.update_priorities(ids, priorities)
        assert (result.applied, result.stale) == self._model.update_priorities(numbers, priorities)

    def _learn(self):
        """These updates travel with prefetched samples."""
        if not self._model.items:
            return
        with self._buffer.batches(4) as batches:
            for _ in range(4):
                batch = next(batches)
                numbers = batch["number"].tolist()
                priorities, values = self._priorities(4), self._new_values(4)
                batches.update_priorities(batch.ids, priorities)
                batches.update(batch.ids, as_sent(values))
                self._model.update_priorities(numbers, priorities)
                self._model.update(numbers, values)

    def _delete(self):
        numbers, ids = self._some()
        result = self._buffer.delete(ids)
        assert (result.applied, result.stale) == self._model.delete(numbers)

    def _snapshot(self):
        snapshot = self._buffer.snapshot("check/point")
        ids = {number: self._ids[number] for number in self._model.items}
        assert [saved.name for saved in self._buffer.snapshots()].count(snapshot.name) == 1
        self._saved = snapshot, self._model.snapshot(), ids

    def _restore(self):
        if self._saved is not None:
            snapshot, state, ids = self._saved
            self._new_writer()
            assert self._buffer.restore(snapshot).name == snapshot.name
            self._model.restore(state)
            self._ids |= ids

    def _resize(self):
        capacity = int(self._rng.integers(40, 200))
        self._buffer.configure(capacity=capacity)
        self._model.resize(capacity)

    def _add_field(self):
        if (number := len(self._model.defaults)) < MAX_LATE_FIELDS:
            kind, default = ("str", f"default {number}" * 9) if number % 2 else ("int64", number)
            self._buffer.add_field(f"added{number}", Field(kind), default)
            self._model.add_field(
                f"added{number}", np.array(default, object if number % 2 else kind)
            )

    def _clear(self):
        self._buffer.clear()
        self._model.clear()

    def _compare_ids(self):
        ids, numbers = self._buffer.ids().tolist(), list(self._model.items)
        assert len(ids) == len(numbers), f"{len(ids)} items are stored, not {len(numbers)}"
        known = [self._ids.setdefault(*pair) for pair in zip(numbers, ids, strict=True)]
        assert ids == known, "the ids differ"
        if len(self._ids) > 2000:
            self._ids = dict(zip(numbers, ids, strict=True)) or self._ids

    def _compare(self):
        info, items = self._buffer.info(), list(self._model.items.values())
        assert info.capacity == self._model.config["capacity"]
        assert info.schema.keys() == self._model.schema.keys()
        # A crash may take back the count of samples.
        for name in set(COUNTERS) - {"sampled"}:
            actual, expected = getattr(info, name), self._model.counters[name]
            assert actual == expected, f"{name} is {actual}, not {expected}"
        self._compare_ids()
        if items:
            rows = self._buffer.get([self._ids[item.number] for item in items])
            expected = self._model.get([item.number for item in items])
            assert_array_equal(rows.priorities, expected["priorities"], "priorities")
            for name in (*SCHEMA, *self._model.defaults):
                assert_array_equal(rows[name], expected[name], name)
        if any(item.place is not None for item in items):
            self._compare_links(items)
        self.done["comparisons"] += 1

    def _compare_links(self, items):
        """A padded window from each item shows what follows it, and where episodes start."""
        for crosses in (False, True):
            options = {"sequence_length": 2, "pad": True, "cross_episodes": crosses}
            batch = self._buffer.sample(len(items), replace=False, fields="number", **options)
            numbers = np.where(batch.mask, batch["number"], -1).tolist()
            actual = sorted(zip(numbers, batch.is_first[:, 0].tolist(), strict=True))
            expected = []
            for item in items:
                goes_on = item.following in self._model.items and (crosses or not item.ended)
                expected.append(([item.number, item.following if goes_on else -1], item.place == 0))
            assert actual == expected, "the links differ"


class QueueWriter(Workload):
    """Adds consecutive numbers from `first` on, without waiting for each to be acknowledged."""

    def __init__(self, queue, first, batch_size):
        super().__init__()
        self.first = self.next = first
        self._writer = queue.writer(batch_size=batch_size)
        self.closed = threading.Event()

    def step(self):
        for _ in range(3):
            self._writer.extend(as_sent(columns_of(np.arange(self.next, self.next + 20))))
            self.next += 20
        self._writer.flush()
        self.done["queued"] += 60

    def finish(self):
        self._writer.close()
        self.closed.set()


class QueueLearner(Workload):
    """Must receive each writer's items whole, once and in order."""

    BATCH = 60

    def __init__(self, server):
        super().__init__()
        self._queue = server.client(timeout=120).create_buffer(
            "queue", kind="queue", capacity=500, schema=SCHEMA, frames=FRAMES, durability="journal"
        )
        self.writers = [QueueWriter(self._queue, n << 40, 16 << n) for n in range(2)]
        self._expected = [writer.first for writer in self.writers]
        self._capacities = itertools.cycle([200, 700, 400])
        self._batches = self._queue.batches(self.BATCH, timeout=0.2)

    def step(self):
        try:
            batch = next(self._batches)
        except replayhub.WaitTimeoutError:
            return False
        for number in batch["number"].tolist():
            expected = self._expected[number >> 40]
            assert number == expected, f"the queue gave item {number}, not {expected}"
            self._expected[number >> 40] += 1
        for name, column in columns_of(batch["number"]).items():
            assert_array_equal(batch[name], column, name)
        self.done["consumed"] += self.BATCH
        if self.done["consumed"] % (5 * self.BATCH) == 0:
            # It refuses to shrink below its items.
            with contextlib.suppress(replayhub.ConflictError):
                self._queue.configure(capacity=next(self._capacities))
                self.done["resize"] += 1
        return True

    def finish(self):
        # Each writer adds whole batches.
        while not all(writer.closed.is_set() for writer in self.writers) or len(self._queue):
            self.step()
        while self.step():
            pass
        self._batches.close()
        assert self._expected == [writer.next for writer in self.writers], "items were lost"
        info = self._queue.info()
        assert (info.inserted, info.size, info.problems) == (self.done["consumed"], 0, [])


class Snapshots(Workload):
    """Saves the others' buffers in turn, while they change. That also keeps each start short."""

    def __init__(self, server, *names):
        super().__init__()
        client = server.client(timeout=120)
        self._buffers = itertools.cycle([client.buffer(name) for name in names])
        self._last = {}

    def step(self):
        buffer = next(self._buffers)
        snapshot = buffer.snapshot()
        if buffer.name in self._last:
            buffer.delete_snapshot(self._last[buffer.name])
        self._last[buffer.name] = snapshot
        self.done["snapshot"] += 1


class Lifetimes(Workload):
    """Creates a buffer, switches its journal on, changes it and deletes it, a step each."""

    def __init__(self, server):
        super().__init__()
        self.step = functools.partial(next, self._steps(server.client(timeout=120)))

    def _steps(self, client):
        for first in itertools.count():
            yield (buffer := client.create_buffer("brief", capacity=10))
            yield buffer.configure(durability="journal")
            yield buffer.extend(numbered(first, first + 5))
            yield buffer.add_field("y", Field("str"), "default")
            yield buffer.configure(capacity=3)
            assert contents(buffer) == list(range(first + 2, first + 5))
            assert list(buffer.get(buffer.ids())["y"]) == ["default"] * 3
            assert buffer.info().problems == []
            yield client.delete_buffer("brief")
            assert "brief" not in [info.name for info in client.buffers()]
            self.done["buffers"] += 1
