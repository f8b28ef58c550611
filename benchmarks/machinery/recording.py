"""A real writer's store, recorded from the wire, as a template for any writer's."""

import contextlib
import re
import socket
import threading
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import numpy as np

import replayhub
from machinery.work import Columns, items
from replayhub.protocol import messages

_HEAD_END = b"\r\n\r\n"
_LENGTH = re.compile(rb"content-length: (\d+)")
_KEY, _SENDER, _REVISION = (
    re.compile(rb"%s: ([^\r]+)\r\n" % name.encode())
    for name in (messages.KEY_HEADER, messages.SENDER_HEADER, messages.REVISION_HEADER)
)


class _Cursors(msgspec.Struct):
    cursors: msgspec.Raw


class _Store(msgspec.Struct):
    streams: _Cursors


_decode_reply = msgspec.msgpack.Decoder(_Cursors).decode


class Position(NamedTuple):
    """What a writer carries from a reply to its next request."""

    # The header's whole line, or nothing.
    revision: bytes
    cursors: bytes


def split(data: bytes) -> tuple[bytes, bytes] | None:
    """The head and the body of an HTTP message, or None if it is not complete yet."""
    if (end := data.find(_HEAD_END)) < 0:
        return None
    head, body = data[: end + len(_HEAD_END)], data[end + len(_HEAD_END) :]
    length = _LENGTH.search(head)
    return (head, body) if len(body) >= (int(length[1]) if length else 0) else None


def position_after(head: bytes, body: bytes) -> Position:
    if not head.startswith(b"HTTP/1.1 200 "):
        raise AssertionError(f"a store was refused: {head + body!r}")
    return Position(_REVISION.search(head)[0], bytes(_decode_reply(body).cursors))


class StoreTemplate:
    """The bytes of a store, with gaps for what differs between writers and between stores."""

    def __init__(self, first: bytes, later: bytes) -> None:
        """Takes a stream's first request, which has no revision yet, and a later one."""
        self.start = Position(b"", _cursors_in(split(first)[1]))
        head, self._body = split(later)
        head = head.replace(b"%", b"%%")
        head = head.replace(_KEY.search(head)[1], b"%(channel)s:%(number)d")
        head = head.replace(_SENDER.search(head)[1], b"%(sender)s")
        self._head = head.replace(_REVISION.search(head)[0], b"%(revision)s")
        cursors = _cursors_in(self._body)
        self._cursors_from = self._body.rindex(cursors)
        self._cursors_to = self._cursors_from + len(cursors)

    def bodies(self, columns: Columns) -> np.ndarray:
        """A row of bytes for each store, which take the items in order."""
        recorded = np.frombuffer(self._body, np.uint8)
        leaves = msgspec.msgpack.decode(self._body, type=messages.Store).items
        bodies = np.tile(recorded, (len(columns["reward"]) // leaves[0].shape[0], 1))
        for leaf in leaves:
            at = np.frombuffer(leaf.data, np.uint8).ctypes.data - recorded.ctypes.data
            values = columns[leaf.path[0]].view(np.uint8).reshape(len(bodies), -1)
            bodies[:, at : at + leaf.data.nbytes] = values
        return bodies

    def request(
        self, sender: bytes, channel: bytes, number: int, position: Position, body: memoryview
    ) -> bytes:
        gaps = {b"sender": sender, b"channel": channel, b"number": number}
        gaps[b"revision"] = position.revision
        before, after = body[: self._cursors_from], body[self._cursors_to :]
        return b"".join([self._head % gaps, before, position.cursors, after])


def _cursors_in(body: bytes) -> bytes:
    return bytes(msgspec.msgpack.decode(body, type=_Store).streams.cursors)


def record(buffer_name: str, url: str, size: int) -> StoreTemplate:
    """Stores a few items through a writer with its defaults, and learns from what it sent."""
    columns = items(0, 3 * size)
    # The cursors that the last store carries must be those of an episode that is under way.
    columns["terminated"][:] = False
    with (
        _relay(url) as (relay_url, exchanges),
        replayhub.Client(relay_url) as client,
        client.buffer(buffer_name).writer() as writer,
    ):
        for start in range(0, 3 * size, size):
            # In one call, so that the writer's timer cannot split them.
            writer.extend({name: column[start : start + size] for name, column in columns.items()})
            writer.flush()
    (first, _), (second, reply), (third, _) = (
        exchange for exchange in exchanges if re.match(rb"POST \S+/store\b", exchange[0])
    )
    template = StoreTemplate(first, second)
    channel, _, number = _KEY.search(third)[1].rpartition(b":")
    sender, position = _SENDER.search(third)[1], position_after(*split(reply))
    body = template.bodies(columns)[2].data
    if template.request(sender, channel, int(number), position, body) != third:
        raise AssertionError("the template does not give the bytes that a writer sends")
    return template


@contextlib.contextmanager
def _relay(url: str) -> Iterator[tuple[str, list[tuple[bytes, bytes]]]]:
    """Yields a URL that leads to the server, and the requests and replies that have passed."""
    server, exchanges = urlsplit(url), []

    def read(connection: socket.socket) -> bytes:
        data = b""
        while split(data) is None:
            if not (more := connection.recv(1 << 16)):
                raise ConnectionError
            data += more
        return data

    def pass_on(near: socket.socket) -> None:
        far = socket.create_connection((server.hostname, server.port))
        with near, far, contextlib.suppress(ConnectionError):
            while True:
                far.sendall(request := read(near))
                exchanges.append((request, reply := read(far)))
                near.sendall(reply)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=pass_on, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", exchanges
        finally:
            listener.shutdown(socket.SHUT_RDWR)
