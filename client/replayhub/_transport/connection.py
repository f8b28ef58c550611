"""One kept-alive HTTP/1.1 connection.

It is a socket and llhttp, because `http.client` spends longer on a reply's headers than the
server spends on a batch, and cannot tell a slow server from a lost one.
"""

import contextlib
import socket
from collections.abc import Callable

import httptools
import numpy as np

from ..protocol.bodies import MOST_PARTS, Pieces, drop_sent
from ..protocol.heap import expect_churn
from .address import Address

_FIRST_READ = 1 << 16


class HttpReply:
    """llhttp calls the `on_*` methods."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = memoryview(b"")
        self.pieces: list[bytes] = []
        self.head_complete = False
        self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.head_complete = True

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        self.complete = True


def _send_all(connected: socket.socket, parts: list[bytes | memoryview]) -> None:
    """Not sendall, whose timeout covers the whole of a large body.

    In few calls, since after each a sending thread must win the GIL back from a busy actor.
    """
    gathers = type(connected) is socket.socket and hasattr(connected, "sendmsg")
    if not gathers and sum(map(len, parts)) < _FIRST_READ:
        parts = [b"".join(parts)]
    while parts:
        sent = connected.sendmsg(parts[:MOST_PARTS]) if gathers else connected.send(parts[0])
        drop_sent(parts, sent)


class ClientConnection:
    """Every failure is an OSError, after which the connection must be closed."""

    def __init__(self, address: Address, silence: float) -> None:
        self._address = address
        self._silence = silence
        self._socket: socket.socket | None = None

    def __del__(self) -> None:
        self.abandon()

    def open(self) -> socket.socket:
        if (connected := self._socket) is None:
            self._socket = connected = self._address.connect(self._silence)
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

    def send(self, method: str, target: str, headers: bytes, body: bytes | Pieces) -> None:
        connected = self.open()
        line = f"{method} {self._address.prefix}{target} HTTP/1.1\r\n".encode()
        head = b"%s%s%scontent-length: %d\r\n\r\n" % (
            line,
            self._address.headers,
            headers,
            len(body),
        )
        _send_all(connected, [head, *body.parts] if isinstance(body, Pieces) else [head, body])

    def receive(self, still_coming: Callable[[], bool]) -> HttpReply:
        """Read one reply. After each spell of silence, `still_coming` says whether to go on."""
        reply = HttpReply()
        parser = httptools.HttpResponseParser(reply)
        scratch = np.empty(_FIRST_READ, np.uint8).data
        length = None
        while not reply.complete and length is None:
            try:
                parser.feed_data(scratch[: self._read(scratch, still_coming)])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise ConnectionError("the reply is not HTTP") from None
            if reply.head_complete and b"content-length" in reply.headers:
                expect_churn(length := int(reply.headers[b"content-length"]))
        start = b"".join(reply.pieces)
        reply.status, reply.body = parser.get_status_code(), memoryview(start)
        if length is not None and not reply.complete:
            # The rest goes straight into the memory that large arrays will be views of.
            reply.body = np.empty(length, np.uint8).data
            reply.body[: len(start)] = start
            rest = reply.body[len(start) :]
            while rest:
                rest = rest[self._read(rest, still_coming) :]
        if reply.headers.get(b"connection", b"").lower() == b"close":
            self.close()
        return reply

    def _read(self, into: memoryview, still_coming: Callable[[], bool]) -> int:
        while self._socket is not None:
            try:
                if count := self._socket.recv_into(into):
                    return count
                break
            except TimeoutError as error:
                # With an errno it is the kernel giving up on the connection, not our timer.
                if error.errno or not still_coming():
                    raise TimeoutError("no reply came") from None
        raise ConnectionError("the connection was closed")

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
