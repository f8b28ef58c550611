"""A pool of channels to one server."""

import functools
import time
from collections import deque
from typing import Any

from .._collection import when_collected
from .._lifecycle import close_at_exit, on_fork
from ..protocol.interrupts import unless_interrupt
from .address import Address
from .channel import Channel
from .requests import PreparedRequest, ReplyT, delete_request
from .retry import RetryPolicy
from .revisions import RevisionTracker

# The server drops its kept replies in time anyway, so freeing them is not worth a longer wait.
_FREEING_SECONDS = 0.5


class Transport:
    """Thread-safe without a lock, which a fork or a finalizer could find held."""

    def __init__(self, address: Address, policy: RetryPolicy) -> None:
        self.url = address.url
        self._address, self._policy, self._revisions = address, policy, RevisionTracker()
        self._idle: deque[Channel] = deque()
        self.after_fork()
        on_fork(self)
        free = functools.partial(_free_replies, self._idle, policy)
        when_collected(self, address.waiting.finalizer(free))

    def after_fork(self) -> None:
        self._closes_at_exit = False

    def move_to(self, url: str) -> None:
        """The server is now there, with its data. Requests that are under way follow it."""
        self._address.move_to(url)
        self.url = self._policy.url = self._address.url

    def acquire(self) -> Channel:
        try:
            return self._idle.pop()
        except unless_interrupt(IndexError):
            return Channel(self._address, self._policy, self._revisions)

    def prepare(self, request: PreparedRequest[Any]) -> Channel:
        """A channel that has numbered the request, but not sent it."""
        channel = self.acquire()
        channel.prepare(request)
        return channel

    def release(self, channel: Channel) -> None:
        """The caller must have forgotten the channel, or an interrupt could get it two owners."""
        if channel.reset():
            self._idle.append(channel)
            if not self._closes_at_exit and channel.reply_kept:
                close_at_exit(self)
                self._closes_at_exit = True

    def call(self, request: PreparedRequest[ReplyT], retry_timeout: float | None = None) -> ReplyT:
        """A lost connection is retried for `retry_timeout`, by default the client's timeout."""
        return request.decode_reply(self.exchange(request, retry_timeout))

    def exchange(
        self, request: PreparedRequest[Any], retry_timeout: float | None = None
    ) -> memoryview:
        """Like `call`, but returns the reply's body."""
        channel = self.acquire()
        try:
            channel.prepare(request)
            return channel.finish(retry_timeout)
        finally:
            self.release(channel)

    def delete_buffer(self, name: str) -> None:
        self.call(delete_request(name))
        # A new buffer of that name has lost none of the old one's changes.
        self._revisions.forget(name)

    def free_replies(self) -> None:
        """Let the server drop the replies that it keeps for retries on the idle channels."""
        _free_replies(self._idle, self._policy)

    def close(self) -> None:
        self.free_replies()
        for _ in range(len(self._idle)):
            self.acquire().close()


def _free_replies(idle: deque[Channel], policy: RetryPolicy) -> None:
    deadline = time.monotonic() + _FREEING_SECONDS
    for channel in idle.copy():
        if not channel.reply_kept or policy.why_gone():
            continue
        # Out of the pool meanwhile: a call that lost its kept reply could take effect twice.
        try:
            idle.remove(channel)
        except unless_interrupt(ValueError):
            continue
        channel.free_reply(deadline - time.monotonic())
        idle.appendleft(channel)
