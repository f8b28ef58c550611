"""A buffer: contents, a reader, a storer, a limiter, and the planning of changes by id."""

import math
from collections.abc import Mapping, Set

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, label
from replayhub.protocol.data.values import NO_ID, Value, check_priorities
from replayhub.protocol.errors import ConflictError, LimitedShardError, SchemaError
from replayhub.protocol.limits import check_item_size

from .change import Blobs, Change, Counters, RolloutChange
from .config import Config
from .contents import Contents
from .kernels import Floats, Ints, find_last, kernel
from .rollouts.report import rollout_info, version_spread
from .rollouts.tracker import IN_STEP
from .sampling.reader import Reader
from .sampling.walk import walk_page
from .storage.layout import FieldArrays
from .storage.rollout_fields import find_rollout_fields
from .storing.costs import need_to_delete
from .storing.group_bytes import check_updated_members
from .storing.storer import Storer
from .taking.drops import plan_judged
from .taking.leases import Leases
from .taking.steps import Steps


class _Matches(Struct):
    slots: Ints
    # Where each of those slots' ids stood in the request.
    indexes: Ints
    applied: int
    stale: int


@kernel("UniTuple(i8, 3)(i8[::1], i8[::1], i8[::1])")
def _keep_last_live(ids: Ints, slots: Ints, indexes: Ints) -> tuple[int, int, int]:
    """Moves each live slot's last mention to the front, and notes where it stood in `indexes`.

    Returns how many those are, how many ids are live, and how many are stale.
    """
    find_last(slots, indexes)
    kept = live = stale = 0
    for i in range(len(slots)):
        if slots[i] < 0:
            stale += ids[i] != NO_ID
            continue
        live += 1
        if indexes[i] == i:
            slots[kept], indexes[kept] = slots[i], i
            kept += 1
    return kept, live, stale


@kernel("Tuple((i8, i8, i8, f8))(i8[::1], f8[::1], i8[::1], f8[::1])")
def _keep_priorities(
    ids: Ints, priorities: Floats, slots: Ints, kept_priorities: Floats
) -> tuple[int, int, int, float]:
    """Like `_keep_last_live`, and gives those slots' priorities.

    Also returns the largest priority that is not padding's: infinite if one is not allowed.
    """
    largest = 0.0
    for i in range(len(ids)):
        if ids[i] != NO_ID:
            largest = max(largest, priorities[i]) if priorities[i] >= 0 else np.inf
    indexes = np.empty(len(ids), np.int64)
    kept, live, stale = _keep_last_live(ids, slots, indexes)
    for i in range(kept):
        kept_priorities[i] = priorities[indexes[i]]
    return kept, live, stale, largest


class Buffer:
    """The `plan_*` methods check a call and work out its Change. Only `apply` changes anything."""

    def __init__(self, name: str, config: Config, seed: int, schema: Schema | None = None) -> None:
        self.name = name
        self.limiter = config.limiter()
        self.contents = Contents(name, config, schema, self.limiter.start())
        self.reader, self.storer = Reader(self.contents, seed), Storer(self.contents, seed)
        self.leases = Leases(self.contents, self.reader)
        self.steps = Steps(self.contents, self.reader)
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
        self.reader.need_for_every_slot()
        return self.contents.slots.live_ids()

    def newest_id(self) -> int:
        return self.contents.slots.newest_id()

    def walk_page(self, request: messages.Walk) -> messages.Walked:
        self.reader.need_for_every_slot()
        return walk_page(self.contents, request)

    def check_config(self, config: Config) -> None:
        config.mass_rule.check(self.contents.slots.priority_max.largest(default=0.0))
        find_rollout_fields(config, self.schema)

    def configure(self, config: Config) -> None:
        """All options but the capacity, which only a Change can alter."""
        config = config.with_capacity(self.config.capacity)
        self.limiter = config.limiter()
        self.contents.configure(config)
        self.apply(Change(self.limiter.adopt(self.counters)))

    def rollout_info(self, *, versions: bool = True) -> messages.RolloutInfo | None:
        """A thread may be changing the buffer meanwhile. `versions` takes a pass over the items."""
        contents = self.contents
        if (tracker := contents.tracker) is None:
            return None
        return rollout_info(tracker, contents.holds, version_spread(tracker) if versions else None)

    def plan_follow_up(self) -> Change | None:
        """What earlier changes have made necessary: drops, and evictions to fit `max_bytes`."""
        return plan_judged(self.contents) or self.storer.plan_trim()

    def why_stores_wait(self, admitted: bool = False) -> str | None:
        contents = self.contents
        if contents.config.shard:
            self.check_admitted(admitted)
            return None
        if contents.slots.size < contents.config.min_size:
            return None
        return self.limiter.why_stores_wait(contents.counters)

    def why_samples_wait(self, admitted: bool = False) -> str | None:
        if self.contents.config.shard:
            self.check_admitted(admitted)
            return None
        return self.limiter.why_samples_wait(self.contents.counters)

    def check_admitted(self, admitted: bool) -> None:
        """For a shard, whose clients apply the limiter. It refuses those who do not."""
        if self.limiter.ratio and not admitted:
            raise LimitedShardError(
                f"buffer {self.name!r} has shards and samples_per_insert={self.limiter.ratio:g}, "
                "which this client's replayhub is too old for: upgrade it, or configure "
                "samples_per_insert=None"
            )

    def plan_priorities(self, ids: Ints, priorities: Floats) -> tuple[Change, messages.Applied]:
        contents = self.contents
        slots, values = contents.slots.find(ids), np.empty(len(ids))
        kept, applied, stale, largest = _keep_priorities(ids, priorities, slots, values)
        if not largest < math.inf:
            check_priorities(np.where(ids == NO_ID, 0.0, priorities))
        contents.slots.rule.check(largest)
        counters = replace(
            contents.counters,
            priority_updates=contents.counters.priority_updates + applied,
            stale_updates=contents.counters.stale_updates + stale,
        )
        change = Change(counters, slots[:kept], priorities=values[:kept])
        return change, messages.Applied(applied, stale)

    def plan_update(
        self, ids: Ints, values: Mapping[Path, Value]
    ) -> tuple[Change, messages.Applied]:
        found = self._find_last(ids.reshape(-1))
        given = self.schema.conform_some(values, ids.shape, self.name) if self.schema else {}
        self._check_updatable(given.keys(), found.slots)
        columns, tracker = self.contents.columns, self.contents.tracker
        rows, blobs = columns.layout.to_rows(given, ids.shape, columns.arena)
        rows = {path: column[found.indexes] for path, column in rows.items()}
        self._check_sizes(found.slots, rows, blobs)
        counters = replace(self.counters, stale_updates=self.counters.stale_updates + found.stale)
        change = Change(counters, found.slots, rows=rows, blobs=blobs)
        if tracker and (filled := sum(map(tracker.fields.bit, rows))):
            missing = tracker.missing[found.slots]
            change.rollouts = RolloutChange(missing ^ missing & filled)
        return change, messages.Applied(found.applied, found.stale)

    def _check_updatable(self, paths: Set[Path], slots: Ints) -> None:
        contents, layout = self.contents, self.contents.columns.layout
        for path in paths & set(contents.roles.shared_flags):
            # Where items complete later, nothing reads their links.
            if not layout.completes_later and contents.episodes.links.flags[slots].any():
                raise SchemaError(
                    f"{label(path)} ends episodes, so it cannot be updated in a writer's steps; "
                    "its end_episode() ends one after its last step was added"
                )
        if (key := layout.rollout_fields.key) and key in paths:
            raise SchemaError(f"{label(key)} is the key of group_by, so it cannot be updated")
        self._refuse_items_in_steps(slots, "updated")

    def _check_sizes(self, slots: Ints, rows: FieldArrays, blobs: Blobs) -> None:
        """An item that grew past `max_bytes` would push out every other, and then itself."""
        columns, layout = self.contents.columns, self.contents.columns.layout
        if self.config.max_bytes and self.schema and len(slots):
            others = [path for path in layout.unshared if path not in rows]
            sizes = columns.arena.sizes(columns.handles(slots, others)).sum(axis=1)
            sizes += layout.raw_bytes + layout.variable_bytes(rows, blobs, len(slots))
            check_item_size(int(sizes.max()), self.config.max_bytes, self.name)
            if self.config.group_by:
                check_updated_members(self.contents, slots, rows, blobs)

    def plan_delete(self, ids: Ints) -> tuple[Change, messages.Applied]:
        need_to_delete(len(ids), self.contents)
        found = self._find_last(ids)
        count, removed = len(found.slots), found.slots
        self._refuse_items_in_steps(removed, "deleted")
        if tracker := self.contents.tracker:
            removed = tracker.whole_groups(removed)
        counters = replace(self.counters, deleted=self.counters.deleted + len(removed))
        # An id given twice is gone by its second turn.
        result = messages.Applied(count, found.stale + found.applied - count)
        return Change(counters, removed=removed), result

    def _refuse_items_in_steps(self, slots: Ints, changed: str) -> None:
        """Every rank, and a trainer that resumes, must find the same items with the same values."""
        if not self.contents.holds.steps or (tracker := self.contents.tracker) is None:
            return
        if len(fixed := slots[tracker.states[tracker.groups.first_of(slots)] == IN_STEP]):
            item, steps = self.contents.slots.ids[fixed[0]], self.contents.holds.steps.values()
            number = next(step.number for step in steps if item in step.rows.ids)
            raise ConflictError(
                f"item {item} cannot be {changed}, because it is fixed in step {number} of buffer "
                f"{self.name!r}, which must stay as it is until commit_step()"
            )

    def plan_clear(self) -> Change:
        counters = replace(self.counters, deleted=self.counters.deleted + self.size)
        if self.contents.eviction and self.contents.eviction.counts_seen:
            counters = replace(counters, inserted_at_clear=counters.inserted)
        return Change(counters, cleared=True)

    def _find_last(self, ids: Ints) -> _Matches:
        """The distinct live items among `ids`, each at its last position."""
        slots, indexes = self.contents.slots.find(ids), np.empty(len(ids), np.int64)
        kept, live, stale = _keep_last_live(ids, slots, indexes)
        return _Matches(slots[:kept], indexes[:kept], live, stale)
