"""One kept-alive HTTP/1.1 connection.

It is a socket and llhttp, because `http.client` spends longer on a reply's headers than the
server spends on a batch, and cannot tell a slow server from a lost one.
"""

import functools
import os
import re
import socket
from collections.abc import Callable
from typing import TypeVar

import httptools
import numpy as np

from .._collection import when_collected
from ..protocol.bodies import MOST_PARTS, Pieces, drop_sent
from ..protocol.heap import expect_churn
from ..protocol.interrupts import unless_interrupt
from ..protocol.messages import REVISION_HEADER
from .address import Address
from .origin import Origin

# The status, the headers by their names in lower case, and a body that no later reply reuses.
HttpReply = tuple[int, dict[bytes, bytes], memoryview]
_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")

_FIRST_READ = 1 << 16
# For a reply that left the server just as it was asked about the request.
_LAST_CHANCE_SECONDS = 0.1
_REVISION = REVISION_HEADER.encode()
# How the server answers a command that succeeded. Any other head goes to llhttp.
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\ncontent-type: application/msgpack\r\ncontent-length: (\d{1,10})\r\n"
    rb"(?:%s: ([!-~]+)\r\n)?\r\n" % _REVISION
)


class _ParsedReply:
    """llhttp calls the `on_*` functions. They run no Python, where it could lose an interrupt."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes] = []
        self.complete: set[str] = set()
        self.on_header, self.on_body = self.headers.__setitem__, self.pieces.append
        self.on_headers_complete = functools.partial(self.complete.add, "head")
        self.on_message_complete = functools.partial(self.complete.add, "body")


class ClientConnection:
    """Every failure is an OSError, after which the connection must be closed."""

    # Where it leads, once it has been opened.
    origin: Origin

    def __init__(self, address: Address, silence: float) -> None:
        self._address = address
        self._silence = silence
        self._peek = address.waiting.peek
        self._socket: socket.socket | None = None
        self.is_open = False
        # Whether the descriptor can be written directly, as it cannot under TLS or on Windows.
        self._direct = False
        # The latest socket again, for when the connection is collected without being closed.
        self._latest: list[socket.socket] = []
        when_collected(self, functools.partial(_close_each, self._latest))

    def open(self) -> socket.socket:
        if (connected := self._socket) is None:
            connected, self.origin = self._address.connect(self._silence)
            self._latest[:] = [connected]
            self._direct = not self.origin.secure and hasattr(os, "writev")
            self._socket, self.is_open = connected, True
            expect_churn(_FIRST_READ)
        return connected

    def close_if_ended(self) -> None:
        """Nothing comes on an idle connection but its end."""
        if self._socket is not None and self._peek(self._socket, 0) is not None:
            self.close()

    def has_reply(self) -> bool:
        """After a failed `send`: whether the server has answered without reading all of it."""
        return self._socket is not None and bool(self._peek(self._socket, 0))

    def send(
        self, head: bytes, body: bytes | Pieces, still_coming: Callable[[], bool] = lambda: False
    ) -> None:
        """Whenever the server has long taken nothing, `still_coming` says whether to go on."""
        connected = self._socket or self.open()
        if isinstance(body, Pieces):
            self._send_all(connected, [head, *body.parts], still_coming)
            return
        # The socket's own calls would first poll for room, which is nearly always there.
        try:
            sent = os.writev(connected.fileno(), (head, body)) if self._direct else 0
        except unless_interrupt(BlockingIOError):
            sent = 0
        if sent < len(head) + len(body):
            parts: list[bytes | memoryview] = [head, body]
            drop_sent(parts, sent)
            self._send_all(connected, parts, still_coming)

    def _send_all(
        self,
        connected: socket.socket,
        parts: list[bytes | memoryview],
        still_coming: Callable[[], bool],
    ) -> None:
        """Not sendall, whose timeout covers the whole of a large body.

        In few calls, since after each a sending thread must win the GIL back from a busy actor.
        """
        direct = self._direct
        if not direct and sum(map(len, parts)) < _FIRST_READ:
            parts = [b"".join(parts)]
        while parts:
            try:
                sent = connected.sendmsg(parts[:MOST_PARTS]) if direct else connected.send(parts[0])
            except unless_interrupt(TimeoutError) as error:
                if error.errno or not still_coming():
                    raise TimeoutError("the request was not read") from None
            else:
                drop_sent(parts, sent)

    def receive(self, still_coming: Callable[[], bool]) -> HttpReply:
        """Read one reply. After each spell of silence, `still_coming` says whether to go on."""
        if (connected := self._socket) is None:
            raise ConnectionError("the connection was closed")
        first = self._read(connected, connected.recv, _FIRST_READ, still_coming)
        if head := _USUAL_HEAD.match(first):
            digits, revision = head.groups()
            body, length = memoryview(first)[head.end() :], int(digits)
            if len(body) < length:
                body = self._read_rest(connected, body, length, still_coming)
            if len(body) == length:
                return 200, {_REVISION: revision} if revision else {}, body
        return self._parse(connected, first, still_coming)

    def _parse(
        self, connected: socket.socket, data: bytes, still_coming: Callable[[], bool]
    ) -> HttpReply:
        reply = _ParsedReply()
        parser = httptools.HttpResponseParser(reply)
        while True:
            try:
                parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise ConnectionError("the reply is not HTTP") from None
            headers = {name.lower(): value for name, value in reply.headers.items()}
            length = headers.get(b"content-length")
            if "body" in reply.complete or ("head" in reply.complete and length is not None):
                break
            data = self._read(connected, connected.recv, _FIRST_READ, still_coming)
        body = memoryview(b"".join(reply.pieces))
        if length is not None and "body" not in reply.complete:
            body = self._read_rest(connected, body, int(length), still_coming)
        if headers.get(b"connection", b"").lower() == b"close":
            self.close()
        return parser.get_status_code(), headers, body

    def _read_rest(
        self,
        connected: socket.socket,
        start: memoryview,
        length: int,
        still_coming: Callable[[], bool],
    ) -> memoryview:
        """The whole body. It goes straight into the memory that large arrays will be views of."""
        expect_churn(length)
        body = np.empty(length, np.uint8).data
        body[: len(start)] = start
        rest = body[len(start) :]
        while rest:
            rest = rest[self._read(connected, connected.recv_into, rest, still_coming) :]
        return body

    def _read(
        self,
        connected: socket.socket,
        receive: Callable[[_Argument], _Result],
        argument: _Argument,
        still_coming: Callable[[], bool],
    ) -> _Result:
        while True:
            try:
                if result := receive(argument):
                    return result
                raise ConnectionError("the connection was closed")
            except unless_interrupt(TimeoutError) as error:
                # With an errno it is the kernel giving up on the connection, not our timer.
                if error.errno or not (
                    still_coming() or self._peek(connected, _LAST_CHANCE_SECONDS)
                ):
                    raise TimeoutError("no reply came") from None

    def interrupt(self) -> None:
        """End the connection, also for a thread that is blocked on it."""
        try:
            if (connected := self._socket) is not None:
                socket.socket.shutdown(connected, socket.SHUT_RDWR)
        except unless_interrupt(OSError):
            return

    def close(self) -> None:
        self.interrupt()
        self.abandon()

    def abandon(self) -> None:
        """Let go of the socket without ending the connection, which a parent may still use."""
        self._socket, self.is_open = None, False
        _close_each(self._latest)


def _close_each(sockets: list[socket.socket]) -> None:
    for connected in sockets:
        connected.close()
