"""One kept-alive HTTP/1.1 connection.

It is a socket and llhttp, because `http.client` spends longer on a reply's headers than the
server spends on a batch, and cannot tell a slow server from a lost one.
"""

import contextlib
import os
import re
import socket
from collections.abc import Callable
from typing import TypeVar

import httptools
import numpy as np

from ..protocol.bodies import MOST_PARTS, Pieces, drop_sent
from ..protocol.heap import expect_churn
from ..protocol.messages import REVISION_HEADER
from .address import Address

# The status, the headers by their names in lower case, and a body that no later reply reuses.
HttpReply = tuple[int, dict[bytes, bytes], memoryview]
_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")

_FIRST_READ = 1 << 16
_REVISION = REVISION_HEADER.encode()
# How the server answers a command that succeeded. Any other head goes to llhttp.
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\ncontent-type: application/msgpack\r\ncontent-length: (\d{1,10})\r\n"
    rb"(?:%s: ([!-~]+)\r\n)?\r\n" % _REVISION
)


class _ParsedReply:
    """llhttp calls the `on_*` methods."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes] = []
        self.length: int | None = None
        self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if b"content-length" in self.headers:
            self.length = int(self.headers[b"content-length"])

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        self.complete = True


class ClientConnection:
    """Every failure is an OSError, after which the connection must be closed."""

    def __init__(self, address: Address, silence: float) -> None:
        self._address = address
        self._silence = silence
        self._socket: socket.socket | None = None
        # Whether the descriptor can be written directly, as it cannot under TLS or on Windows.
        self._direct = False

    def __del__(self) -> None:
        self.abandon()

    def open(self) -> socket.socket:
        if (connected := self._socket) is None:
            self._socket = connected = self._address.connect(self._silence)
            self._direct = type(connected) is socket.socket and hasattr(os, "writev")
            expect_churn(_FIRST_READ)
        return connected

    def close_if_ended(self) -> None:
        """Nothing comes on an idle connection but its end."""
        if (connected := self._socket) is None:
            return
        connected.settimeout(0)
        try:
            socket.socket.recv(connected, 1, socket.MSG_PEEK)
        except BlockingIOError:
            connected.settimeout(self._silence)
            return
        except OSError:
            pass
        self.close()

    def send(self, head: bytes, body: bytes | Pieces) -> None:
        connected = self._socket or self.open()
        if isinstance(body, Pieces):
            self._send_all(connected, [head, *body.parts])
            return
        # The socket's own calls would first poll for room, which is nearly always there.
        try:
            sent = os.writev(connected.fileno(), (head, body)) if self._direct else 0
        except BlockingIOError:
            sent = 0
        if sent < len(head) + len(body):
            parts: list[bytes | memoryview] = [head, body]
            drop_sent(parts, sent)
            self._send_all(connected, parts)

    def _send_all(self, connected: socket.socket, parts: list[bytes | memoryview]) -> None:
        """Not sendall, whose timeout covers the whole of a large body.

        In few calls, since after each a sending thread must win the GIL back from a busy actor.
        """
        gathers = self._direct
        if not gathers and sum(map(len, parts)) < _FIRST_READ:
            parts = [b"".join(parts)]
        while parts:
            sent = connected.sendmsg(parts[:MOST_PARTS]) if gathers else connected.send(parts[0])
            drop_sent(parts, sent)

    def receive(self, still_coming: Callable[[], bool]) -> HttpReply:
        """Read one reply. After each spell of silence, `still_coming` says whether to go on."""
        if (connected := self._socket) is None:
            raise ConnectionError("the connection was closed")
        first = _read(connected.recv, _FIRST_READ, still_coming)
        if head := _USUAL_HEAD.match(first):
            digits, revision = head.groups()
            body, length = memoryview(first)[head.end() :], int(digits)
            if len(body) < length:
                body = _read_rest(connected, body, length, still_coming)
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
            if reply.complete or reply.length is not None:
                break
            data = _read(connected.recv, _FIRST_READ, still_coming)
        body = memoryview(b"".join(reply.pieces))
        if reply.length is not None and not reply.complete:
            body = _read_rest(connected, body, reply.length, still_coming)
        if reply.headers.get(b"connection", b"").lower() == b"close":
            self.close()
        return parser.get_status_code(), reply.headers, body

    def interrupt(self) -> None:
        """End the connection, also for a thread that is blocked on it."""
        if (connected := self._socket) is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.abandon()

    def abandon(self) -> None:
        """Let go of the socket without ending the connection, which a parent may still use."""
        connected, self._socket = self._socket, None
        if connected is not None:
            connected.close()


def _read_rest(
    connected: socket.socket, start: memoryview, length: int, still_coming: Callable[[], bool]
) -> memoryview:
    """The whole body. It goes straight into the memory that large arrays will be views of."""
    expect_churn(length)
    body = np.empty(length, np.uint8).data
    body[: len(start)] = start
    rest = body[len(start) :]
    while rest:
        rest = rest[_read(connected.recv_into, rest, still_coming) :]
    return body


def _read(
    receive: Callable[[_Argument], _Result], argument: _Argument, still_coming: Callable[[], bool]
) -> _Result:
    while True:
        try:
            if result := receive(argument):
                return result
            raise ConnectionError("the connection was closed")
        except TimeoutError as error:
            # With an errno it is the kernel giving up on the connection, not our timer.
            if error.errno or not still_coming():
                raise TimeoutError("no reply came") from None
