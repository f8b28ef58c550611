"""Sends one writer's stores to one server."""

import math

from ..._transport.requests import decode
from ...protocol import commands, messages
from ..acknowledged import AcknowledgedStores
from ..endpoint import BufferEndpoint
from ..size_limit import SizeLimit


class SingleDispatcher:
    def __init__(self, endpoint: BufferEndpoint) -> None:
        self._endpoint, self._channel = endpoint, endpoint.transport.acquire()
        self.explain, self.abort = self._channel.explain, self._channel.abort
        self.size_limit, self.acknowledged = SizeLimit(), AcknowledgedStores(endpoint.name)

    def start(self, message: messages.Store) -> None:
        self._channel.start(self._endpoint.request(commands.STORE, message, math.inf, owned=True))

    def finish(self) -> messages.Stored:
        reply = decode(self._channel.finish(), commands.STORE.reply)
        self.acknowledged.note(0, reply)
        return reply

    def deferred(self) -> tuple[int, str]:
        return 0, ""

    def retry_deferred(self) -> None:
        """With one server, later rows have nowhere else to go, so none is ever deferred."""

    def release(self) -> None:
        self._endpoint.transport.release(self._channel)
