"""Calls to each of a buffer's servers, none of which may be left out."""

import time
from collections.abc import Iterable, Mapping

from .._backends.endpoint import BufferEndpoint
from .._transport.requests import ReplyT, RequestT
from ..protocol import copying, messages
from ..protocol.commands import Command
from ..protocol.errors import ReplayHubError, on_shard
from ..protocol.interrupts import unless_interrupt

_RENEW_SECONDS = copying.IDLE_SECONDS / 10


class Servers:
    """Those of one instant or draft, by shard number."""

    def __init__(self, endpoints: list[BufferEndpoint], key: str) -> None:
        self.endpoints, self.key = endpoints, key
        self._renewed_at = time.monotonic()

    def __len__(self) -> int:
        return len(self.endpoints)

    def call(
        self, command: Command[RequestT, ReplyT], requests: Mapping[int, RequestT]
    ) -> dict[int, ReplyT]:
        """All requests leave before the first reply is read."""
        started, replies = [], {}
        try:
            for number, message in requests.items():
                endpoint = self.endpoints[number]
                request = endpoint.request(command, message, owned=True)
                started.append((number, request, endpoint.transport.prepare(request)))
                started[-1][2].send()
            for number, request, channel in started:
                try:
                    replies[number] = request.decode_reply(channel.finish())
                except unless_interrupt(ReplayHubError) as error:
                    url = self.endpoints[number].transport.url
                    raise (on_shard(url, error) if len(self) > 1 else error) from None
            return replies
        finally:
            for number, _, channel in started:
                self.endpoints[number].transport.release(channel)

    def tell(self, command: Command[copying.Keyed, messages.Empty], numbers: Iterable[int]) -> None:
        self.call(command, dict.fromkeys(numbers, copying.Keyed(self.key)))

    def renew(
        self, command: Command[copying.Keyed, messages.Empty], numbers: Iterable[int]
    ) -> None:
        """One shard may have to wait for long while the others have their turn."""
        if time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
            self._renewed_at = time.monotonic()
            self.tell(command, numbers)

    def give_up(
        self, command: Command[copying.Keyed, messages.Empty], numbers: Iterable[int]
    ) -> None:
        """It waits for no lost server, which frees by itself what it has not lost."""
        for number in numbers:
            endpoint = self.endpoints[number]
            try:
                request = endpoint.request(command, copying.Keyed(self.key))
                endpoint.transport.call(request, retry_timeout=0)
            except unless_interrupt(ReplayHubError):
                continue
