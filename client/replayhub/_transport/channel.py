"""A numbered sequence of requests on a blocking connection, each retried until it is answered."""

import os
import re
import socket
import threading
import time
from typing import Any

import msgspec

from .._lifecycle import on_fork
from ..protocol.errors import ServerUnavailableError
from ..protocol.messages import Progress
from .address import Address
from .connection import ClientConnection
from .requests import PreparedRequest
from .retry import RETRIED, RetryPolicy, RetryState
from .revisions import RevisionTracker


class Channel:
    """Does the I/O that `RetryState` asks for.

    It has one request at a time. `start` sends it and `finish` gets its reply, so that one thread
    can keep several channels busy.
    """

    def __init__(self, address: Address, policy: RetryPolicy, revisions: RevisionTracker) -> None:
        self._address, self._policy, self._revisions = address, policy, revisions
        self._connection = ClientConnection(address, policy.silence)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._connection.abandon()
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        sender = f"{host[:64]}/{os.getpid()}"
        self._state = RetryState(
            self._policy, self._revisions, self._address.start_head, os.urandom(12).hex(), sender
        )
        self._sent = self.aborted = False
        # Ends the pause before a retry.
        self._wake = threading.Event()

    def start(self, request: PreparedRequest[Any], waited: float = 0) -> None:
        """Never fails for want of a connection: `finish` deals with that.

        `waited` is the part of the request's wait that has passed already.
        """
        if self._sent:
            self.close()
        now = time.monotonic()
        self._state.begin(request, now, waited)
        try:
            self._send(now)
        except OSError:
            return

    def finish(self, retry_timeout: float | None = None) -> memoryview:
        """The reply's body. After an error it may be called again: the request keeps its number."""
        state = self._state
        state.await_reply(time.monotonic())
        while True:
            try:
                return self._attempt()
            except RETRIED as error:
                now = time.monotonic()
                pause = state.on_failure(error, now, retry_timeout, aborted=self.aborted)
            if self._wake.wait(pause):
                raise ServerUnavailableError("the request was given up")

    def _attempt(self) -> memoryview:
        if not self._sent:
            self._send(time.monotonic())
        try:
            status, headers, body = self._connection.receive(self._still_coming)
        except BaseException:
            # Also on Ctrl-C: closing is what ends the wait on the server.
            self.close()
            raise
        self._sent = False
        self._state.on_reply(status, headers, body)
        return body

    def _send(self, now: float) -> None:
        state = self._state
        head = state.head(now)
        self._sent = True
        try:
            self._connection.open()
            state.may_have_arrived = True
            self._connection.send(head, state.request.body)
        except BaseException:
            self.close()
            raise

    def _still_coming(self) -> bool:
        reason = None if self.aborted else self._ask_progress(self._policy.silence)
        if reason is not None:
            self._state.on_progress(reason, time.monotonic())
        return reason is not None

    def _ask_progress(self, silence: float) -> str | None:
        """What the server says of our request, on a connection of its own."""
        probe = ClientConnection(self._address, silence)
        try:
            head = self._address.start_head("GET", f"/v1/channels/{self._state.channel_id}")
            probe.send(head + b"\r\n", b"")
            _, _, body = probe.receive(lambda: False)
            return msgspec.json.decode(body, type=Progress).reason
        except (OSError, msgspec.DecodeError):
            return None
        finally:
            probe.close()

    def explain(self) -> str:
        """Why the request is unanswered. Any thread may ask."""
        return self._state.failure or self._ask_progress(0.5) or "the server has not answered yet"

    def abort(self) -> None:
        """Make `finish` fail in the thread that is in it. The channel is of no more use."""
        self.aborted = True
        self._wake.set()
        self._connection.interrupt()

    @property
    def may_have_arrived(self) -> bool:
        return self._state.may_have_arrived

    @property
    def outcome_unknown(self) -> bool:
        return self._state.outcome_unknown

    def close_if_ended(self) -> None:
        """Call before `start`: a request sent into a dead connection has an unknown outcome."""
        self._connection.close_if_ended()

    def close(self) -> None:
        self._connection.close()
        self._sent = False

    def reset(self) -> bool:
        """Give up the request if it is unanswered. Returns whether the channel can be reused."""
        if self._sent or self.aborted:
            self.close()
        self._state.end()
        return not self.aborted
