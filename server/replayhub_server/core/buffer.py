"""A buffer: columns, a sampler, an eviction rule and a limiter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.arrays import pack, pack_tree
from replayhub.protocol.dtypes import NDArrayAny
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import MAX_REPLY_BYTES, check_count, too_large
from replayhub.protocol.schema import Schema, Shape
from replayhub.protocol.tree import Path
from replayhub.protocol.values import NO_ID, Value, check_priorities

from . import randomness
from .capture import Capture
from .change import Change
from .columns import Columns
from .config import Config
from .eviction import EVICTIONS
from .kernels import Floats, Ints, Mask, repeats
from .limiter import Limiter
from .samplers import SAMPLERS, Draw, Query, certain
from .slots import BYTES_PER_SLOT, Slots

# A row's id, weight, probability, priority and count.
_ROW_EXTRAS = 36


@dataclass(slots=True)
class Arrival:
    """Items that have been checked and wait to be stored."""

    schema: Schema
    count: int
    rows: dict[Path, NDArrayAny]
    priorities: Floats | None
    has_priority: Mask | None


class _Found(NamedTuple):
    slots: Ints
    # Where each of those slots' ids stood in the request.
    positions: Ints
    applied: int
    stale: int


def footprint(capacity: int, schema: Schema | None) -> int:
    """The most memory that a buffer takes, once it is full."""
    return capacity * (BYTES_PER_SLOT + (schema.item_bytes if schema else 0))


class Buffer:
    """The `plan_*` methods check a call and work out its Change. Only `apply` changes anything."""

    def __init__(self, name: str, config: Config, seed: int, schema: Schema | None = None) -> None:
        self.name = name
        self.config = config
        self.schema = schema
        self.capture: Capture | None = None
        self._limiter = Limiter(config)
        self._mass_rule = config.mass_rule
        self._sampling = randomness.Stream(seed, randomness.SAMPLING)
        self._evicting = randomness.Stream(seed, randomness.EVICTION)
        self._shuffling = randomness.Stream(seed, randomness.EPOCHS)
        self.counters = self._limiter.start()
        self._start_empty()

    def _start_empty(self) -> None:
        self._slots = Slots(self.config.capacity, self._mass_rule)
        self._columns = Columns(self.schema, self.config.capacity)
        self._sampler = SAMPLERS[self.config.sampler](self._slots)
        rule = EVICTIONS[self.config.eviction]
        self._eviction = rule(self._slots) if rule else None
        self._highest = self._slots.highest

    @property
    def size(self) -> int:
        return self._slots.size

    @property
    def memory_bytes(self) -> int:
        return footprint(self._slots.reach, self.schema)

    def apply(self, change: Change) -> None:
        if self.capture is not None:
            self.capture.preserve(change)
        if change.schema is not None:
            self._columns = Columns(change.schema, self.config.capacity)
            self.schema = change.schema
        if change.cleared:
            self._start_empty()
        if change.rows is not None:
            self._columns.write(change.slots, change.rows)
        self._slots.apply(change)
        self.counters = change.counters

    def start_capture(self) -> Capture:
        item_bytes = self.schema.item_bytes if self.schema else 0
        self.capture = Capture(self._slots, self._columns, item_bytes, self.counters)
        return self.capture

    def check_config(self, config: Config) -> None:
        config.mass_rule.check(self._highest.first_key(default=0.0))

    def configure(self, config: Config) -> None:
        self.config = config
        self._limiter = Limiter(config)
        self.counters = self._limiter.adopt(self.counters)
        if config.mass_rule != self._mass_rule:
            self._mass_rule = config.mass_rule
            self._slots.remeasure(self._mass_rule)

    def receive(
        self,
        values: Mapping[Path, Value],
        lead: Shape,
        priorities: Floats | None = None,
        has_priority: Mask | None = None,
    ) -> Arrival:
        """Check columns with the leading axis `lead`, or one item if that is empty."""
        schema = self.schema or Schema.infer(values, len(lead))
        rows = schema.conform(values, lead, self.name)
        if not lead:
            rows = {path: row[None] for path, row in rows.items()}
        if priorities is not None:
            self._mass_rule.check(check_priorities(priorities))
        return Arrival(schema, math.prod(lead), rows, priorities, has_priority)

    def room(self) -> float:
        """How many items can be stored now."""
        return math.inf if self._eviction else self.config.capacity - self.size

    def holds_stores(self) -> str | None:
        if self.size < self.config.min_size:
            return None
        return self._limiter.holds_stores(self.counters)

    def plan_store(self, arrival: Arrival, first_id: int, count: int) -> Change:
        """Store the first `count` items of `arrival`, under consecutive ids."""
        ids = np.arange(first_id, first_id + count, dtype=np.int64)
        rows = {path: column[:count] for path, column in arrival.rows.items()}
        priorities = self._initial_priorities(arrival)[:count]
        slots = self._slots.vacant(min(count, self.config.capacity - self.size))
        evicted = count - len(slots)
        if evicted:
            assert self._eviction is not None, "a blocking buffer waits for room first"
            victims = self._eviction.victims(
                slots, priorities, lambda n: self._evicting.read(self.counters.evicted, n)
            )
            slots = np.concatenate([slots, victims])
            if not (kept := repeats(slots)[0]).all():
                slots, ids, priorities = slots[kept], ids[kept], priorities[kept]
                rows = {path: column[kept] for path, column in rows.items()}
        counters = replace(
            self.counters,
            inserted=self.counters.inserted + count,
            evicted=self.counters.evicted + evicted,
        )
        schema = arrival.schema if self.schema is None else None
        return Change(counters, slots, ids, priorities, rows=rows, schema=schema)

    def _initial_priorities(self, arrival: Arrival) -> Floats:
        if arrival.priorities is not None and arrival.has_priority is None:
            return arrival.priorities
        initial = self.config.initial_priority
        default = self._highest.first_key(default=1.0) if initial == "max" else initial
        if arrival.priorities is None or arrival.has_priority is None:
            return np.full(arrival.count, default, np.float64)
        return np.where(arrival.has_priority, arrival.priorities, default)

    def query(self, request: messages.Sample, reply_limit: int = MAX_REPLY_BYTES) -> Query:
        """Check a sample request. One that could never be served fails here."""
        config = self.config
        n = check_count(request.n, "the batch size")
        beta = config.beta if request.beta is None else request.beta
        if not 0 <= beta < math.inf:
            raise InvalidRequestError(f"beta is {beta}, but must be finite and not negative")
        if request.replace and (option := config.why_distinct()):
            raise InvalidRequestError(
                f"replace=True cannot work in buffer {self.name!r}: its {option} never repeats"
            )
        with_replacement = config.replace if request.replace is None else request.replace
        if not with_replacement and n > config.capacity:
            raise InvalidRequestError(
                f"a batch of {n} distinct items can never be drawn from buffer {self.name!r}, "
                f"whose capacity is {config.capacity}"
            )
        paths = self._reply_paths(request.fields, n, reply_limit)
        return Query(n, beta, with_replacement, request.normalize, config.stratified, paths)

    def lacks_items(self, query: Query) -> str | None:
        size, drawable = self.size, self._sampler.drawable()
        if size < self.config.min_size:
            return f"it holds {size} items and min_size is {self.config.min_size}"
        if not drawable:
            return f"all of its {size} items have a priority of 0, so none can be drawn"
        if not query.replace and drawable < query.n:
            some = "" if drawable == size else f", {drawable} of them with a priority above 0,"
            return f"it holds {size} items{some} and the batch needs {query.n} distinct ones"
        return None

    def holds_samples(self) -> str | None:
        return self._limiter.holds_samples(self.counters)

    def plan_sample(self, query: Query) -> tuple[Change, messages.Rows]:
        draw = self._sampler.draw(query, self._sampling.read(self.counters.draws, 2 * query.n))
        times = self._slots.times_sampled[draw.slots] + repeats(draw.slots)[1]
        most = self.config.max_times_sampled
        spent = None if most is None else draw.slots[times >= most]
        counters = replace(
            self.counters,
            draws=self.counters.draws + 2 * query.n,
            sampled=self.counters.sampled + query.n,
            consumed=self.counters.consumed + (0 if spent is None else len(spent)),
        )
        change = Change(
            counters, draw.slots, times_sampled=times, removed=spent, lasting=most is not None
        )
        return change, self._rows(draw, times, query.paths, stale=0)

    def plan_priorities(self, ids: Ints, priorities: Floats) -> tuple[Change, messages.Applied]:
        padding = ids == NO_ID
        real = np.where(padding, 0.0, priorities) if padding.any() else priorities
        self._mass_rule.check(check_priorities(real))
        found = self._find_last(ids)
        counters = replace(
            self.counters,
            priority_updates=self.counters.priority_updates + found.applied,
            stale_updates=self.counters.stale_updates + found.stale,
        )
        change = Change(counters, found.slots, priorities=priorities[found.positions])
        return change, messages.Applied(found.applied, found.stale)

    def plan_update(
        self, ids: Ints, values: Mapping[Path, Value]
    ) -> tuple[Change, messages.Applied]:
        found = self._find_last(ids.reshape(-1))
        given = self.schema.conform_some(values, ids.shape, self.name) if self.schema else {}
        rows = {
            path: column.reshape(ids.size, *column.shape[ids.ndim :])[found.positions]
            for path, column in given.items()
        }
        counters = replace(self.counters, stale_updates=self.counters.stale_updates + found.stale)
        return Change(counters, found.slots, rows=rows), messages.Applied(
            found.applied, found.stale
        )

    def plan_delete(self, ids: Ints) -> tuple[Change, messages.Applied]:
        found = self._find_last(ids)
        count = len(found.slots)
        counters = replace(self.counters, deleted=self.counters.deleted + count)
        # An id given twice is gone by its second turn.
        result = messages.Applied(count, found.stale + found.applied - count)
        return Change(counters, removed=found.slots), result

    def plan_clear(self) -> Change:
        counters = replace(self.counters, deleted=self.counters.deleted + self.size)
        return Change(counters, cleared=True)

    def plan_epoch(self) -> tuple[Change, Ints]:
        ids = self.ids()
        randomness.shuffle(ids, self._shuffling.read(self.counters.epochs, len(ids)))
        counters = replace(self.counters, epochs=self.counters.epochs + len(ids))
        return Change(counters, lasting=False), ids

    def ids(self) -> Ints:
        return self._slots.live_ids()

    def holds_any(self, ids: Ints) -> bool:
        return bool((self._slots.find(ids) >= 0).any())

    def occupies(self, slots: Ints) -> bool:
        return bool(self._slots.ids[slots].all())

    def newest_id(self) -> int:
        return int(self._slots.ids[: self._slots.reach].max(initial=0))

    def get(self, ids: Ints, fields: messages.FieldNames | None = None) -> messages.Rows:
        slots = self._slots.find(ids[ids != NO_ID])
        live = slots[slots >= 0]
        paths = self._reply_paths(fields, len(live), MAX_REPLY_BYTES)
        times = self._slots.times_sampled[live]
        return self._rows(certain(live), times, paths, stale=len(slots) - len(live))

    def _find_last(self, ids: Ints) -> _Found:
        """The distinct live items among `ids`, each at its last position."""
        slots = self._slots.find(ids)
        live = slots >= 0
        applied = int(np.count_nonzero(live))
        stale = 0 if applied == len(ids) else int(np.count_nonzero(ids != NO_ID)) - applied
        positions = (live & repeats(slots)[0]).nonzero()[0]
        return _Found(slots[positions], positions, applied, stale)

    def _reply_paths(
        self, fields: messages.FieldNames | None, count: int, limit: int
    ) -> list[Path]:
        if self.schema is None:
            return []
        paths = self.schema.select(fields)
        size = count * (_ROW_EXTRAS + sum(self.schema.field_bytes[path] for path in paths))
        if size > limit:
            cure = "ask for fewer items or fields"
            raise too_large(f"a reply of {count} items", size, limit, cure)
        return paths

    def _rows(self, draw: Draw, times: Ints, paths: list[Path], stale: int) -> messages.Rows:
        return messages.Rows(
            items=pack_tree(self._columns.read(draw.slots, paths)),
            ids=pack(self._slots.ids[draw.slots]),
            weights=pack(draw.weights),
            probabilities=pack(draw.probabilities),
            priorities=pack(self._slots.priorities[draw.slots]),
            times_sampled=pack(times),
            stale=stale,
        )
