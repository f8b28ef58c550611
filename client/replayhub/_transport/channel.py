"""A numbered sequence of requests on a blocking connection, each retried until it is answered."""

import os
import queue
import re
import socket
import time
from typing import Any

import msgspec

from .._lifecycle import on_fork
from ..protocol.errors import ReplayHubError, ServerUnavailableError
from ..protocol.interrupts import unless_interrupt
from ..protocol.messages import Progress
from .address import Address
from .connection import ClientConnection
from .requests import PreparedRequest
from .retry import RETRIED, RetryPolicy, RetryState
from .revisions import RevisionTracker

# What is on the connection. From `_SENT` on, a reply can be read from its start. With
# `_ANSWERED_EARLY`, the server has replied without reading the whole request.
_IDLE, _MIDWAY, _SENT, _ANSWERED_EARLY = range(4)
_NOT_IN_A_NAME = re.compile(r"[^\w.-]", re.ASCII)


class Channel:
    """Does the I/O that `RetryState` asks for.

    It has one request at a time. `start` sends it and `finish` gets its reply, so that one thread
    can keep several channels busy. Wherever an interrupt stops either, `finish` can go on.
    """

    def __init__(self, address: Address, policy: RetryPolicy, revisions: RevisionTracker) -> None:
        self._address, self._policy, self._revisions = address, policy, revisions
        self._connection = ClientConnection(address, policy.silence)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._connection.abandon()
        host = _NOT_IN_A_NAME.sub("_", socket.gethostname())
        sender = f"{host[:64]}/{os.getpid()}"
        # Not 24 digits, by which a server knows the first release's SDK.
        self._state = RetryState(self._policy, self._revisions, os.urandom(16).hex(), sender)
        self._phase, self.aborted = _IDLE, False
        # The current request's, once it has succeeded.
        self.reply: memoryview | None = None
        self._prepared_at = 0.0
        self._retry_timeout: float | None = 0
        # Ends the pause before a retry.
        self._wake = self._address.waiting.queue()

    def prepare(self, request: PreparedRequest[Any], waited: float = 0) -> None:
        """Number a request without sending it, so that its owner can first note the channel.

        `waited` is the part of the request's wait that has passed already.
        """
        if self._phase:
            self.close()
        self.reply = None
        self._state.begin(request, now := time.monotonic(), waited)
        self._prepared_at = now

    def send(self) -> None:
        """Optional, since `finish` sends too. Never fails for want of a connection."""
        self._retry_timeout = 0
        try:
            self._send()
        except unless_interrupt(OSError):
            return

    def start(self, request: PreparedRequest[Any]) -> None:
        self.prepare(request)
        self.send()

    def renew(self, request: PreparedRequest[Any]) -> None:
        """Take up an unfinished request for a call that asks for the same. It keeps its number."""
        self.close()
        self.aborted, self._wake, self._prepared_at = False, self._address.waiting.queue(), 0.0
        self._state.renew(request, time.monotonic())

    def finish(self, retry_timeout: float | None = None) -> memoryview:
        """The reply's body. It may be called again: the request keeps its number."""
        state, self._retry_timeout = self._state, retry_timeout
        state.await_reply(time.monotonic())
        while (reply := self.reply) is None:
            try:
                return self._attempt()
            except unless_interrupt(*RETRIED) as error:
                if self._was_only_waiting():
                    continue
                now = time.monotonic()
                pause = state.on_failure(error, now, retry_timeout, aborted=self.aborted)
            try:
                self._wake.get(timeout=pause)
            except queue.Empty:
                continue
            raise ServerUnavailableError("the request was given up")
        return reply

    def _attempt(self) -> memoryview:
        try:
            if self._phase < _SENT:
                self._send()
            whole, self._phase = self._phase == _SENT, _MIDWAY
            status, headers, body = self._connection.receive(self._still_coming)
        except BaseException:
            # Also on Ctrl-C: closing is what ends the wait on the server.
            self.close()
            raise
        if whole:
            self._phase = _IDLE
        if status < 300:
            self.reply = body
        self._state.on_reply(status, headers, body)
        return body

    def _send(self) -> None:
        state = self._state
        if self._phase:
            self.close()
        # A first attempt asks for the whole wait, so that calls of a kind have equal heads.
        now = self._prepared_at or time.monotonic()
        self._phase, self._prepared_at = _MIDWAY, 0.0
        try:
            if not self._connection.is_open:
                state.on_connecting()
                self._connection.open()
            head = state.head(self._connection.origin.start_head, now)
            state.may_have_arrived = True
            self._connection.send(head, state.request.body, self._still_coming)
        except unless_interrupt(OSError):
            if not self._connection.has_reply():
                self.close()
                raise
            self._phase = _ANSWERED_EARLY
        else:
            self._phase = _SENT

    def _still_coming(self) -> bool:
        if self.aborted:
            return False
        if (progress := self._ask_progress(self._policy.silence)) is None:
            return self._state.on_silence(time.monotonic(), self._retry_timeout)
        if progress.reason is not None:
            self._state.on_progress(progress.reason, time.monotonic())
        return progress.reason is not None

    def _was_only_waiting(self) -> bool:
        """Whether the failure was a proxy's impatience with a healthy server."""
        if self.aborted or not self._state.was_cut_short(time.monotonic()):
            return False
        progress = self._ask_progress(self._policy.silence)
        return progress is not None and self._state.on_cut(progress.reason, time.monotonic())

    def _ask_progress(self, silence: float) -> Progress | None:
        """What the server says of our request, if it answers."""
        try:
            return msgspec.json.decode(self._about_channel("GET", silence), type=Progress)
        except unless_interrupt(OSError, msgspec.DecodeError):
            return None

    def _about_channel(self, method: str, silence: float) -> memoryview:
        """One attempt, on a connection of its own."""
        connection = ClientConnection(self._address, silence)
        try:
            connection.open()
            head = connection.origin.start_head(method, f"/v1/channels/{self._state.channel_id}")
            connection.send(head + b"\r\n", b"")
            return connection.receive(lambda: False)[2]
        finally:
            connection.close()

    def explain(self) -> str:
        """Why the request is unanswered. Any thread may ask."""
        if failure := self._state.failure:
            return failure
        progress = self._ask_progress(0.5)
        return (progress.reason if progress else None) or "the server has not answered yet"

    def free_reply(self, seconds: float) -> None:
        """Tell the server that no retry will come, if it answers within `seconds`."""
        self._state.reply_kept = False
        try:
            if seconds > 0:
                self._about_channel("DELETE", seconds)
        except unless_interrupt(OSError, ReplayHubError):
            return

    def abort(self) -> None:
        """Make `finish` fail in the thread that is in it. The channel takes no new request."""
        self.aborted = True
        self._wake.put(None)
        self._connection.interrupt()

    @property
    def may_have_arrived(self) -> bool:
        return self._state.may_have_arrived

    @property
    def outcome_unknown(self) -> bool:
        return self._state.outcome_unknown

    @property
    def reply_kept(self) -> bool:
        return self._state.reply_kept

    def close_if_ended(self) -> None:
        """Call before sending: a request sent into a dead connection has an unknown outcome."""
        self._connection.close_if_ended()

    def close(self) -> None:
        self._phase = _MIDWAY
        self._connection.close()
        self._phase = _IDLE

    def reset(self) -> bool:
        """Give up the request if it is unanswered. Returns whether the channel can be reused."""
        if self._phase or self.aborted:
            self.close()
        self.reply = None
        self._state.end()
        return not self.aborted
