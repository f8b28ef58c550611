"""A pool of channels to one server."""

from collections import deque
from typing import Any

from .address import Address
from .channel import Channel
from .requests import PreparedRequest, ReplyT, delete_request
from .retry import RetryPolicy
from .revisions import RevisionTracker


class Transport:
    """Thread-safe without a lock, which a fork or a finalizer could find held."""

    def __init__(self, address: Address, policy: RetryPolicy) -> None:
        self.url = address.url
        self._address, self._policy, self._revisions = address, policy, RevisionTracker()
        self._idle: deque[Channel] = deque()

    def acquire(self) -> Channel:
        try:
            return self._idle.pop()
        except IndexError:
            return Channel(self._address, self._policy, self._revisions)

    def release(self, channel: Channel) -> None:
        if channel.reset():
            self._idle.append(channel)

    def call(self, request: PreparedRequest[ReplyT], retry_timeout: float | None = None) -> ReplyT:
        """A lost connection is retried for `retry_timeout`, by default the client's timeout."""
        return request.decode_reply(self.exchange(request, retry_timeout))

    def exchange(
        self, request: PreparedRequest[Any], retry_timeout: float | None = None
    ) -> memoryview:
        """Like `call`, but returns the reply's body."""
        channel = self.acquire()
        try:
            channel.start(request)
            return channel.finish(retry_timeout)
        finally:
            self.release(channel)

    def delete_buffer(self, name: str) -> None:
        self.call(delete_request(name))
        # A new buffer of that name has lost none of the old one's changes.
        self._revisions.forget(name)

    def close(self) -> None:
        for _ in range(len(self._idle)):
            self.acquire().close()
