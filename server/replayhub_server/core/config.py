"""A buffer's options: their rules, their defaults, and the kinds that preset them."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
)

from replayhub.protocol.data.arrays import FieldSpecs
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import InvalidRequestError, SchemaError, show, suggest
from replayhub.protocol.limits import MAX_FIELDS
from replayhub.protocol.mass import MassRule
from replayhub.protocol.options import Durability, JournalSync, Storage

from .episodes.roles import FieldName, RoleNames
from .policies.delivery import DeliveryPolicy
from .policies.eviction import EVICTIONS
from .policies.limiter import Limiter
from .policies.samplers import SAMPLERS
from .shard_options import ShardOptions, as_whole, own_share, with_total

KINDS: dict[str, dict[str, Any]] = {
    "uniform": {"sampler": "uniform", "eviction": "oldest", "replace": True},
    "fifo": {"sampler": "uniform", "eviction": "oldest", "replace": False},
    "random_replace": {"sampler": "uniform", "eviction": "random", "replace": True},
    "prioritized": {"sampler": "prioritized", "eviction": "oldest", "replace": True},
    "queue": {"sampler": "oldest", "eviction": "block", "replace": False, "max_times_sampled": 1},
}
CHANGEABLE = (
    "capacity",
    "min_size",
    "samples_per_insert",
    "tolerance",
    "alpha",
    "beta",
    "epsilon",
    "max_priority",
    "initial_priority",
    "stratified",
    "durability",
    "journal_sync",
    "group_timeout",
    "min_version",
)


def _number(value: object) -> object:
    # Not pydantic's strict mode, which would refuse capacity=1e6.
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("it must be a number")
    return value


def _size(value: object) -> object:
    if not isinstance(value, str):
        return _number(value)
    # pydantic ignores what follows a size, and would read "1,5GB" as one byte.
    if not re.fullmatch(r"\s*[\d_]*\.?\d+\s*\w*\s*", value):
        raise ValueError("it must be a number of bytes, or one size such as '1.5GB'")
    return value


ByteCount = Annotated[ByteSize, Field(ge=1, le=2**62), BeforeValidator(_size)]


def _one_of(names: Mapping[str, object]) -> Any:
    def check(value: object) -> object:
        if not isinstance(value, str) or value not in names:
            raise ValueError(f"it must be one of {', '.join(map(repr, names))}")
        return value

    return BeforeValidator(check)


# Slots are int32 in the id table.
MAX_CAPACITY = 2**30
_Count = Annotated[int, Field(ge=1, le=MAX_CAPACITY), BeforeValidator(_number)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
_Ratio = Annotated[float, Field(gt=0, le=1e12), BeforeValidator(_number)]
_Version = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_number)]
_Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_number)]


class Config(BaseModel):
    """A buffer's options. `kind` presets sampler, eviction, replace and max_times_sampled."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    capacity: _Count
    kind: Annotated[str, _one_of(KINDS), Field(json_schema_extra={"enum": [*KINDS]})] = "uniform"
    sampler: Annotated[str, _one_of(SAMPLERS), Field(json_schema_extra={"enum": [*SAMPLERS]})] = (
        "uniform"
    )
    eviction: Annotated[
        str, _one_of(EVICTIONS), Field(json_schema_extra={"enum": [*EVICTIONS]})
    ] = "oldest"
    replace: StrictBool = True
    seed: _Seed | None = None
    roles: RoleNames | None = None
    frames: dict[StrictStr, StrictInt | None] | None = None
    max_bytes: ByteCount | None = None
    storage: Storage = "memory"
    min_size: _Count = 1
    max_times_sampled: _Count | None = None
    samples_per_insert: _Ratio | None = None
    tolerance: _Amount | None = None
    alpha: _Amount = 0.6
    beta: _Amount = 0.4
    epsilon: _Amount = 1e-6
    max_priority: _Positive | None = None
    initial_priority: Literal["max"] | _Amount = "max"
    stratified: StrictBool = True
    durability: Durability = "snapshot"
    journal_sync: JournalSync = "second"
    group_by: FieldName | None = None
    group_size: _Count | None = None
    group_timeout: _Positive = 3600.0
    drop_if_equal: FieldName | None = None
    min_version: _Version | None = None
    max_deliveries: _Count | None = None
    shard: ShardOptions | None = None

    @property
    def whole_capacity(self) -> int:
        return (self.shard and self.shard.capacity) or self.capacity

    def with_capacity(self, capacity: int) -> "Config":
        """For contents that have, or had, this many slots."""
        return self if capacity == self.capacity else self.model_copy(update={"capacity": capacity})

    def shown(self) -> dict[str, Any]:
        return as_whole(self.model_dump())

    @property
    def mass_rule(self) -> MassRule:
        return MassRule(self.alpha, self.epsilon, self.max_priority)

    def delivery(self) -> DeliveryPolicy:
        """A new object each time. A buffer keeps its own as `contents.delivery`."""
        return DeliveryPolicy(self.sampler, self.eviction, self.max_times_sampled)

    def limiter(self) -> Limiter:
        shards = len(self.shard.urls) if self.shard else 1
        return Limiter(self.samples_per_insert, self.tolerance, self.min_size, shards)


def parse_options(options: Mapping[str, Any]) -> tuple[Config, Schema | None]:
    """Check each option alone. `model_fields_set` of the result says which were given."""
    others = dict(options)
    specs = others.pop("schema", None)
    if isinstance(specs, list) and len(specs) > MAX_FIELDS:
        raise SchemaError(f"the schema has {len(specs):,} fields, but the limit is {MAX_FIELDS:,}")
    try:
        schema = None if specs is None else Schema.from_specs(msgspec.convert(specs, FieldSpecs))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise SchemaError(f"schema must be a list of {{path, dtype, shape}}: {error}") from None
    return _parse(others), schema


def resolve(given: Config) -> Config:
    """Fill in what the kind presets, and refuse options that cannot work together."""
    config = _parse(own_share(KINDS[given.kind] | given.model_dump(exclude_unset=True)))
    if config.delivery().why_distinct() and "replace" not in given.model_fields_set:
        config = config.model_copy(update={"replace": False})
    return _check(config)


def amend(config: Config, options: Mapping[str, Any]) -> Config:
    for name in options:
        if name not in CHANGEABLE and name in (*Config.model_fields, "schema"):
            raise InvalidRequestError(
                f"option {name!r} is fixed when a buffer is created; "
                f"these can change: {', '.join(CHANGEABLE)}"
            )
    current = config.model_dump()
    if options.get("samples_per_insert", 1) is None:
        current["tolerance"] = None
    amended = _parse({**current, **options})
    if amended.shard and "capacity" in options:
        amended = _parse(with_total(amended.model_dump(), amended.capacity))
    return _check(amended)


def _parse(options: Mapping[str, Any]) -> Config:
    for name in options:
        if name not in Config.model_fields:
            hint = suggest(name, [*Config.model_fields, "schema"])
            raise InvalidRequestError(f"there is no option {show(name)}{hint}")
    if isinstance(roles := options.get("roles"), dict):
        for role in roles.keys() - RoleNames.model_fields.keys():
            hint = suggest(role, RoleNames.model_fields)
            raise InvalidRequestError(f"there is no role {show(role)}{hint}")
    if not isinstance(frames := options.get("frames"), dict | None):
        raise InvalidRequestError(
            f"option 'frames' is {show(frames)}, but must give each field's stacking axis, "
            "or None for a single image: {'obs': 0, 'next_obs': 0}"
        )
    try:
        config = Config.model_validate(options)
    except ValidationError as error:
        raise InvalidRequestError(describe(error, "option")) from None
    for name, value in config.model_dump().items():
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            # JSON can spell a lone surrogate, but the buffer's file could not hold it.
            raise InvalidRequestError(
                f"option {name!r} is {show(options[name])}, but its names must be valid Unicode"
            ) from None
    return config


def describe(error: ValidationError, noun: str) -> str:
    """pydantic's first complaint, as one sentence with the name, the value and the rule."""
    first, *others = error.errors()
    name = first["loc"][0]
    if first["type"] == "missing":
        return f"{noun} {name!r} is required"
    rules = [first["msg"], *(other["msg"] for other in others if other["loc"][0] == name)]
    rule = " or ".join(rules).replace("Value error, ", "").replace("Input should", "it must")
    return f"{noun} {name!r} is {show(first['input'])}, but {rule}"


def _check_groups(config: Config, delivery: DeliveryPolicy) -> None:
    size, capacity = config.group_size, config.capacity
    if config.group_by is None:
        for name in ("group_size", "group_timeout", "drop_if_equal"):
            if (value := getattr(config, name)) != Config.model_fields[name].default:
                raise InvalidRequestError(f"{name}={show(value)} needs group_by")
        return
    delivery.require("groups", "group_by")
    if config.shard:
        problem = "group_by cannot work across shards, since a group must be whole on one server"
    elif size is None:
        problem = f"group_by={show(config.group_by)} needs group_size"
    elif size > capacity:
        problem = f"a group of group_size={size} can never fit capacity={capacity}"
    elif delivery.traits.blocks and capacity >= config.min_size > capacity - capacity % size:
        problem = f"min_size={config.min_size} is above what whole groups of {size} can fill"
    elif size == 1 and config.drop_if_equal is not None:
        problem = "drop_if_equal with group_size=1 would drop every group"
    else:
        return
    raise InvalidRequestError(problem)


def _check(config: Config) -> Config:
    ratio, most = config.samples_per_insert, config.max_times_sampled
    delivery = config.delivery()
    if config.shard:
        delivery.require("shards", f"a buffer on {len(config.shard.urls)} shards")
    if config.max_bytes:
        delivery.require("max_bytes", "max_bytes")
    if most:
        delivery.require("max_times_sampled", delivery.consuming_option)
    _check_groups(config, delivery)
    if config.min_size > config.whole_capacity:
        problem = f"min_size={config.min_size} is above capacity={config.whole_capacity}"
    elif config.replace and (option := delivery.why_distinct()):
        problem = f"replace=True cannot work with {option}, which never repeats"
    elif ratio and delivery.traits.blocks:
        problem = f"samples_per_insert={ratio:g} cannot work with {delivery.eviction_option}"
    elif ratio and most and ratio > most:
        problem = f"samples_per_insert={ratio:g} is above max_times_sampled={most}"
    elif config.storage == "disk" and sys.platform == "win32":
        problem = 'storage="disk" needs a server on Linux or macOS'
    elif config.tolerance is not None and not ratio:
        problem = f"tolerance={config.tolerance:g} needs samples_per_insert"
    else:
        config.mass_rule.check(1.0 if config.initial_priority == "max" else config.initial_priority)
        return config
    raise InvalidRequestError(problem)
