"""Which server holds each shard of a buffer, once some have been replaced or have moved.

Servers never talk to each other, so clients carry this from shard to shard. Merging it gives the
same result in any order, and so a shard that was away, or a client that died halfway, does no harm.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from .limits import MAX_MEMBER_CHANGES, MAX_SHARDS

INSTANCE_PATTERN = r"^[0-9a-f]{0,16}$"

_Number = Annotated[int, Meta(ge=0, lt=MAX_SHARDS)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Member(Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """Where a shard is. Of two with the same `number`, the one that sorts last counts.

    Each replacement raises `generation`, and has a random `instance`. `moves` counts how often the
    same instance, with its data folder, has come to another url.
    """

    number: _Number
    generation: _Count
    instance: Annotated[str, Meta(pattern=INSTANCE_PATTERN)]
    moves: _Count
    url: Annotated[str, Meta(pattern=r"^(https?://|file:)[^\x00-\x1f\x7f]+$", max_length=2048)]

    @property
    def identity(self) -> tuple[int, int, str]:
        """What stays the same when it moves."""
        return self.number, self.generation, self.instance


class ShardSize(Struct, frozen=True, forbid_unknown_fields=True):
    """How many items a shard held `at` a time of its own clock, in seconds since 1970."""

    number: _Number
    generation: _Count
    size: _Count
    at: Annotated[float, Meta(ge=0, le=1e11)]


class Replacement(Struct):
    """`lost_items` is the old shard's size at `last_seen`. Both are null if nobody knows them."""

    old_url: str
    new_url: str
    lost_items: int | None
    last_seen: float | None


class Members(Struct, frozen=True, forbid_unknown_fields=True):
    """Every change since the buffer was created, and the last that was seen of each shard."""

    changes: Annotated[tuple[Member, ...], Meta(max_length=MAX_MEMBER_CHANGES)] = ()
    sizes: Annotated[tuple[ShardSize, ...], Meta(max_length=MAX_MEMBER_CHANGES + MAX_SHARDS)] = ()

    def current(self, first_urls: Sequence[str]) -> list[Member]:
        """By number. `first_urls` are those at creation."""
        members = [Member(number, 0, "", 0, url) for number, url in enumerate(first_urls)]
        for change in self.changes:
            members[change.number] = max(members[change.number], change)
        return members

    def lasting(self) -> "Members":
        """What is worth saving: without the sizes of the shards that are still in use."""
        replaced = {(change.number, change.generation - 1) for change in self.changes}
        sizes = tuple(own for own in self.sizes if (own.number, own.generation) in replaced)
        return Members(self.changes, sizes)

    def replacements(self, first_urls: Sequence[str]) -> dict[tuple[int, int], Replacement]:
        """By the number and generation of the shard that was replaced."""
        sizes = {(own.number, own.generation): own for own in self.sizes}
        members, found = Members().current(first_urls), {}
        for change in sorted(self.changes):
            before, members[change.number] = members[change.number], change
            if change.generation > before.generation:
                seen = sizes.get(key := (before.number, before.generation))
                size, at = (seen.size, seen.at) if seen else (None, None)
                found[key] = Replacement(before.url, change.url, size, at)
        return found


def merge(several: Iterable[Members]) -> Members:
    changes: set[Member] = set()
    sizes: dict[tuple[int, int], ShardSize] = {}
    for members in several:
        changes.update(members.changes)
        for own in members.sizes:
            key = own.number, own.generation
            if key not in sizes or own.at > sizes[key].at:
                sizes[key] = own
    return Members(tuple(sorted(changes)), tuple(sizes[key] for key in sorted(sizes)))


def shard_tag(group: str, number: int, instance: str) -> str:
    """The value of `SHARD_HEADER`."""
    return f"{group}:{number}:{instance}" if instance else f"{group}:{number}"


def id_prefix(number: int, generation: int, shards: int) -> int:
    """What a shard's ids have above their serials. Modulo `shards`, it is the shard's number.

    A replacement gets another, so that no difference between clocks can make it repeat an id.
    """
    return number + generation % (MAX_SHARDS // shards) * shards
