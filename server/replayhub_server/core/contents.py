"""What a buffer holds, and the one function that changes it."""

import numpy as np

from replayhub.protocol.schema import Schema

from . import episodes, slots
from .capture import Capture
from .change import Change, Counters
from .columns import Columns
from .config import Config
from .episodes import Episodes
from .eviction import EVICTIONS
from .roles import find_roles
from .samplers import SAMPLERS
from .slots import Slots


def footprint(capacity: int, schema: Schema | None) -> int:
    """The most memory that a buffer can take, once it is full."""
    per_slot = slots.BYTES_PER_SLOT + episodes.BYTES_PER_SLOT
    return capacity * (per_slot + (schema.item_bytes if schema else 0))


class Contents:
    def __init__(
        self, name: str, config: Config, schema: Schema | None, counters: Counters
    ) -> None:
        self.name, self.config, self.schema, self.counters = name, config, schema, counters
        self.roles = find_roles(config.roles, schema)
        self.capture: Capture | None = None
        self._start_empty()

    def _start_empty(self) -> None:
        self.slots = Slots(self.config.capacity, self.config.mass_rule)
        self.columns = Columns(self.schema, self.config.capacity)
        self.episodes = Episodes(self.slots)
        self.sampler = SAMPLERS[self.config.sampler](self.slots)
        rule = EVICTIONS[self.config.eviction]
        self.eviction = rule(self.slots) if rule else None
        # Built now, so that no store pays for building it.
        self.highest = self.slots.highest

    @property
    def memory_bytes(self) -> int:
        item_bytes = self.schema.item_bytes if self.schema else 0
        return self.slots.reach * (slots.BYTES_PER_SLOT + self.episodes.bytes_per_slot + item_bytes)

    def apply(self, change: Change) -> None:
        if self.capture is not None:
            self.capture.preserve(change)
        if change.schema is not None:
            self.roles = find_roles(self.config.roles, change.schema)
            self.columns = Columns(change.schema, self.config.capacity)
            self.schema = change.schema
        if change.cleared:
            self._start_empty()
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
