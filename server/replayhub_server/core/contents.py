"""What a buffer holds, and the one function that changes it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.schema import Schema

from .change import Change, Counters
from .config import Config
from .episodes import index as episodes
from .episodes.index import Episodes
from .index import slots
from .index.slots import Slots
from .policies.eviction import Eviction
from .policies.samplers import Sampler
from .prepared import Prepared
from .snapshot_cursor import SnapshotCursor
from .storage.columns import Columns
from .storage.layout import StorageLayout


class MemoryNeeds(NamedTuple):
    """What decides a buffer's memory, beside its config."""

    schema: Schema | None
    arena_bytes: int = 0


# Its argument is the buffer's new memory needs, or None if the change leaves them as they are.
BeforeApply = Callable[[MemoryNeeds | None], None]


def footprint(name: str, config: Config, needs: MemoryNeeds) -> int:
    """The most memory that a buffer can take once it is full, unless its arena grows."""
    per_slot = slots.bytes_per_slot() + episodes.BYTES_PER_SLOT
    items = StorageLayout(name, needs.schema, config).footprint(needs.arena_bytes)
    return config.capacity * per_slot + items


class Contents:
    """A buffer's whole state. `Reader`, `Storer` and `Buffer` plan Changes to it."""

    def __init__(
        self, name: str, config: Config, schema: Schema | None, counters: Counters
    ) -> None:
        self.name, self.config, self.schema, self.counters = name, config, schema, counters
        self.snapshot_cursor: SnapshotCursor | None = None
        self.columns = Columns(StorageLayout(name, schema, config), config.capacity)
        self.roles = self.columns.layout.roles
        self.delivery = config.delivery()
        # It is emptied whenever the config, the schema or the arrays are replaced.
        self.prepared = Prepared()
        self.slots, self.episodes, self.sampler, self.eviction = self._empty_index()

    def _empty_index(self) -> tuple[Slots, Episodes, Sampler, Eviction | None]:
        empty = Slots(self.config.capacity, self.config.mass_rule)
        index = Episodes(empty)
        return empty, index, self.delivery.sampler(empty, index), self.delivery.eviction(empty)

    @property
    def memory_bytes(self) -> int:
        layout, index = self.columns.layout, slots.bytes_per_slot() + self.episodes.bytes_per_slot
        per_slot = index + layout.plain_bytes + 4 * layout.references
        return self.slots.high_water * per_slot + self.columns.arena.memory_bytes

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
        if self.snapshot_cursor is not None:
            self.snapshot_cursor.preserve(change)
        if change.rows is not None:
            self.columns.detach_views()
        schema, columns = change.schema or self.schema, self.columns
        if change.schema is not None or change.cleared:
            columns = Columns(StorageLayout(self.name, schema, self.config), self.config.capacity)
        empty = self._empty_index() if change.cleared else None
        arena_plan, needs = columns.plan(change), None
        if columns is not self.columns or (
            arena_plan and arena_plan.memory_bytes != columns.arena.memory_bytes
        ):
            needs = MemoryNeeds(schema, (arena_plan or columns.arena).memory_bytes)
        before_apply(needs)
        if columns is not self.columns:
            self.schema, self.roles, self.columns = schema, columns.layout.roles, columns
            self.prepared.clear()
        if empty is not None:
            self.slots, self.episodes, self.sampler, self.eviction = empty
        if change.ended is not None and self.roles.truncated is not None:
            columns.write(change.ended, {self.roles.truncated: np.ones((), np.uint8)})
        if change.rows is not None or arena_plan is not None:
            columns.apply(change, arena_plan)
        self.slots.apply(change)
        self.episodes.apply(change)
        self.counters = change.counters

    def configure(self, config: Config) -> None:
        before, self.config = self.config.mass_rule, config
        self.prepared.clear()
        if config.mass_rule != before:
            self.slots.set_mass_rule(config.mass_rule)
            self.episodes.set_mass_rule(config.mass_rule)

    def start_snapshot(self) -> SnapshotCursor:
        self.snapshot_cursor = SnapshotCursor(
            self.slots, self.episodes.links, self.columns, self.counters
        )
        return self.snapshot_cursor
