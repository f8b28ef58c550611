"""A real writer's store, recorded from the wire, as a template for any writer's."""

import contextlib
import itertools
import re
import socket
import threading
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

import replayhub
from machinery.work import Columns, items
from replayhub.protocol import messages

# The template must give a real writer's bytes for these. Msgpack has several forms of a length.
_SIZES = (10, 10, 10, 1, 11, 37, 130, 300, 1024)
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
_encode = msgspec.msgpack.Encoder().encode


class Position(NamedTuple):
    """What a writer carries from a reply to its next request."""

    # The header's whole line, or nothing.
    revision: bytes
    cursors: msgspec.Raw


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
    return Position(_REVISION.search(head)[0], _decode_reply(body).cursors)


class StoreTemplate:
    """A store's head with gaps, and its message, which is encoded again with other items."""

    def __init__(self, first: bytes, later: bytes) -> None:
        """Takes a stream's first request, which has no revision yet, and a later one."""
        self._recorded = first, later
        cursors = msgspec.msgpack.decode(split(first)[1], type=_Store).streams.cursors
        self.start = Position(b"", cursors)
        head, body = split(later)
        head = head.replace(b"%", b"%%")
        head = head.replace(_KEY.search(head)[1], b"%(channel)s:%(number)d")
        head = head.replace(_SENDER.search(head)[1], b"%(sender)s")
        head = _LENGTH.sub(b"content-length: %(length)d", head)
        self._head = head.replace(_REVISION.search(head)[0], b"%(revision)s")
        self._message = msgspec.msgpack.decode(body, type=messages.Store)

    def __reduce__(self) -> tuple[type, tuple[bytes, bytes]]:
        # The message holds views, which cannot be pickled.
        return StoreTemplate, self._recorded

    def request(
        self,
        sender: bytes,
        channel: bytes,
        number: int,
        position: Position,
        columns: Columns,
        rows: slice,
    ) -> bytes:
        for leaf in self._message.items:
            values = columns[leaf.path[0]][rows]
            leaf.shape, leaf.data = values.shape, values.data
        self._message.streams.cursors = position.cursors
        body = _encode(self._message)
        gaps = {b"sender": sender, b"channel": channel, b"number": number, b"length": len(body)}
        gaps[b"revision"] = position.revision
        return self._head % gaps + body


def record(buffer_name: str, url: str) -> StoreTemplate:
    """Stores some items through a writer with its defaults, and learns from what it sent."""
    stops = list(itertools.accumulate(_SIZES, initial=0))
    stores, columns = list(itertools.starmap(slice, itertools.pairwise(stops))), items(0, stops[-1])
    with (
        _relay(url) as (relay_url, exchanges),
        replayhub.Client(relay_url) as client,
        client.buffer(buffer_name).writer() as writer,
    ):
        for rows in stores:
            # In one call, so that the writer's timer cannot split them.
            writer.extend({name: column[rows] for name, column in columns.items()})
            writer.flush()
    exchanges = [one for one in exchanges if re.match(rb"POST \S+/store\b", one[0])]
    template = StoreTemplate(exchanges[0][0], exchanges[1][0])
    position = template.start
    for rows, (request, reply) in zip(stores, exchanges, strict=True):
        channel, _, number = _KEY.search(request)[1].rpartition(b":")
        sender = _SENDER.search(request)[1]
        if template.request(sender, channel, int(number), position, columns, rows) != request:
            raise AssertionError("the template does not give the bytes that a writer sends")
        position = position_after(*split(reply))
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
