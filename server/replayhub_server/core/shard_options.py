"""The options of a buffer that is one shard of a larger one."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import MAX_SHARDS
from replayhub.protocol.members import INSTANCE_PATTERN, id_prefix

_Names = Annotated[
    list[Annotated[StrictStr, Field(max_length=2048)]], Field(min_length=2, max_length=MAX_SHARDS)
]
_Total = Annotated[StrictInt, Field(ge=1, le=2**62)]
_DIVIDED = ("capacity", "max_bytes")


class ShardOptions(BaseModel):
    """The SDK sets this. The server fills in the totals, and keeps its share of each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    group: Annotated[StrictStr, Field(pattern=r"^[0-9a-f]{1,32}$")]
    number: Annotated[StrictInt, Field(ge=0)]
    urls: _Names
    boots: _Names
    capacity: _Total | None = None
    max_bytes: _Total | None = None
    # From format 3 of buffer.json on. They are set in a shard that replaces another.
    generation: Annotated[StrictInt, Field(ge=0, le=2**62)] = 0
    instance: Annotated[StrictStr, Field(pattern=INSTANCE_PATTERN)] = ""

    @property
    def id_prefix(self) -> int:
        return id_prefix(self.number, self.generation, len(self.urls))

    @model_validator(mode="after")
    def _is_a_member(self) -> Self:
        if not self.number < len(self.urls) == len(self.boots):
            raise ValueError("it must have a url and a boot for each number")
        return self


def own_share(options: dict[str, Any]) -> dict[str, Any]:
    """A shard's options, from the whole buffer's. Those that were divided before stay."""
    shard = options.get("shard")
    if shard is None or shard.get("capacity") is not None:
        return options
    count, totals = len(shard["urls"]), {name: options.get(name) for name in _DIVIDED}
    shares = {}
    for name, total in totals.items():
        if total is not None and total < count:
            raise InvalidRequestError(f"{name}={total} cannot be divided among {count} shards")
        shares[name] = total and total // count + (shard["number"] < total % count)
    return {**options, **shares, "shard": {**shard, **totals}}


def with_total(options: dict[str, Any], capacity: int) -> dict[str, Any]:
    """A shard's options, once the whole buffer has this capacity."""
    shard = options["shard"] | {"capacity": None}
    return own_share(as_whole(dict(options)) | {"capacity": capacity, "shard": shard})


def as_whole(options: dict[str, Any]) -> dict[str, Any]:
    """The options as the user gave them."""
    shard = options.pop("shard")
    return options if shard is None else options | {name: shard[name] for name in _DIVIDED}
