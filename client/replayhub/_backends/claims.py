"""The requests of a take that may have leased items, so that a take which fails can undo them."""

from collections.abc import Callable

import msgspec

from .._transport.channel import Channel
from .._transport.requests import decode
from ..protocol import commands, messages, rollouts
from ..protocol.errors import ReplayHubError
from ..protocol.interrupts import unless_interrupt
from .endpoint import BufferEndpoint


class Claim(msgspec.Struct, eq=False):
    """One take on one server. Its `channel` is kept until the server has answered."""

    endpoint: BufferEndpoint
    name: str
    channel: Channel | None
    # Whether its rows have come, and are a part of the take's batch.
    in_batch: bool = False

    @classmethod
    def prepare(
        cls, endpoint: BufferEndpoint, request: rollouts.Take, wait: float, claims: "list[Claim]"
    ) -> "Claim":
        """Number the request, and add it to `claims` before it can leave."""
        assert request.name is not None
        channel = endpoint.transport.prepare(endpoint.request(commands.TAKE, request, wait))
        claims.append(claim := cls(endpoint, request.name, channel))
        return claim

    def send(self) -> None:
        assert self.channel is not None
        self.channel.send()

    def finish(
        self, claims: "list[Claim]", finish: Callable[[Channel], memoryview] = Channel.finish
    ) -> messages.Rows:
        """A take that certainly leased nothing is removed from `claims`."""
        channel = self.channel
        assert channel is not None
        try:
            body = finish(channel)
        except unless_interrupt(ReplayHubError):
            if not channel.outcome_unknown:
                claims.remove(self)
                self._free_channel()
            raise
        self.in_batch = True
        self._free_channel()
        return decode(body, messages.Rows)

    def release(self) -> None:
        """One attempt to return the items, which nobody has seen.

        As the next request of the take's channel, it also stops a take that has yet to run.
        """
        request = self.endpoint.request(commands.RELEASE, rollouts.Release(self.name, unseen=True))
        if (channel := self.channel) is None:
            self.channel = channel = self.endpoint.transport.acquire()
        channel.prepare(request)
        channel.finish(0)
        self._free_channel()

    def _free_channel(self) -> None:
        channel, self.channel = self.channel, None
        if channel is not None:
            self.endpoint.transport.release(channel)
