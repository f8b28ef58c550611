"""Checks arriving items, and plans where they go and which items make way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import Value, check_priorities
from replayhub.protocol.errors import InvalidRequestError, SchemaError
from replayhub.protocol.limits import check_item_size

from ..change import NO_BLOBS, Blobs, Change, Places
from ..contents import Contents
from ..episodes.streams import Streams, ends, link
from ..kernels import Floats, Ints, Mask, is_run, repeats
from ..policies import randomness
from ..policies.eviction import DROP, Overflow
from ..storage.layout import Layout, Rows
from .byte_limit import Newcomers, added_bytes, displace

# Each eviction by size has a stretch of its random stream to itself.
_NOISE_PER_EVICTION = 1 << 40
_NO_SLOTS = np.empty(0, np.int64)


@dataclass(slots=True)
class Arrival:
    """Items that have been checked and wait to be stored."""

    layout: Layout
    count: int
    rows: Rows
    blobs: Blobs
    priorities: Floats | None
    has_priority: Mask | None
    streams: Streams | None

    def newcomers(self, count: int | None = None) -> Newcomers:
        numbers = self.layout.numbers(self.rows, self.count)[:count]
        return Newcomers(self.layout.plain_bytes, numbers, self.blobs)

    def bytes_alone(self) -> int:
        """What the items would take in an empty buffer."""
        return int(added_bytes(self.newcomers(), None)[-1])


class Storer:
    """Changes nothing. A store comes back as a Change."""

    def __init__(self, contents: Contents, seed: int) -> None:
        self._contents = contents
        self._evicting = randomness.Stream(seed, randomness.EVICTION)
        self._evicting_by_size = randomness.Stream(seed, randomness.EVICTION_BY_SIZE)

    def receive(
        self,
        values: Mapping[Path, Value],
        lead: Shape,
        priorities: Floats | None = None,
        has_priority: Mask | None = None,
        streams: Streams | None = None,
    ) -> Arrival:
        """Check columns with the leading axis `lead`, or one item if that is empty."""
        held, config, count = self._contents, self._contents.config, math.prod(lead)
        reward = config.roles.reward if config.roles else None
        schema = held.schema or Schema.infer(values, len(lead), reward)
        columns = schema.conform(values, lead, held.name)
        layout = (
            held.columns.layout if held.schema or not count else Layout(held.name, schema, config)
        )
        rows, blobs = layout.intake(columns, lead) if layout.schema else ({}, NO_BLOBS)
        if config.max_bytes and count:
            sizes = layout.raw_bytes + layout.variable_bytes(rows, blobs, count)
            check_item_size(int(sizes.max()), config.max_bytes, held.name)
        if priorities is not None:
            config.mass_rule.check(check_priorities(priorities))
        arrival = Arrival(layout, count, rows, blobs, priorities, has_priority, streams)
        if streams and streams.whole:
            self._check_episode(arrival)
        return arrival

    def _check_episode(self, arrival: Arrival) -> None:
        config, count = self._contents.config, arrival.count
        never = f"can never be whole in buffer {self._contents.name!r}"
        if count > config.capacity:
            raise InvalidRequestError(
                f"an episode of {count} steps {never}, whose capacity is {config.capacity}"
            )
        if config.max_bytes and (size := arrival.bytes_alone()) > config.max_bytes:
            raise InvalidRequestError(
                f"an episode of {size:,} bytes {never}, whose max_bytes is {config.max_bytes:,}"
            )
        if (early := ends(arrival.rows, arrival.layout.roles, count)[:-1]).any():
            raise SchemaError(
                f"an episode ends at its last step only, but step {early.argmax()} of these "
                f"{count} has a true end flag; store several episodes with writer().extend()"
            )

    def room(self, arrival: Arrival) -> int:
        """How many of the first items can be stored now."""
        held = self._contents
        if held.eviction:
            return arrival.count
        count = min(arrival.count, held.config.capacity - held.slots.size)
        if held.config.max_bytes is None or not count:
            return count
        spare = held.config.max_bytes - held.stored_bytes
        fitting = int(added_bytes(arrival.newcomers(count), held).searchsorted(spare, "right"))
        # A frame that does not compress takes a little more than its size was checked at.
        return fitting if held.slots.size else max(fitting, 1)

    def fill(self) -> messages.Fill:
        held, size = self._contents, self._contents.slots.size
        room, most = held.config.capacity - size, held.config.max_bytes
        each = held.stored_bytes / size if size else held.columns.layout.raw_bytes
        if most and each:
            fitting = int((most - held.stored_bytes) / each)
            # What eviction happens to leave free is no room.
            room = min(room, max(fitting - bool(held.eviction and held.columns.layout.indirect), 0))
        return messages.Fill(size, int(room))

    def plan(
        self, arrival: Arrival, first_id: int, count: int
    ) -> tuple[Change, messages.Cursors | None]:
        """Store the first `count` items of `arrival`, under consecutive ids."""
        held = self._contents
        priorities = self._initial_priorities(arrival)[:count]
        ids = np.arange(first_id, first_id + count, dtype=np.int64)
        rows = {path: column[:count] for path, column in arrival.rows.items()}
        change, cursors = Change(held.counters, ids=ids, priorities=priorities, rows=rows), None
        change.blobs, ended = arrival.blobs, 0
        if arrival.streams is not None:
            roles, links = arrival.layout.roles, held.episodes.links
            linked = link(arrival.streams, rows, (first_id, count), roles, held.slots, links)
            change.places, change.ended, ended, change.finished, cursors = linked
        if held.config.max_bytes and held.eviction and count:
            change.slots, kept, change.removed, evicted = self._room_by_size(arrival, priorities)
        else:
            change.slots, kept, evicted = self._room_by_count(priorities)
        change.counters = replace(
            held.counters,
            inserted=held.counters.inserted + count,
            evicted=held.counters.evicted + evicted,
            episodes_ended=held.counters.episodes_ended + ended,
        )
        if kept is not None:
            change.ids, change.priorities = ids[kept], priorities[kept]
            change.rows = {path: column[kept] for path, column in rows.items()}
            change.places = change.places and Places(*(column[kept] for column in change.places))
        if not count:
            change.ids = change.priorities = change.rows = change.places = None
        elif held.schema is None:
            change.schema = arrival.layout.schema
        return change, cursors

    def _room_by_count(self, priorities: Floats) -> tuple[Ints, Mask | None, int]:
        """A slot for each new item that stays, which those are unless all, and how many go."""
        held = self._contents
        count = len(priorities)
        empty = min(count, held.config.capacity - held.slots.size)
        filled = held.slots.vacant(empty) if empty else _NO_SLOTS
        if empty == count:
            return filled, None, 0
        assert held.eviction is not None, "a blocking buffer waits for room first"
        overflow = Overflow(filled, count - empty, priorities, held.counters, self._evicting)
        victims = held.eviction.victims(overflow)
        slots = np.concatenate([filled, victims]) if empty else victims
        if is_run(slots) and slots[0] != DROP:
            return slots, None, overflow.count
        kept = repeats(slots)[0] & (slots != DROP)
        return (slots, None, overflow.count) if kept.all() else (slots[kept], kept, overflow.count)

    def _room_by_size(
        self, arrival: Arrival, priorities: Floats
    ) -> tuple[Ints, Mask | None, Ints | None, int]:
        """Like `_room_by_count`, and the slots that are left empty."""
        victims, kept = self._displace(arrival.newcomers(len(priorities)), priorities)
        staying = int(np.count_nonzero(kept))
        vacant = self._contents.slots.vacant(max(staying - len(victims), 0))
        return (
            np.concatenate([victims[:staying], vacant]),
            None if staying == len(kept) else kept,
            victims[staying:] if len(victims) > staying else None,
            len(victims) + len(kept) - staying,
        )

    def _displace(self, new: Newcomers, priorities: Floats) -> tuple[Ints, Mask]:
        held = self._contents
        position = held.counters.evicted * _NOISE_PER_EVICTION
        return displace(held, new, priorities, lambda n: self._evicting_by_size.read(position, n))

    def plan_trim(self) -> Change | None:
        """Evict what no longer fits `max_bytes`, after an update has made items larger."""
        held, layout = self._contents, self._contents.columns.layout
        if not held.eviction or held.stored_bytes <= (held.config.max_bytes or math.inf):
            return None
        nobody = Newcomers(layout.plain_bytes, np.empty((0, layout.references), np.int32), NO_BLOBS)
        victims, _ = self._displace(nobody, np.empty(0))
        counters = replace(held.counters, evicted=held.counters.evicted + len(victims))
        return Change(counters, removed=victims)

    def _initial_priorities(self, arrival: Arrival) -> Floats:
        if arrival.priorities is not None and arrival.has_priority is None:
            return arrival.priorities
        held = self._contents
        initial = held.config.initial_priority
        default = held.slots.ceiling.largest(default=1.0) if initial == "max" else initial
        if arrival.priorities is None or arrival.has_priority is None:
            return np.full(arrival.count, default, np.float64)
        return np.where(arrival.has_priority, arrival.priorities, default)
