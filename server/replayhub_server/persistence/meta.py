"""buffer.json: that a buffer exists, and its config."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from replayhub.protocol.data.arrays import FieldSpecs
from replayhub.protocol.data.schema import Schema

from ..core.config import Config, parse_options, resolve
from ..core.idempotency import RequestKey
from .changes import as_damage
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


class _FormatVersion(Struct):
    format: int


class _StoredMeta(_FormatVersion):
    config: dict[str, Any]
    created_config: dict[str, Any]
    schema: FieldSpecs | None
    seed: Annotated[int, Meta(ge=0)]
    created_at: float
    created_by: RequestKey | None


def encode(meta: BufferMeta) -> bytes:
    stored = _StoredMeta(
        VERSION,
        meta.config.model_dump(),
        meta.created_config.model_dump(),
        meta.schema.specs() if meta.schema else None,
        meta.seed,
        meta.created_at,
        meta.created_by,
    )
    return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


def decode(content: bytes) -> BufferMeta:
    with as_damage():
        version = msgspec.json.decode(content, type=_FormatVersion).format
        if version > VERSION:
            raise NewerFormatError(version, VERSION)
        stored = msgspec.json.decode(content, type=_StoredMeta)
        return BufferMeta(
            resolve(parse_options(stored.config)[0]),
            resolve(parse_options(stored.created_config)[0]),
            None if stored.schema is None else Schema.from_specs(stored.schema),
            stored.seed,
            stored.created_at,
            stored.created_by,
        )
