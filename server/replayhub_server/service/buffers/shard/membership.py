"""What a shard knows of the others, which clients tell it."""

import time
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from replayhub.protocol import members
from replayhub.protocol.errors import BufferNotFoundError, InvalidRequestError, show
from replayhub.protocol.limits import MAX_LATE_FIELDS, MAX_MEMBER_CHANGES
from replayhub.protocol.members import Member, Members, ShardSize
from replayhub.protocol.messages import AddField, ShardTemplate

from ....core.buffer import Buffer
from ....core.config import Config, parse_options, resolve
from ....core.shard_options import ShardOptions
from ....persistence.meta import BufferMeta


class Membership:
    """The changes are in buffer.json too. The sizes of shards in use are only here."""

    def __init__(self, name: str, shard: ShardOptions, saved: Members) -> None:
        self._name, self._shard = name, shard
        self._tag = members.shard_tag(shard.group, shard.number, shard.instance).encode()
        self.adopt(saved)

    def adopt(self, known: Members) -> None:
        self.known, shard = known, self._shard
        own = self.current()[shard.number]
        # Why no client may use this shard any more.
        self.replaced: str | None = None
        if (own.generation, own.instance) > (shard.generation, shard.instance):
            self.replaced = (
                f"this shard of buffer {self._name!r} was replaced by the one at {show(own.url)}, "
                "and is not used any more: delete the buffer on this server alone"
            )

    def current(self) -> list[Member]:
        """Where each shard is now, by number."""
        return self.known.current(self._shard.urls)

    def is_called(self, tag: bytes) -> bool:
        return tag == self._tag

    def check_in_use(self) -> None:
        if self.replaced:
            raise BufferNotFoundError(self.replaced)

    def merged(self, told: Members, proposal: Member | None) -> Members:
        """A proposal counts only if no other has come first."""
        urls, proposed = self._shard.urls, (proposal,) if proposal else ()
        numbers = [own.number for own in (*told.changes, *proposed)]
        if max(numbers + [own.number for own in told.sizes], default=0) >= len(urls):
            raise InvalidRequestError(f"buffer {self._name!r} has only {len(urls)} shards")
        known = members.merge([self.known, told])
        if proposal and proposal.generation == known.current(urls)[proposal.number].generation + 1:
            known = members.merge([known, Members(proposed)])
        if len(known.changes) > MAX_MEMBER_CHANGES:
            raise InvalidRequestError(
                f"the shards of buffer {self._name!r} have changed {MAX_MEMBER_CHANGES:,} times, "
                "which is the limit: copy it to a new buffer"
            )
        in_use = {(own.number, own.generation) for own in known.current(urls)}
        sizes = tuple(own for own in known.sizes if (own.number, own.generation) in in_use)
        return members.merge([known.lasting(), Members(sizes=sizes)])

    def report(self, buffer: Buffer | None) -> Members:
        """The lasting part, and this shard's own size."""
        lasting, shard = self.known.lasting(), self._shard
        if buffer is None or self.replaced:
            return lasting
        own = ShardSize(shard.number, shard.generation, buffer.size, time.time())
        return Members(lasting.changes, (*lasting.sizes, own))


class Inheritance(NamedTuple):
    """What a shard that replaces another gets beside the buffer's options and schema."""

    # `exist_ok` compares with these.
    created_config: Config
    added: tuple[AddField, ...]


class _StatedInheritance(Struct, forbid_unknown_fields=True):
    created_with: dict[str, Any]
    added: Annotated[tuple[AddField, ...], Meta(max_length=MAX_LATE_FIELDS)]


def template(meta: BufferMeta, buffer: Buffer) -> ShardTemplate:
    added = tuple(one.request() for one in buffer.contents.added)
    stated = _StatedInheritance(meta.created_config.shown(), added)
    schema = buffer.schema.specs() if buffer.schema else None
    return ShardTemplate(meta.config.shown(), schema, msgspec.to_builtins(stated))


def split_inheritance(options: Mapping[str, Any]) -> tuple[Mapping[str, Any], Inheritance | None]:
    """Of a request that creates a buffer. Only a shard has one."""
    if not (options.get("shard") and "inheritance" in options):
        return options, None
    others = dict(options)
    try:
        stated = msgspec.convert(others.pop("inheritance"), _StatedInheritance)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"inheritance must be that of a template: {error}") from None
    created, _ = parse_options(stated.created_with | {"shard": others["shard"]})
    return others, Inheritance(resolve(created), stated.added)
