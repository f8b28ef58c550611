"""The bodies of the commands for leases, steps and the log of drops."""

from typing import Annotated

from msgspec import Meta, Struct

from .limits import MAX_LEASES
from .messages import (
    CHANNEL_PATTERN,
    DropReason,
    FieldName,
    FieldNames,
    Fill,
    FrameCoding,
    Request,
    Sample,
)

LeaseName = Annotated[str, Meta(pattern=f"^{CHANNEL_PATTERN}$", max_length=64)]


class Take(Sample):
    """Like a sample, but the items stay, hidden, until `ack`, `release` or `lease` silent seconds.

    With `missing`, it leases single items that lack that late field. With `partial`, it takes up
    to n once there is one. `name` is the lease's, by default a new one. While a lease of that name
    lasts, the reply has its rows again.
    """

    lease: float = 60.0
    missing: FieldName | None = None
    partial: bool = False
    name: LeaseName | None = None
    # For a client that acks at once, but must be able to give a reply back. It is allowed in every
    # buffer that consumes, also in one that may evict the leased items.
    as_sample: bool = False


class Ack(Request):
    lease: LeaseName


class Acked(Struct, omit_defaults=True):
    # From a shard.
    fill: Fill | None = None


class Release(Request):
    """A lease that has ended is no error. With `unseen`, it does not count as a delivery."""

    lease: LeaseName
    unseen: bool = False


class Renew(Request):
    leases: Annotated[list[LeaseName], Meta(max_length=MAX_LEASES)]


class Renewed(Struct):
    """Those of the leases that have ended, and so were not renewed."""

    ended: list[str]


class TakeStep(Request):
    """Asks for a rank's share of a step's n groups or items. The first request fixes them."""

    step: int
    n: int
    rank: int = 0
    world_size: int = 1
    balance: FieldName | None = None
    max_tokens: int | None = None
    fields: FieldNames | None = None
    coded_frames: FrameCoding = False


class CommitStep(Request):
    step: int


class ListDrops(Request):
    """Asks for the drops whose number is above `after`."""

    after: int = 0


class Drop(Struct, frozen=True):
    """`key` is that of the group, or in a buffer without groups the item's id."""

    number: int
    key: int | str
    reason: DropReason


class Drops(Struct, omit_defaults=True):
    drops: list[Drop]
    # From a shard, which numbers drops by its clock: every later drop has a higher number.
    now: int = 0
