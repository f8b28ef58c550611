"""A buffer as plain Python, written from the manual. Items go by numbers in place of ids."""

import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np

from replayhub import InvalidRequestError, SchemaError, WaitTimeoutError

FLAGS = ("terminated", "truncated")
COUNTERS = (
    *("inserted", "sampled", "evicted", "deleted", "consumed"),
    *("priority_updates", "stale_updates", "episodes_ended"),
)


@dataclass
class Item:
    number: int
    values: dict
    priority: float
    times_sampled: int = 0
    # Its index in its episode, or None if it stands alone.
    place: int | None = None
    following: int | None = None
    ended: bool = False


@dataclass
class Stream:
    newest: int | None = None
    steps: int = 0


class Model:
    """Its methods raise the errors that the real calls must raise, and then change nothing."""

    def __init__(self, config, first_number):
        self.config, self.next_number = config, first_number
        # Each field's dtype and shape.
        self.schema = None
        self.items, self.counters = {}, Counter()
        # Of the fields that were added.
        self.defaults = {}

    def snapshot(self):
        return copy.deepcopy((self.schema, self.items, self.counters))

    def restore(self, snapshot):
        self.schema, self.items, self.counters = copy.deepcopy(snapshot)
        self.resize(self.config["capacity"])
        for name, default in self.defaults.items():
            self.add_field(name, default)

    def resize(self, capacity):
        self.config["capacity"] = capacity
        while len(self.items) > capacity:
            self._evict()

    def add_field(self, name, default):
        """`default` is an array."""
        self.defaults[name], self.schema[name] = default, (default.dtype, default.shape)
        for item in self.items.values():
            item.values.setdefault(name, default[()])

    def _cast(self, columns):
        cast = {}
        for name, column in columns.items():
            dtype, shape = self.schema.get(name, (None, None))
            if column.shape[1:] != shape or (column.astype(dtype) != column).any():
                raise SchemaError(name)
            cast[name] = column.astype(dtype)
        return cast

    def store(self, columns, priorities, streams=None):
        """`streams` has the stream of each row."""
        _check(priorities)
        self.schema = self.schema or {k: (v.dtype, v.shape[1:]) for k, v in columns.items()}
        count = len(next(iter(columns.values())))
        columns = {n: np.stack([value] * count) for n, value in self.defaults.items()} | columns
        if columns.keys() != self.schema.keys():
            raise SchemaError("other fields")
        columns, default = self._cast(columns), self.config["initial_priority"]
        if default == "max":
            default = max((item.priority for item in self.items.values()), default=1.0)
        for row in range(len(columns["reward"])):
            values = {name: column[row] for name, column in columns.items()}
            item = Item(
                self.next_number, values, default if priorities is None else priorities[row]
            )
            self._insert(item)
            if streams:
                self._link(item, streams[row])

    def _evict(self):
        by_priority = self.config["eviction"] == "lowest_priority"
        victim = min(self.items.values(), key=lambda i: (by_priority * i.priority, i.number))
        self._remove([victim.number], "evicted")

    def _insert(self, item):
        if len(self.items) == self.config["capacity"]:
            self._evict()
        self.items[item.number] = item
        self.next_number += 1
        self.counters["inserted"] += 1

    def _remove(self, numbers, counter):
        for number in numbers:
            del self.items[number]
            self.counters[counter] += 1

    def _link(self, item, stream):
        if stream.newest in self.items:
            self.items[stream.newest].following = item.number
        item.place, stream.newest, stream.steps = stream.steps, item.number, stream.steps + 1
        if any(item.values[flag] for flag in FLAGS):
            self.end_episode(stream, truncate=False)

    def end_episode(self, stream, truncate=True):
        if not stream.steps:
            return
        if last := self.items.get(stream.newest):
            last.ended = True
            last.values["truncated"] |= truncate
        stream.steps = 0
        self.counters["episodes_ended"] += 1

    def _find(self, numbers):
        """Each live item with its place in `numbers`, and how many of them are stale."""
        live = [(at, self.items[n]) for at, n in enumerate(numbers) if n in self.items]
        self.counters["stale_updates"] += len(numbers) - len(live)
        return live, len(numbers) - len(live)

    def update_priorities(self, numbers, priorities):
        _check(priorities)
        live, stale = self._find(numbers)
        for at, item in live:
            item.priority = priorities[at]
        self.counters["priority_updates"] += len(live)
        return len(live), stale

    def update(self, numbers, columns):
        columns = self._cast(columns) if self.schema else {}
        live, stale = self._find(numbers)
        for at, item in live:
            item.values |= {name: column[at] for name, column in columns.items()}
        return len(live), stale

    def delete(self, numbers):
        live = self.items.keys() & numbers
        self._remove(live, "deleted")
        return len(live), len(numbers) - len(live)

    def clear(self):
        self._remove(list(self.items), "deleted")

    def _run(self, item, length, cross_episodes=False):
        """The item and the steps that follow it, up to `length` in all."""
        run = [item]
        while len(run) < length and (cross_episodes or not item.ended):
            if (item := self.items.get(item.following)) is None:
                break
            run.append(item)
        return run

    def _mass(self, item):
        config = self.config
        if config["sampler"] != "prioritized":
            return 1.0
        capped = min(item.priority, config["max_priority"] or np.inf)
        return (capped + config["epsilon"]) ** config["alpha"]

    def masses(self, n, options):
        """The mass of each item at which a row can start."""
        config, length = self.config, options.get("sequence_length", 1)
        if self.schema and not self.schema.keys() >= set(options.get("fields", ())):
            raise SchemaError("no such field")
        if max(length, options.get("n_step", 1)) > 1:
            alone = self.items and all(item.place is None for item in self.items.values())
            if alone or config["max_times_sampled"]:
                raise InvalidRequestError("no steps to follow")
        needed, stride = 1 if options.get("pad") else length, options.get("stride", 1)
        masses = {
            item.number: self._mass(item)
            for item in self.items.values()
            if len(self._run(item, needed, options.get("cross_episodes"))) == needed
            and (stride == 1 or (item.place is not None and item.place % stride == 0))
        }
        drawable = sum(mass > 0 for mass in masses.values())
        wanted = 1 if options.get("replace", config["replace"]) else n
        if len(self.items) < config["min_size"] or drawable < wanted:
            raise WaitTimeoutError("too few items")
        return masses

    def sample(self, numbers, masses, beta, options):
        """The arrays of the batch whose rows start at `numbers`, which must be a possible draw."""
        config, drawn = self.config, [self.items[number] for number in numbers]
        chances = {number: mass / sum(masses.values()) for number, mass in masses.items() if mass}
        assert chances.keys() >= set(numbers)
        by_mass = config["sampler"] == "prioritized"
        if not options.get("replace", config["replace"]):
            assert len(set(numbers)) == len(numbers)
        elif by_mass and config["stratified"]:
            assert all(abs(numbers.count(k) - len(numbers) * p) < 2 for k, p in chances.items())
        beta = (config["beta"] if beta is None else beta) * by_mass
        weight = {number: (len(masses) * chance) ** -beta for number, chance in chances.items()}
        weights = np.array([weight[number] for number in numbers])
        divisors = {"batch": weights.max(), "buffer": max(weight.values()), "none": 1}
        for item in drawn:
            item.times_sampled += 1
        arrays = self.get(numbers) | self._rows(drawn, options)
        arrays["probabilities"] = np.array([chances[number] for number in numbers])
        arrays["weights"] = np.float32(weights / divisors[options.get("normalize", "batch")])
        self.counters["sampled"] += arrays["mask"].sum() if "mask" in arrays else len(drawn)
        used_up = [i.number for i in drawn if i.times_sampled == config["max_times_sampled"]]
        self._remove(used_up, "consumed")
        left_out = self.schema.keys() - options.get("fields", self.schema)
        return {name: array for name, array in arrays.items() if name not in left_out}

    def _step(self, item, options):
        """One step of a batch, which with `gamma` is an n-step transition."""
        if (gamma := options.get("gamma")) is None:
            return item.values
        run = self._run(item, options.get("n_step", 1))
        total = sum(gamma**k * step.values["reward"] for k, step in enumerate(run))
        last = {name: run[-1].values[name] for name in ("next_obs", *FLAGS)}
        discount = np.float32(0 if last["terminated"] else gamma ** len(run))
        return item.values | last | {"reward": total, "discounts": discount}

    def _rows(self, drawn, options):
        if (length := options.get("sequence_length")) is None:
            return _stack([self._step(item, options) for item in drawn])
        windows = []
        for first in drawn:
            steps = [
                self._step(item, options)
                | {"step_ids": item.number, "mask": True, "is_first": item.place == 0}
                for item in self._run(first, length, options.get("cross_episodes"))
            ]
            padding = {name: np.zeros_like(value) for name, value in steps[0].items()}
            window = _stack(steps + [padding | {"step_ids": -1}] * (length - len(steps)))
            windows.append(
                window | {name: window[name][0] for name in options.get("first_only", ())}
            )
        return _stack(windows)

    def get(self, numbers):
        items = [self.items[number] for number in numbers]
        return _stack([item.values for item in items]) | {
            "ids": np.array(numbers),
            "priorities": np.array([item.priority for item in items], np.float64),
            "times_sampled": np.array([item.times_sampled for item in items]),
            "probabilities": np.ones(len(items)),
            "weights": np.ones(len(items), np.float32),
        }


def _check(priorities):
    if priorities is not None and not all(0 <= priority < np.inf for priority in priorities):
        raise InvalidRequestError("a priority is not allowed")


def _stack(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
