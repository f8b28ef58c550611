"""A buffer: contents, a reader, a limiter, and the planning of what callers write."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.dtypes import NDArrayAny
from replayhub.protocol.errors import InvalidRequestError, SchemaError
from replayhub.protocol.schema import Schema, Shape
from replayhub.protocol.tree import Path, label
from replayhub.protocol.values import NO_ID, Value, check_priorities

from . import randomness
from .change import Change, Counters, Places
from .config import Config
from .contents import Contents
from .kernels import Floats, Ints, Mask, repeats
from .limiter import Limiter
from .reader import Reader
from .roles import Roles, find_roles
from .streams import Streams, ends, link


@dataclass(slots=True)
class Arrival:
    """Items that have been checked and wait to be stored."""

    schema: Schema
    roles: Roles
    count: int
    rows: dict[Path, NDArrayAny]
    priorities: Floats | None
    has_priority: Mask | None
    streams: Streams | None


class _Found(NamedTuple):
    slots: Ints
    # Where each of those slots' ids stood in the request.
    positions: Ints
    applied: int
    stale: int


class Buffer:
    """The `plan_*` methods check a call and work out its Change. Only `apply` changes anything."""

    def __init__(self, name: str, config: Config, seed: int, schema: Schema | None = None) -> None:
        self.name = name
        self._limiter = Limiter(config)
        self._evicting = randomness.Stream(seed, randomness.EVICTION)
        self.contents = Contents(name, config, schema, self._limiter.start())
        self.reader = Reader(self.contents, seed)
        self.apply = self.contents.apply

    @property
    def config(self) -> Config:
        return self.contents.config

    @property
    def schema(self) -> Schema | None:
        return self.contents.schema

    @property
    def counters(self) -> Counters:
        return self.contents.counters

    @property
    def size(self) -> int:
        return self.contents.slots.size

    def ids(self) -> Ints:
        return self.contents.slots.live_ids()

    def newest_id(self) -> int:
        slots = self.contents.slots
        return int(slots.ids[: slots.reach].max(initial=0))

    def check_config(self, config: Config) -> None:
        config.mass_rule.check(self.contents.slots.highest.first_key(default=0.0))

    def configure(self, config: Config) -> None:
        self._limiter = Limiter(config)
        self.contents.configure(config)
        self.apply(Change(self._limiter.adopt(self.counters)))

    def room(self) -> float:
        """How many items can be stored now."""
        return math.inf if self.contents.eviction else self.config.capacity - self.size

    def holds_stores(self) -> str | None:
        if self.size < self.config.min_size:
            return None
        return self._limiter.holds_stores(self.counters)

    def holds_samples(self) -> str | None:
        return self._limiter.holds_samples(self.counters)

    def receive(
        self,
        values: Mapping[Path, Value],
        lead: Shape,
        priorities: Floats | None = None,
        has_priority: Mask | None = None,
        streams: Streams | None = None,
    ) -> Arrival:
        """Check columns with the leading axis `lead`, or one item if that is empty."""
        names, count = self.config.roles, math.prod(lead)
        schema = self.schema or Schema.infer(values, len(lead), names.reward if names else None)
        roles = self.contents.roles if self.schema or not count else find_roles(names, schema)
        rows = schema.conform(values, lead, self.name)
        if not lead:
            rows = {path: row[None] for path, row in rows.items()}
        if priorities is not None:
            self.config.mass_rule.check(check_priorities(priorities))
        if streams and streams.whole and count > self.config.capacity:
            raise InvalidRequestError(
                f"an episode of {count} steps can never be whole in buffer {self.name!r}, "
                f"whose capacity is {self.config.capacity}"
            )
        if streams and streams.whole and (early := ends(rows, roles, count)[:-1]).any():
            raise SchemaError(
                f"an episode ends at its last step only, but step {early.argmax()} of these "
                f"{count} has a true end flag; store several episodes with writer().extend()"
            )
        return Arrival(schema, roles, count, rows, priorities, has_priority, streams)

    def plan_store(
        self, arrival: Arrival, first_id: int, count: int
    ) -> tuple[Change, messages.Cursors | None]:
        """Store the first `count` items of `arrival`, under consecutive ids."""
        held = self.contents
        priorities = self._initial_priorities(arrival)[:count]
        slots, evicted = self._find_room(priorities)
        ids = np.arange(first_id, first_id + count, dtype=np.int64)
        rows = {path: column[:count] for path, column in arrival.rows.items()}
        counters = replace(
            held.counters,
            inserted=held.counters.inserted + count,
            evicted=held.counters.evicted + evicted,
        )
        change, cursors = Change(counters, slots, ids, priorities, rows=rows), None
        if arrival.streams is not None:
            links = held.episodes.links
            linked = link(
                arrival.streams, rows, (first_id, count), arrival.roles, held.slots, links
            )
            change.places, change.ended, ended, change.finished, cursors = linked
            change.counters = replace(counters, episodes_ended=counters.episodes_ended + ended)
        if evicted and not (kept := repeats(slots)[0]).all():
            change.slots, change.ids, change.priorities = slots[kept], ids[kept], priorities[kept]
            change.rows = {path: column[kept] for path, column in rows.items()}
            change.places = change.places and Places(*(column[kept] for column in change.places))
        if not count:
            change.ids = change.priorities = change.rows = change.places = None
        elif held.schema is None:
            change.schema = arrival.schema
        return change, cursors

    def _find_room(self, priorities: Floats) -> tuple[Ints, int]:
        """A slot for each new item, and how many items that evicts."""
        held = self.contents
        slots = held.slots.vacant(min(len(priorities), held.config.capacity - held.slots.size))
        if len(slots) == len(priorities):
            return slots, 0
        assert held.eviction is not None, "a blocking buffer waits for room first"
        victims = held.eviction.victims(
            slots, priorities, lambda n: self._evicting.read(held.counters.evicted, n)
        )
        return np.concatenate([slots, victims]), len(victims)

    def _initial_priorities(self, arrival: Arrival) -> Floats:
        if arrival.priorities is not None and arrival.has_priority is None:
            return arrival.priorities
        initial = self.config.initial_priority
        default = (
            self.contents.slots.highest.first_key(default=1.0) if initial == "max" else initial
        )
        if arrival.priorities is None or arrival.has_priority is None:
            return np.full(arrival.count, default, np.float64)
        return np.where(arrival.has_priority, arrival.priorities, default)

    def plan_priorities(self, ids: Ints, priorities: Floats) -> tuple[Change, messages.Applied]:
        padding = ids == NO_ID
        real = np.where(padding, 0.0, priorities) if padding.any() else priorities
        self.config.mass_rule.check(check_priorities(real))
        found, counters = self._find_last(ids), self.counters
        counters = replace(
            counters,
            priority_updates=counters.priority_updates + found.applied,
            stale_updates=counters.stale_updates + found.stale,
        )
        change = Change(counters, found.slots, priorities=priorities[found.positions])
        return change, messages.Applied(found.applied, found.stale)

    def plan_update(
        self, ids: Ints, values: Mapping[Path, Value]
    ) -> tuple[Change, messages.Applied]:
        found = self._find_last(ids.reshape(-1))
        given = self.schema.conform_some(values, ids.shape, self.name) if self.schema else {}
        for path in given.keys() & self.contents.roles.flags:
            raise SchemaError(
                f"{label(path)} ends episodes, so it cannot be updated; a writer's end_episode() "
                "ends one after its last step was added"
            )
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

    def _find_last(self, ids: Ints) -> _Found:
        """The distinct live items among `ids`, each at its last position."""
        slots = self.contents.slots.find(ids)
        live = slots >= 0
        applied = int(np.count_nonzero(live))
        stale = 0 if applied == len(ids) else int(np.count_nonzero(ids != NO_ID)) - applied
        positions = (live & repeats(slots)[0]).nonzero()[0]
        return _Found(slots[positions], positions, applied, stale)
