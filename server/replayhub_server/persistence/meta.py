"""buffer.json: that a buffer exists, and its config."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from replayhub.protocol.data.arrays import FieldSpecs
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.members import Members
from replayhub.protocol.messages import AddField

from ..core.config import MAX_CAPACITY, Config, parse_options, resolve
from ..core.idempotency import RequestKey
from ..core.storage.defaults import AddedField
from .changes import as_damage
from .checks import require
from .records import NewerFormatError

VERSION = 3


@dataclass(frozen=True)
class BufferMeta:
    config: Config
    created_config: Config
    # The schema that was given at creation. One taken from the first write is saved as data.
    schema: Schema | None
    # The configured seed, or the one that was drawn for want of it.
    seed: int
    created_at: float
    created_by: RequestKey | None
    # Every capacity that it has had, the first one first. Empty until the capacity changes.
    capacities: tuple[int, ...] = ()
    # The fields that were added, and the schema before the first of them.
    added: tuple[AddedField, ...] = ()
    first_schema: Schema | None = None
    # For a shard: the replacements and moves that it knows of.
    members: Members = field(default_factory=Members)

    def known_capacities(self) -> tuple[int, ...]:
        """Those that its files can have."""
        return self.capacities or (self.config.capacity,)

    def with_config(self, config: Config) -> "BufferMeta":
        if config.capacity == self.config.capacity:
            return replace(self, config=config)
        capacities = dict.fromkeys([*self.known_capacities(), config.capacity])
        return replace(self, config=config, capacities=tuple(capacities))

    def loading_config(self, capacity: int | None = None) -> Config:
        """For contents that have yet to catch up, and may lack the field `version`."""
        config = self.config.with_capacity(capacity or self.config.capacity)
        if any(added.path == ("version",) for added in self.added):
            return config.model_copy(update={"min_version": None})
        return config


class _FormatVersion(Struct):
    format: int


class _StoredMeta(_FormatVersion):
    config: dict[str, Any]
    created_config: dict[str, Any]
    schema: FieldSpecs | None
    seed: Annotated[int, Meta(ge=0)]
    created_at: float
    created_by: RequestKey | None
    # From format 3 on.
    capacities: tuple[Annotated[int, Meta(ge=1, le=MAX_CAPACITY)], ...] = ()
    added: tuple[AddField, ...] = ()
    first_schema: FieldSpecs | None = None
    members: Members = Members()


def encode(meta: BufferMeta) -> bytes:
    stored = _StoredMeta(
        VERSION,
        meta.config.model_dump(),
        meta.created_config.model_dump(),
        meta.schema.specs() if meta.schema else None,
        meta.seed,
        meta.created_at,
        meta.created_by,
        meta.capacities,
        tuple(added.request() for added in meta.added),
        meta.first_schema.specs() if meta.first_schema else None,
        meta.members,
    )
    return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


def decode(content: bytes) -> BufferMeta:
    with as_damage():
        version = msgspec.json.decode(content, type=_FormatVersion).format
        if version > VERSION:
            raise NewerFormatError(version, VERSION)
        stored = msgspec.json.decode(content, type=_StoredMeta)
        config = resolve(parse_options(stored.config)[0])
        shards = len(config.shard.urls) if config.shard else 0
        require(all(own.number < shards for own in stored.members.changes), "an unknown shard")
        return BufferMeta(
            config,
            resolve(parse_options(stored.created_config)[0]),
            None if stored.schema is None else Schema.from_specs(stored.schema),
            stored.seed,
            stored.created_at,
            stored.created_by,
            stored.capacities,
            tuple(AddedField.of(tuple(added.name), added, "") for added in stored.added),
            None if stored.first_schema is None else Schema.from_specs(stored.first_schema),
            stored.members,
        )
