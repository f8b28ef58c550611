"""Checks new items, and plans which slots they take and which items are evicted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import Value, check_priorities
from replayhub.protocol.errors import InvalidRequestError, SchemaError
from replayhub.protocol.limits import MAX_DROPS, check_item_size

from .. import scratch
from ..change import NO_BLOBS, Blobs, Change, RolloutChange, StepPositions
from ..contents import Contents
from ..episodes.streams import CheckedStreams, ends, link
from ..kernels import Floats, Ints, Mask, distinct, is_last, is_run
from ..policies import randomness
from ..policies.eviction import DROP, Overflow
from ..rollouts.drop_log import record_drops
from ..rollouts.keys import new_keys
from ..rollouts.tracker import is_below
from ..storage.arena import Arena
from ..storage.defaults import Defaults
from ..storage.layout import FieldArrays, StorageLayout
from . import reshaping
from .byte_limit import NewItemSizes, added_bytes, displace
from .form import FittingRows, Form
from .group_bytes import check_new_members
from .group_eviction import displace_groups, groups_over_limit
from .new_items import NewItems, fill_late_fields

# Each eviction by size has its own range of the random sequence.
_NOISE_PER_EVICTION = 1 << 40
_BYTES_PER_KEY = 256
_NO_SLOTS = np.empty(0, np.int64)


class Storer:
    """Plans stores. It changes nothing itself, and returns each store as a Change."""

    def __init__(self, contents: Contents, seed: int) -> None:
        self._contents = contents
        self._follow_layout()
        self._evicting = randomness.RandomSequence(seed, randomness.EVICTION)
        self._evicting_by_size = randomness.RandomSequence(seed, randomness.EVICTION_BY_SIZE)

    def fitting_rows(self, leaves: Sequence[Leaf]) -> FittingRows | None:
        """The leaves as `prepare` takes them without converting, if they have that form."""
        if self._is_outdated():
            self._follow_layout()
        return self._form.match(leaves)

    def _is_outdated(self) -> bool:
        contents, defaults = self._contents, self._defaults
        return (
            defaults.layout is not contents.columns.layout or defaults.added is not contents.added
        )

    def _follow_layout(self) -> None:
        layout, added = self._contents.columns.layout, self._contents.added
        self._defaults = Defaults(layout, added)
        self._form = Form(layout, self._defaults.paths)

    def prepare(
        self,
        values: Mapping[Path, Value] | FittingRows,
        lead: Shape,
        priorities: Floats | None = None,
        has_priority: Mask | None = None,
        streams: CheckedStreams | None = None,
        masks: Mapping[Path, Mask] | None = None,
    ) -> NewItems:
        """Check columns with the leading axis `lead`, or one item if that is empty.

        `masks` say which items lack a late or added field that is among the columns.
        """
        contents, config, count = self._contents, self._contents.config, math.prod(lead)
        rows: FieldArrays
        if isinstance(values, FittingRows):
            layout, rows, blobs = contents.columns.layout, values, values.blobs
        else:
            layout, rows, blobs = self._convert(values, lead)
        if contents.added:
            if self._is_outdated():
                self._follow_layout()
            blobs = self._defaults.fill(rows, blobs, count, masks or {})
            masks = {p: mask for p, mask in (masks or {}).items() if p not in self._defaults.paths}
        missing = keys = None
        if (layout.completes_later or masks) and count:
            missing = fill_late_fields(layout, rows, count, masks or {})
            if config.group_by:
                scratch.need(_BYTES_PER_KEY * count, count)
                keys = new_keys(layout, rows, blobs)
        if config.max_bytes and count:
            sizes = layout.raw_bytes + layout.variable_bytes(rows, blobs, count)
            check_item_size(int(sizes.max()), config.max_bytes, contents.name)
        if priorities is not None:
            contents.slots.rule.check(check_priorities(priorities))
        new_items = NewItems(
            layout, count, rows, blobs, priorities, has_priority, streams, missing, keys
        )
        if keys and config.max_bytes:
            check_new_members(contents, new_items)
        if streams and streams.whole:
            self._check_episode(new_items)
        return new_items

    def _convert(
        self, values: Mapping[Path, Value], lead: Shape
    ) -> tuple[StorageLayout, FieldArrays, Blobs]:
        contents, config = self._contents, self._contents.config
        reward = config.roles.reward if config.roles else None
        schema = contents.schema or Schema.infer(values, len(lead), reward)
        columns = schema.conform(values, lead, contents.name, [one.path for one in contents.added])
        layout = (
            contents.columns.layout
            if contents.schema or not math.prod(lead)
            else StorageLayout(contents.name, schema, config)
        )
        if not layout.schema:
            return layout, {}, NO_BLOBS
        rows, blobs = layout.to_rows(columns, lead, contents.columns.arena)
        if config.max_bytes and blobs.bases.any():
            # Stored bases cost nothing now, but must not be why the items could never fit alone.
            excess = math.prod(lead) * layout.plain_bytes + len(blobs.data) - config.max_bytes
            if 0 < excess <= blobs.sizes[distinct(blobs.bases[blobs.bases > 0]) - 1].sum():
                rows, blobs = layout.to_rows(columns, lead, Arena())
        return layout, rows, blobs

    def _check_episode(self, new_items: NewItems) -> None:
        config, count = self._contents.config, new_items.count
        never = f"can never be whole in buffer {self._contents.name!r}"
        if count > config.capacity:
            raise InvalidRequestError(
                f"an episode of {count} steps {never}, whose capacity is {config.capacity}"
            )
        if config.max_bytes and (size := new_items.bytes_alone()) > config.max_bytes:
            raise InvalidRequestError(
                f"an episode of {size:,} bytes {never}, whose max_bytes is {config.max_bytes:,}"
            )
        if (early := ends(new_items.rows, new_items.layout.roles, count, whole=True)[:-1]).any():
            raise SchemaError(
                f"an episode ends at its last step only, but step {early.argmax()} of these "
                f"{count} has a true end flag; store several episodes with writer().extend()"
            )

    def room(self, new_items: NewItems) -> int:
        """How many of the first items can be stored now."""
        contents = self._contents
        if contents.eviction:
            return new_items.count
        count = min(new_items.count, contents.config.capacity - contents.slots.size)
        if contents.config.max_bytes is None or not count:
            return count
        spare = contents.config.max_bytes - contents.stored_bytes
        fitting = int(added_bytes(new_items.sizes(count), contents).searchsorted(spare, "right"))
        # A frame that does not compress takes a little more than its size was checked at.
        return fitting if contents.slots.size else max(fitting, 1)

    def fill(self) -> messages.Fill:
        contents, size = self._contents, self._contents.slots.size
        room, most = contents.config.capacity - size, contents.config.max_bytes
        layout, schema = contents.columns.layout, contents.schema
        each = contents.stored_bytes / size if size else schema and schema.fixed_bytes
        if most and each:
            fitting = int((most - contents.stored_bytes) / each)
            # The few bytes that an eviction leaves over do not count as room.
            fitting -= bool(contents.eviction and len(layout.indirect) > len(layout.wide))
            room = min(room, max(fitting, 0))
        return messages.Fill(size, int(room))

    def plan(
        self, new_items: NewItems, first_id: int, count: int
    ) -> tuple[Change, messages.Cursors | None]:
        """Store the first `count` items of `new_items`, under consecutive ids."""
        contents = self._contents
        priorities, rows = self._initial_priorities(new_items), dict(new_items.rows)
        if count < new_items.count:
            priorities = priorities[:count]
            rows = {path: column[:count] for path, column in rows.items()}
        ids = np.arange(first_id, first_id + count, dtype=np.int64)
        change = Change(contents.counters, ids=ids, priorities=priorities, rows=rows)
        change.blobs, ended, cursors = new_items.blobs, 0, None
        if new_items.streams is not None:
            roles, links = new_items.layout.roles, contents.episodes.links
            if roles.reward in new_items.layout.rollout_fields.late:
                # An episode's return would lack the rewards that come later.
                roles = dataclasses.replace(roles, reward=None)
            linked = link(new_items.streams, rows, (first_id, count), roles, contents.slots, links)
            change.positions, change.ended = linked.positions, linked.ended
            change.truncates_agents = roles.truncated in roles.agent_flags
            change.finished, ended, cursors = linked.finished, linked.episodes, linked.cursors
            change.unlisted_faulty = linked.unlisted_faulty
        if contents.tracker and count:
            kept, evicted = self._place_tracked(change, new_items, ids, priorities)
        else:
            kept, evicted = self._place(change, new_items, priorities)
        change.counters = replace(
            change.counters,
            inserted=contents.counters.inserted + count,
            evicted=contents.counters.evicted + evicted,
            episodes_ended=contents.counters.episodes_ended + ended,
        )
        if kept is not None:
            change.ids, change.priorities = ids[kept], priorities[kept]
            change.rows = {path: column[kept] for path, column in rows.items()}
            change.positions = change.positions and StepPositions(
                *(column[kept] for column in change.positions)
            )
        if not count:
            change.ids = change.priorities = change.rows = change.positions = None
        elif contents.schema is None:
            change.schema = new_items.layout.schema
        return change, cursors

    def _place(
        self, change: Change, new_items: NewItems, priorities: Floats
    ) -> tuple[Mask | None, int]:
        """Sets the change's slots and removals, for as many items as there are priorities.

        Returns which of those stay (None for all), and how many items are evicted.
        """
        contents = self._contents
        if not (
            contents.eviction and (new_items.keys or contents.config.max_bytes) and len(priorities)
        ):
            change.slots, kept, evicted = self._room_by_count(priorities)
            return kept, evicted
        if new_items.keys:
            victims, kept = displace_groups(contents, new_items.keys, priorities, self._noise)
        else:
            sizes = new_items.sizes(len(priorities))
            victims, kept = displace(contents, sizes, priorities, self._noise)
        staying = int(np.count_nonzero(kept))
        vacant = contents.slots.vacant(max(staying - len(victims), 0))
        change.slots = np.concatenate([victims[:staying], vacant])
        change.removed = victims[staying:] if len(victims) > staying else None
        return None if staying == len(kept) else kept, len(victims) + len(kept) - staying

    def _place_tracked(
        self, change: Change, new_items: NewItems, ids: Ints, priorities: Floats
    ) -> tuple[Mask | None, int]:
        """Like `_place`. Single items that are stale already are dropped, and so evict nothing."""
        count, rollouts = len(ids), RolloutChange()
        if (stale := self._stale_on_arrival(new_items, count)) is None:
            kept, evicted = self._place(change, new_items, priorities)
        else:
            kept, gone = ~stale, ids[stale]
            fresh = new_items.select(np.pad(kept, (0, new_items.count - count)))
            staying, evicted = self._place(change, fresh, priorities[kept])
            kept[kept] = True if staying is None else staying
            log, keys = self._contents.drop_log, gone[-MAX_DROPS:].tolist()
            change.counters, rollouts.drops = record_drops(
                log, change.counters, "stale", len(gone), len(gone), keys
            )
        if new_items.missing is not None:
            rollouts.missing = new_items.missing[:count][slice(None) if kept is None else kept]
        if rollouts.drops or rollouts.missing is not None:
            change.rollouts = rollouts
        return kept, evicted

    def _stale_on_arrival(self, new_items: NewItems, count: int) -> Mask | None:
        least, fields = self._contents.config.min_version, new_items.layout.rollout_fields
        if least is None or fields.version is None or new_items.keys:
            return None
        stale = is_below(new_items.rows[fields.version][:count], least)
        if new_items.missing is not None:
            stale &= new_items.missing[:count] & fields.bit(fields.version) == 0
        return stale if stale.any() else None

    def _room_by_count(self, priorities: Floats) -> tuple[Ints, Mask | None, int]:
        """The slots of the new items that stay, a mask of those (None for all), and evictions."""
        contents, count = self._contents, len(priorities)
        empty = min(count, contents.config.capacity - contents.slots.size)
        filled = contents.slots.vacant(empty) if empty else _NO_SLOTS
        if empty == count:
            return filled, None, 0
        assert contents.eviction is not None, "a blocking buffer waits for room first"
        overflow = Overflow(filled, count - empty, priorities, contents.counters, self._evicting)
        victims = contents.eviction.victims(overflow)
        slots = np.concatenate([filled, victims]) if empty else victims
        if is_run(slots) and slots[0] != DROP:
            return slots, None, overflow.count
        kept = is_last(slots) & (slots != DROP)
        return (slots, None, overflow.count) if kept.all() else (slots[kept], kept, overflow.count)

    def _noise(self, count: int) -> Floats:
        position = self._contents.counters.evicted * _NOISE_PER_EVICTION
        return self._evicting_by_size.read(position, count)

    def plan_trim(self) -> Change | None:
        """Evict what no longer fits `max_bytes`, after an update, or a store of groups."""
        contents, layout = self._contents, self._contents.columns.layout
        limit = contents.config.max_bytes or math.inf
        if not contents.eviction or contents.stored_bytes <= limit:
            return None
        if contents.config.group_by:
            victims = groups_over_limit(contents, int(contents.stored_bytes - limit), self._noise)
        else:
            no_blobs = np.empty((0, layout.references), np.int32)
            no_items = NewItemSizes(layout.plain_bytes, no_blobs, NO_BLOBS)
            victims, _ = displace(contents, no_items, np.empty(0), self._noise)
        counters = replace(contents.counters, evicted=contents.counters.evicted + len(victims))
        return Change(counters, removed=victims)

    def plan_resize(self, capacity: int) -> Change:
        return reshaping.plan_resize(self._contents, capacity, self._noise)

    def plan_room(self, adding: Change) -> Change | None:
        """What must go before a Change that adds a field."""
        return reshaping.plan_room(self._contents, adding, self._noise)

    def _initial_priorities(self, new_items: NewItems) -> Floats:
        if new_items.priorities is not None and new_items.has_priority is None:
            return new_items.priorities
        contents = self._contents
        initial = contents.config.initial_priority
        default = contents.slots.priority_max.largest(default=1.0) if initial == "max" else initial
        if new_items.priorities is None or new_items.has_priority is None:
            # Several times quicker than np.full.
            (priorities := np.empty(new_items.count)).fill(default)
            return priorities
        return np.where(new_items.has_priority, new_items.priorities, default)
