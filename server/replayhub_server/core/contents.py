"""What a buffer holds, and the one function that changes it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.schema import Schema

from . import moving
from .change import Change, Counters, RolloutChange
from .config import Config
from .episodes import index as episodes
from .episodes.index import Episodes
from .episodes.streams import truncated_agents
from .index import slots
from .index.slots import Slots
from .kernels import Ints, pieces
from .policies.eviction import Eviction
from .policies.samplers import Sampler
from .prepared import Prepared
from .rollouts.drop_log import DropLog
from .rollouts.holds import Holds
from .rollouts.saved import SavedRollouts
from .rollouts.tracker import Tracker, tracker_bytes
from .snapshot_cursor import SnapshotCursor
from .storage.columns import Columns
from .storage.defaults import AddedField, repeated
from .storage.layout import StorageLayout


class MemoryNeeds(NamedTuple):
    """What decides a buffer's memory, beside its config."""

    schema: Schema | None
    arena_bytes: int = 0
    # Whether it has a tracker even if its options ask for none, as it does after a lease.
    tracked: bool = False
    # In place of the config's, for contents that have another.
    capacity: int | None = None


# Its argument is the buffer's new memory needs, or None if the change leaves them as they are.
BeforeApply = Callable[[MemoryNeeds | None], None]


def footprint(name: str, config: Config, needs: MemoryNeeds) -> int:
    """The most memory that a buffer can take once it is full, unless its arena grows."""
    config = config.with_capacity(needs.capacity or config.capacity)
    per_slot = slots.bytes_per_slot() + episodes.BYTES_PER_SLOT
    items = StorageLayout(name, needs.schema, config).footprint(needs.arena_bytes)
    if needs.tracked or _asks_for_tracker(config, needs.schema):
        late_fields = len(needs.schema.late) if needs.schema else 0
        items += tracker_bytes(config, late_fields, config.capacity)
    return config.capacity * per_slot + items


def _asks_for_tracker(config: Config, schema: Schema | None) -> bool:
    return bool(config.group_by or config.min_version is not None or (schema and schema.late))


class Contents:
    """A buffer's whole state. `Reader`, `Storer` and `Buffer` plan Changes to it."""

    def __init__(
        self, name: str, config: Config, schema: Schema | None, counters: Counters
    ) -> None:
        self.name, self.config, self.schema, self.counters = name, config, schema, counters
        self.snapshot_cursor: SnapshotCursor | None = None
        # With these, each open instant keeps the rows that a change is about to overwrite.
        self.before_change: tuple[Callable[[Contents, Change], None], ...] = ()
        self.columns = Columns(StorageLayout(name, schema, config), config.capacity)
        self.roles = self.columns.layout.roles
        # Those of the schema's fields that a store may leave out, for their defaults.
        self.added: tuple[AddedField, ...] = ()
        self.delivery = config.delivery()
        # It is emptied whenever the config, the schema or the arrays are replaced.
        self.prepared = Prepared()
        self.slots, self.episodes, self.sampler, self.eviction = self._empty_index()
        self.holds, self.drop_log = Holds(), DropLog(by_clock=config.shard is not None)
        self.tracker: Tracker | None = None
        if _asks_for_tracker(config, schema):
            self._track()

    def _empty_index(self, capacity: int = 0) -> tuple[Slots, Episodes, Sampler, Eviction | None]:
        empty = Slots(capacity or self.config.capacity, self.config.mass_rule)
        index = Episodes(empty)
        return empty, index, self.delivery.sampler(empty, index), self.delivery.eviction(empty)

    def _track(self, saved: SavedRollouts | None = None) -> Tracker:
        """From now on, draw and evict among what a tracker offers."""
        tracker = Tracker(self.slots, self.columns, self.config)
        if saved and saved.missing is not None and saved.returns is not None:
            used = len(saved.missing)
            tracker.missing[:used], tracker.returns[:used] = saved.missing, saved.returns
        tracker.scan(self.holds)
        self.sampler = self.delivery.sampler(tracker.ready, self.episodes)
        if tracker.firsts is not None:
            self.eviction = self.delivery.eviction(tracker.firsts)
        self.tracker = tracker
        return tracker

    def start_loading(self) -> None:
        """A snapshot's blocks come in any order, which no tracker could follow."""
        self.tracker = None

    def finish_loading(self, saved: SavedRollouts) -> None:
        self.episodes.finish_loading()
        self.holds.apply(saved.change)
        self.drop_log.extend(saved.change.drops)
        held = saved.missing is not None or self.holds.leases or self.holds.steps
        if held or _asks_for_tracker(self.config, self.schema):
            self._track(saved)

    def restart_clocks(self) -> None:
        """Nobody could renew a lease or complete a group while the buffer was being loaded."""
        for name in self.holds.leases:
            self.holds.renew(name)
        if self.tracker:
            self.tracker.restart_clocks()

    def save_rollouts(self) -> SavedRollouts:
        """As they are now. Later changes do not reach the result."""
        holds, used = self.holds, self.slots.high_water
        change = RolloutChange(
            leases=list(holds.leases.values()),
            steps=list(holds.steps.values()),
            committed=holds.committed,
            drops=self.drop_log.all(),
        )
        if (tracker := self.tracker) is None:
            return SavedRollouts(change)
        return SavedRollouts(change, tracker.missing[:used].copy(), tracker.returns[:used].copy())

    @property
    def needs(self) -> MemoryNeeds:
        arena_bytes, tracked = self.columns.arena.memory_bytes, self.tracker is not None
        return MemoryNeeds(self.schema, arena_bytes, tracked, self.config.capacity)

    @property
    def memory_bytes(self) -> int:
        layout, index = self.columns.layout, slots.bytes_per_slot() + self.episodes.bytes_per_slot
        per_slot = index + layout.plain_bytes + 4 * layout.references
        used, late_fields = self.slots.high_water, len(layout.rollout_fields.late)
        tracked = tracker_bytes(self.config, late_fields, used) if self.tracker else 0
        return used * per_slot + tracked + self.columns.arena.memory_bytes

    @property
    def raw_bytes(self) -> int:
        """What the items' values would take as plain arrays."""
        return self.slots.size * self.columns.layout.raw_bytes + self.columns.arena.variable_bytes

    @property
    def stored_bytes(self) -> int:
        """What they take with each frame compressed, and counted once."""
        return self.slots.size * self.columns.layout.plain_bytes + self.columns.arena.stored_bytes

    def apply(self, change: Change, before_apply: BeforeApply = lambda needs: None) -> None:
        """`before_apply` runs once the memory is taken. If either fails, nothing has changed."""
        if change.capacity or change.adds_field:
            (self._add_field if change.adds_field else self._resize)(change, before_apply)
            return
        if self.snapshot_cursor is not None:
            self.snapshot_cursor.preserve(change)
        for preserve in self.before_change:
            preserve(self, change)
        if change.rows is not None:
            self.columns.detach_views()
        schema, columns = change.schema or self.schema, self.columns
        if change.schema is not None or change.cleared:
            columns = Columns(StorageLayout(self.name, schema, self.config), self.config.capacity)
        empty = self._empty_index() if change.cleared else None
        arena_plan, needs = columns.plan(change), None
        rollouts, replaced = change.rollouts, columns is not self.columns
        first_hold = rollouts and not self.tracker and rollouts.new_holds
        if (
            replaced
            or first_hold
            or (arena_plan and arena_plan.memory_bytes != columns.arena.memory_bytes)
        ):
            tracked = bool(first_hold or (self.tracker and not change.cleared))
            arena_bytes = (arena_plan or columns.arena).memory_bytes
            needs = MemoryNeeds(schema, arena_bytes, tracked, self.config.capacity)
        before_apply(needs)
        if replaced:
            self.schema, self.roles, self.columns = schema, columns.layout.roles, columns
            self.prepared.clear()
        if empty is not None:
            self.slots, self.episodes, self.sampler, self.eviction = empty
            self.holds, self.tracker = Holds(), None
        if first_hold or (replaced and (self.tracker or _asks_for_tracker(self.config, schema))):
            self._track()
        if change.ended is not None:
            self._truncate(change.ended, agents=change.truncates_agents)
        if change.rows is not None or arena_plan is not None:
            columns.apply(change, arena_plan)
        elif change.moves is not None:
            columns.disk_arena.move(change.moves)
        self.slots.apply(change)
        self.episodes.apply(change)
        if rollouts is not None:
            self.drop_log.extend(rollouts.drops)
        if self.tracker or rollouts:
            ended = self.holds.apply(rollouts) if rollouts else ()
            if self.tracker:
                self.tracker.apply(change, ended)
        self.counters = change.counters

    def _resize(self, change: Change, before_apply: BeforeApply) -> None:
        """The arena stays as it is, since only the handles move."""
        assert self.snapshot_cursor is None
        assert change.capacity is not None
        config, larger = self.config.with_capacity(change.capacity), self.config.capacity
        columns = Columns(StorageLayout(self.name, self.schema, config), config.capacity)
        index = self._empty_index(config.capacity)
        before_apply(self.needs._replace(capacity=max(config.capacity, larger)))
        self.prepared.clear()
        self.episodes.forget_windows()
        # An instant ends once its arrays are replaced, and need not keep the evicted rows.
        self.before_change = ()
        for piece in pieces(0 if change.removed is None else len(change.removed)):
            self._remove(change, piece)
        self.columns.detach_views()
        slots = np.flatnonzero(self.slots.ids[: self.slots.high_water])
        saved = clocks = None
        if self.tracker:
            missing, returns = self.tracker.missing[slots], self.tracker.returns[slots]
            saved, clocks = SavedRollouts(RolloutChange(), missing, returns), self.tracker.clocks()
        arrays = {path: self.columns.array(path) for path in columns.layout.columns}
        columns.arena = self.columns.arena
        self.columns, self.tracker = columns, None
        columns.move_in(arrays, slots)
        # The old index goes in two parts, each as soon as it is copied.
        moving.copy_items(self.slots, slots, index[0])
        links, index[1].recent = self.episodes.links, self.episodes.recent
        self.slots, self.episodes, self.sampler, self.eviction = index
        moving.copy_links(links, slots, self.slots, self.episodes)
        self.config, self.counters = config, change.counters
        if saved and clocks is not None:
            self._track(saved).resume_clocks(clocks, slots)

    def _remove(self, change: Change, piece: slice) -> None:
        """In pieces, which bounds the scratch space. A tracker must see whole groups."""
        assert change.removed is not None
        if self.tracker is None:
            self.apply(Change(change.counters, removed=change.removed[piece]))
        elif len(left := change.removed[piece][self.slots.ids[change.removed[piece]] != 0]):
            self.apply(Change(change.counters, removed=self.tracker.whole_groups(left)))

    def _add_field(self, change: Change, before_apply: BeforeApply) -> None:
        assert self.snapshot_cursor is None
        assert change.rows is not None
        layout = StorageLayout(self.name, change.schema, self.config)
        columns = Columns(layout, self.config.capacity, self.columns)
        self.episodes.forget_windows()
        slots = np.flatnonzero(self.slots.ids[: self.slots.high_water])
        # Zeros are there already, and take no memory until they are written.
        rows = {
            path: repeated(row, len(slots))
            for path, row in change.rows.items()
            if row.ravel().view(np.uint8).any()
        }
        filling = Change(change.counters, slots, rows=rows, blobs=change.blobs)
        arena_plan = columns.plan(filling)
        arena_bytes = (arena_plan or columns.arena).memory_bytes
        before_apply(self.needs._replace(schema=change.schema, arena_bytes=arena_bytes))
        self.columns.detach_views()
        columns.apply(filling, arena_plan)
        self.schema, self.roles, self.columns = change.schema, layout.roles, columns
        self.counters = change.counters
        self.prepared.clear()
        if self.tracker:
            self.tracker.columns, self.tracker.fields = columns, layout.rollout_fields

    def _truncate(self, slots: Ints, *, agents: bool) -> None:
        if (path := self.roles.truncated) is None:
            return
        if path not in self.roles.agent_flags:
            self.columns.write(slots, {path: np.ones((), np.uint8)})
        elif agents:
            flags = {flag: self.columns.take(flag, slots) for flag in self.roles.flags}
            self.columns.write(slots, {path: truncated_agents(flags, path)})

    def configure(self, config: Config) -> None:
        before, self.config = self.config.mass_rule, config
        self.prepared.clear()
        if config.mass_rule != before:
            self.slots.set_mass_rule(config.mass_rule)
            self.episodes.set_mass_rule(config.mass_rule)
        if self.tracker:
            self.tracker.configure(config)
        elif _asks_for_tracker(config, self.schema):
            self._track()

    def start_snapshot(self) -> SnapshotCursor:
        self.snapshot_cursor = SnapshotCursor(
            self.slots, self.episodes.links, self.columns, self.counters
        )
        return self.snapshot_cursor
