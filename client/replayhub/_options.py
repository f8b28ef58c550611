"""The types of the options of `create_buffer`, `configure` and `local`.

They serve editors and type checkers. The server checks the values and has the defaults, so an
option that is left out is not sent. The three functions' docstrings explain each option.
"""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import msgspec

from ._transport.requests import plain_value
from .protocol.data.fields import Field
from .protocol.data.leaves import pack_values
from .protocol.data.ragged import JSON
from .protocol.data.schema import Schema
from .protocol.data.tree import Path, dotted
from .protocol.data.values import to_json, to_value
from .protocol.errors import SchemaError, show
from .protocol.messages import AddField
from .protocol.options import Durability, EvictionName, JournalSync, Kind, SamplerName, Storage

FilePath = str | os.PathLike[str]
# A number of bytes, or a size such as "2GB".
ByteSize = float | str


class _SharedOptions(TypedDict, total=False):
    min_size: int
    samples_per_insert: float | None
    tolerance: float | None
    alpha: float
    beta: float
    epsilon: float
    max_priority: float | None
    initial_priority: float | Literal["max"]
    stratified: bool
    durability: Durability
    journal_sync: JournalSync
    group_timeout: float
    min_version: int | None


class ChangeableOptions(_SharedOptions, total=False):
    capacity: int


class BufferOptions(_SharedOptions, total=False):
    sampler: SamplerName
    eviction: EvictionName
    replace: bool
    max_times_sampled: int | None
    max_bytes: ByteSize | None
    storage: Storage
    seed: int | None
    schema: Mapping[str, Any] | None
    # Not a TypedDict, which would refuse a plain dict that is held in a variable.
    roles: Mapping[str, Any] | None
    # Keys are dotted names or tuples, but a union here would refuse a dict[str, int].
    frames: Mapping[Any, int | None] | None
    group_by: str | Path | None
    group_size: int | None
    drop_if_equal: str | Path | None
    max_deliveries: int | None


class CopyOptions(BufferOptions, total=False):
    kind: Kind
    capacity: int


class ServerSettings(TypedDict, total=False):
    data_dir: FilePath | None
    config: FilePath | None
    max_memory: ByteSize | None
    max_in_flight: ByteSize | None
    snapshot_interval: float
    keep_snapshots: int
    host: str
    port: int
    url_file: FilePath | None
    token: str | None
    read_token: str | None
    allow_no_token: bool
    tls_cert: FilePath | None
    tls_key: FilePath | None


def wire_options(options: BufferOptions) -> dict[str, Any]:
    """A copy in which the schema and the names of fields have the form that the server reads."""
    result: dict[str, Any] = dict(options)
    if (schema := options.get("schema")) is not None:
        result["schema"] = msgspec.to_builtins(Schema.from_tree(schema).specs())
    if isinstance(frames := options.get("frames"), Mapping):
        result["frames"] = {
            dotted(name) if isinstance(name, tuple) else name: plain_value("frames", axis)
            for name, axis in frames.items()
        }
    for option in ("group_by", "drop_if_equal"):
        if isinstance(name := result.get(option), tuple):
            result[option] = dotted(name)
    return result


def add_field_request(name: object, field: object, default: object) -> AddField:
    keys = name if isinstance(name, tuple) else (name,)
    if not (keys and isinstance(keys[0], str) and all(type(key) in (str, int) for key in keys)):
        raise SchemaError(f"name is {show(name)}, but must be a string or a tuple of keys")
    if not isinstance(field, Field):
        raise SchemaError(f"field is {show(field)}, but must be a replayhub.Field(dtype, shape)")
    if field.late:
        raise SchemaError(
            f"{field} cannot be added: an item that lacks a late field waits for it, "
            "but one that lacks an added field gets the default"
        )
    what = "the default"
    value = to_json(default, what, 0) if field.dtype == JSON else to_value(default, what)
    (leaf,) = pack_values({(): value})
    return AddField(keys if isinstance(name, tuple) else keys[0], field.dtype, leaf, field.shape)
