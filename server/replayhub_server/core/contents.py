"""What a buffer holds, and the one function that changes it."""

from collections.abc import Callable

import numpy as np

from replayhub.protocol.schema import Schema

from . import episodes, slots
from .capture import Capture
from .change import Change, Counters
from .columns import Columns
from .config import Config
from .episodes import Episodes
from .eviction import EVICTIONS, Eviction
from .roles import find_roles
from .samplers import SAMPLERS, Sampler
from .slots import Slots


def footprint(capacity: int, schema: Schema | None) -> int:
    """The most memory that a buffer can take, once it is full."""
    per_slot = slots.BYTES_PER_SLOT + episodes.BYTES_PER_SLOT
    return capacity * (per_slot + (schema.item_bytes if schema else 0))


def _empty(config: Config) -> tuple[Slots, Episodes, Sampler, Eviction | None]:
    empty, rule = Slots(config.capacity, config.mass_rule), EVICTIONS[config.eviction]
    # Built now, so that no store pays for building it.
    _ = empty.highest
    return empty, Episodes(empty), SAMPLERS[config.sampler](empty), rule(empty) if rule else None


class Contents:
    def __init__(
        self, name: str, config: Config, schema: Schema | None, counters: Counters
    ) -> None:
        self.name, self.config, self.schema, self.counters = name, config, schema, counters
        self.roles = find_roles(config.roles, schema)
        self.capture: Capture | None = None
        self.columns = Columns(schema, config.capacity)
        self.slots, self.episodes, self.sampler, self.eviction = _empty(config)

    @property
    def memory_bytes(self) -> int:
        item_bytes = self.schema.item_bytes if self.schema else 0
        return self.slots.reach * (slots.BYTES_PER_SLOT + self.episodes.bytes_per_slot + item_bytes)

    def apply(self, change: Change, record: Callable[[], None] = lambda: None) -> None:
        """`record` runs once the memory is taken. If either fails, nothing has changed."""
        if self.capture is not None:
            self.capture.preserve(change)
        schema, roles, columns = change.schema or self.schema, self.roles, self.columns
        if change.schema is not None or change.cleared:
            roles = find_roles(self.config.roles, schema)
            columns = Columns(schema, self.config.capacity)
        empty = _empty(self.config) if change.cleared else None
        record()
        self.schema, self.roles, self.columns = schema, roles, columns
        if empty is not None:
            self.slots, self.episodes, self.sampler, self.eviction = empty
        if change.ended is not None and self.roles.truncated is not None:
            self.columns.write(change.ended, {self.roles.truncated: np.ones((), np.uint8)})
        if change.rows is not None:
            self.columns.write(change.slots, change.rows)
        self.slots.apply(change)
        self.episodes.apply(change)
        self.counters = change.counters

    def configure(self, config: Config) -> None:
        before, self.config = self.config.mass_rule, config
        if config.mass_rule != before:
            self.slots.remeasure(config.mass_rule)
            self.episodes.remeasure(config.mass_rule)

    def start_capture(self) -> Capture:
        item_bytes = self.schema.item_bytes if self.schema else 0
        links = self.episodes.links
        self.capture = Capture(self.slots, links, self.columns, item_bytes, self.counters)
        return self.capture
