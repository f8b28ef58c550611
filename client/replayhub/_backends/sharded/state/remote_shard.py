"""One shard of one buffer, and the way to it."""

import time
import weakref
from typing import Protocol

from ...._transport.channel import Channel
from ....protocol import members, messages
from ....protocol.errors import BufferNotFoundError, ServerUnavailableError, naming_server
from ....protocol.interrupts import unless_interrupt
from ....protocol.members import Member, ShardSize
from ...endpoint import BufferEndpoint
from ..servers import Server, ShardServer, wait_for_any

_RETRY_SECONDS = 0.05


class ShardReplacedError(BufferNotFoundError):
    """The shard that a call waited for has been replaced. The call must be planned again."""


class _Map(Protocol):
    """What a shard needs of its `ShardMap`, whose module imports this one."""

    def check_members(self) -> None: ...

    def check_if_due(self) -> None: ...


class MemberServer(Server):
    """A server as one buffer uses it. It is also lost while it lacks the buffer's shard."""

    def __init__(self, shared: ShardServer, shard_map: _Map) -> None:
        self.context, self.transport, self.shared = shared.context, shared.transport, shared
        self._map = weakref.ref(shard_map)
        # Why it is of no use although it may answer.
        self.lacking: str | None = None
        self.replaced = False

    @property
    def lost(self) -> str | None:
        return self.lacking or self.shared.lost

    def lose(self, error: ServerUnavailableError) -> None:
        if not self.lacking:
            self.shared.lose(error)

    def answers(self) -> bool:
        if (shard_map := self._map()) is not None:
            shard_map.check_if_due()
        if self.replaced:
            raise ShardReplacedError(self.lacking)
        return not self.lacking and self.shared.answers()

    def lacks_shard(self) -> bool:
        """After it has not found the buffer: whether the other shards still have theirs."""
        if not self.lacking and (shard_map := self._map()) is not None:
            shard_map.check_members()
        return self.lacking is not None

    def finish(self, channel: Channel, retry_timeout: float | None = 0) -> memoryview:
        """The wait is here and not in the channel, so that it ends if the shard is replaced."""
        started = time.monotonic()
        while True:
            try:
                return self._finish_once(channel)
            except unless_interrupt(ServerUnavailableError):
                left = started + self.context.resolve_timeout(retry_timeout) - time.monotonic()
                if left <= 0 or channel.aborted:
                    raise
            self.context.waiting.sleep(min(_RETRY_SECONDS, left))
            wait_for_any([self], left)

    def _finish_once(self, channel: Channel) -> memoryview:
        try:
            if not self.replaced:
                return self.shared.finish(channel)
        except unless_interrupt(BufferNotFoundError):
            if not self.lacks_shard():
                raise
        raise naming_server(self.url, ServerUnavailableError(self.lacking))


class RemoteShard:
    """One that replaces it is another object."""

    def __init__(
        self, name: str, shard: messages.Shard, member: Member, server: MemberServer
    ) -> None:
        """`shard` is any of the buffer's."""
        self.number, self.member, self.server = member.number, member, server
        self.id_prefix = members.id_prefix(member.number, member.generation, len(shard.urls))
        self._group = shard.group
        tag = members.shard_tag(shard.group, member.number, member.instance)
        self.endpoint = BufferEndpoint(
            server.transport, name, f"{messages.SHARD_HEADER}: {tag}\r\n"
        )
        # The latest time of its clock at which this client knows its size, and that size.
        self._seen: tuple[float, int] | None = None
        # Its clock is ahead of `time.monotonic()` by at least this.
        self._clock_offset: float | None = None
        # When the latest sample was asked for, and the size in its reply.
        self.sampled: tuple[float, int] | None = None
        # How many items it has stored for this client.
        self.acknowledged = 0
        # Whether this client has changed it since it last told the other shards of its size.
        self.untold = False

    def is_described_by(self, info: messages.Info) -> bool:
        """One whose config cannot be read may be any."""
        own = info.shard
        return not info.config or (
            own is not None
            and own.group == self._group
            and (own.number, own.generation, own.instance) == self.member.identity
        )

    def note_change(self, fill: messages.Fill | None) -> None:
        """From the reply to a call that has added or removed items."""
        if fill is not None and fill.at is not None:
            self.note_size(fill.at, fill.size)
            self.untold = True

    def note_size(self, at: float, size: int) -> None:
        """From a reply that has just come."""
        if self._seen is None or at > self._seen[0]:
            self._seen, self._clock_offset = (at, size), at - time.monotonic()

    def last_seen(self) -> ShardSize | None:
        if (seen := self._seen) is None:
            return None
        if self.sampled is not None and self._clock_offset is not None:
            # The earliest that it can have been, so that it hides no later size.
            seen = max(seen, (self.sampled[0] + self._clock_offset, self.sampled[1]))
        return ShardSize(self.number, self.member.generation, seen[1], seen[0])
