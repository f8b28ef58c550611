"""A numbered sequence of requests, one in flight at a time, each retried until it is answered."""

import contextlib
import logging
import math
import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from .._lifecycle import on_fork
from ..protocol.bodies import Pieces
from ..protocol.errors import (
    ServerUnavailableError,
    WaitTimeoutError,
    decode_error,
    gave_up,
    naming_server,
    restate_timeout,
)
from ..protocol.messages import KEY_HEADER, MSGPACK, SENDER_HEADER, Progress
from .address import Address
from .connection import Connection
from .marks import Marks

log = logging.getLogger("replayhub")

# When a wait is first explained in the log, and how often after that.
FIRST_NOTICE_SECONDS = 10.0
NOTICE_SECONDS = 60.0
_OUTAGE_NOTICE_SECONDS = 2.0
# Not the global generator: a retry must not change a seeded program's numbers.
_jitter = random.SystemRandom().uniform


@dataclass(slots=True)
class Request:
    target: str
    body: bytes | Pieces = b""
    # Seconds that the server may wait for data or room.
    wait: float | None = None
    buffer: str | None = None
    method: str = "POST"
    content_type: str = MSGPACK
    # More header lines.
    headers: str = ""


_NO_REQUEST = Request("")


@dataclass
class Link:
    """What the channels to one server share."""

    address: Address
    timeout: float
    marks: Marks
    # Says why retrying is pointless, if it is.
    hopeless: Callable[[], str | None] = lambda: None
    outage_logged_at: float = -math.inf
    longest_silence: float = FIRST_NOTICE_SECONDS

    @property
    def silence(self) -> float:
        """How long a request may go unanswered before we ask the server about it."""
        return min(max(self.timeout / 4, 0.5), self.longest_silence)


class Channel:
    """`start` sends a request and `finish` gets its reply, so that several can be in flight."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._connection = Connection(link.address, link.silence)
        self._request = _NO_REQUEST
        self._wait_until = self._heard_at = self._notice_at = 0.0
        self._failing_since: float | None = None
        self._trouble: str | None = None
        # Whether a byte of the request has left, and whether it still lacks a final answer.
        self.may_have_arrived = self.unanswered = False
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._connection.abandon()
        self._id = os.urandom(12).hex()
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        self._sender = f"{SENDER_HEADER}: {host[:64]}/{os.getpid()}\r\n"
        self._sequence = 0
        self._sent = False
        self._aborted = threading.Event()

    def start(self, request: Request, waited: float = 0) -> None:
        """Never fails for want of a connection: `finish` deals with that.

        `waited` is the part of the request's wait that has passed already.
        """
        if self._sent:
            self.close()
        self._sequence += 1
        self.may_have_arrived, self.unanswered = False, True
        self._request = request
        wait = None if request.wait is None else max(request.wait - waited, 0)
        self._wait_until = time.monotonic() + (wait or 0)
        with contextlib.suppress(OSError):
            self._send(wait)

    def finish(self, patience: float | None = None) -> memoryview:
        """The reply's body. After an error it may be called again: the request keeps its number."""
        self._heard_at = time.monotonic()
        self._notice_at = self._heard_at + FIRST_NOTICE_SECONDS
        self._failing_since, pause = None, 0.0
        while True:
            try:
                return self._attempt()
            except WaitTimeoutError as error:
                raise restate_timeout(error, self._request.wait or 0) from None
            except (OSError, ServerUnavailableError) as error:
                if self._failing_since is None:
                    silent = isinstance(error, TimeoutError)
                    self._failing_since, pause = self._heard_at if silent else time.monotonic(), 0.0
                self._trouble = f"no answer from {self._link.address.url}: {error}"
                self._back_off(self._failing_since, pause, patience)
                pause = min(max(pause * 2, 0.02), 1.0)

    def _attempt(self) -> memoryview:
        if not self._sent:
            left = max(self._wait_until - time.monotonic(), 0)
            self._send(None if self._request.wait is None else round(left, 3))
        try:
            reply = self._connection.receive(self._still_coming)
        except BaseException:
            # Also on Ctrl-C: closing is what ends the wait on the server.
            self.close()
            raise
        self._sent, self._trouble = False, None
        self._link.marks.note(self._request.buffer, reply.headers)
        self.unanswered = reply.status in (429, 502, 503, 504)
        if reply.status >= 300:
            raise decode_error(reply.status, bytes(reply.body))
        return reply.body

    def _send(self, wait: float | None) -> None:
        request = self._request
        target = request.target if wait is None else f"{request.target}?timeout={wait:f}"
        key = f"{KEY_HEADER}: {self._id}:{self._sequence}\r\n"
        lines = f"content-type: {request.content_type}\r\n{key}{self._sender}{request.headers}"
        headers = lines.encode() + self._link.marks.header(request.buffer)
        self._sent = True
        try:
            self._connection.open()
            self.may_have_arrived = True
            self._connection.send(request.method, target, headers, request.body)
        except BaseException:
            self.close()
            raise

    def _back_off(self, since: float, pause: float, patience: float | None) -> None:
        link, now = self._link, time.monotonic()
        patience = link.timeout if patience is None else patience
        if reason := link.hopeless():
            raise ServerUnavailableError(reason) from None
        # The first retry is free: the server may only have closed an idle connection.
        left = since + patience - now
        if (pause and left <= 0) or self._aborted.is_set():
            raise naming_server(
                link.address.url, gave_up(str(self._trouble), now - since)
            ) from None
        if now - since > _OUTAGE_NOTICE_SECONDS and now - link.outage_logged_at > NOTICE_SECONDS:
            link.outage_logged_at = now
            log.warning("%s; retrying for up to %g s", self._trouble, patience)
        if self._aborted.wait(max(min(pause * _jitter(0.5, 1), left), 0)):
            raise ServerUnavailableError("the request was given up") from None

    def _still_coming(self) -> bool:
        reason = None if self._aborted.is_set() else self._ask()
        if reason is None:
            return False
        self._heard_at, self._failing_since, self._trouble = time.monotonic(), None, None
        if self._heard_at >= self._notice_at:
            self._notice_at = self._heard_at + NOTICE_SECONDS
            log.warning("waiting: %s", reason)
        return True

    def _ask(self, silence: float | None = None) -> str | None:
        """What the server says of our request, on a connection of its own."""
        probe = Connection(self._link.address, silence or self._link.silence)
        try:
            probe.send("GET", f"/v1/channels/{self._id}", b"", b"")
            return msgspec.json.decode(probe.receive(lambda: False).body, type=Progress).reason
        except (OSError, msgspec.DecodeError):
            return None
        finally:
            probe.close()

    def explain(self) -> str:
        """Why the request is unanswered. Any thread may ask."""
        return self._trouble or self._ask(silence=0.5) or "the server has not answered yet"

    def abort(self) -> None:
        """Make `finish` fail in the thread that is in it. The channel is of no more use."""
        self._aborted.set()
        self._connection.interrupt()

    @property
    def speaks_json(self) -> bool:
        return self._request.content_type != MSGPACK

    @property
    def aborted(self) -> bool:
        return self._aborted.is_set()

    def freshen(self) -> None:
        """Before `start`. A request into a connection that is dead already has no known fate."""
        self._connection.close_if_ended()

    def close(self) -> None:
        self._connection.close()
        self._sent = False

    def settle(self) -> bool:
        """Give up the request if it is unanswered. Returns whether the channel can be reused."""
        if self._sent or self._aborted.is_set():
            self.close()
        self._request = _NO_REQUEST
        return not self._aborted.is_set()
