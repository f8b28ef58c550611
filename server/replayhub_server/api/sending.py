"""Sends a reply's parts, straight to the socket where that is possible.

uvloop would hold a small reply until it has served every other connection that is ready, and a
transport would keep row views, whose rows may change meanwhile.
"""

import asyncio
import contextlib
import os
import sys
from collections import deque
from collections.abc import Sequence

from replayhub.protocol.bodies import MOST_PARTS, Pieces, drop_sent

from ..core.storage.row_views import MAX_VIEWED_BYTES, RowView

if sys.platform == "linux":
    import fcntl
    import termios

# A quick reader would keep the loop in `write` for the whole of a larger reply.
_DIRECT_BYTES = MAX_VIEWED_BYTES + (1 << 20)
# The most that a transport gets at a time. TLS makes copies of it, and keeps their room.
_SLICE_BYTES, _TLS_SLICE_BYTES = 2 << 20, 256 << 10


def _views(parts: Sequence[bytes | memoryview | RowView]) -> list[bytes | memoryview]:
    return [
        view for part in parts for view in (part.views() if isinstance(part, RowView) else [part])
    ]


class ReplyWriter:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        plain = transport.get_extra_info("sslcontext") is None
        self._socket: int = transport.get_extra_info("socket").fileno()
        self._direct = plain and hasattr(os, "writev")
        self._slice = _SLICE_BYTES if plain else _TLS_SLICE_BYTES
        self._rest: deque[bytes | memoryview] = deque()
        # The protocol clears it while it is paused.
        self.writable = asyncio.Event()
        self.writable.set()

    def write(self, head: bytes, body: bytes | Pieces) -> bool:
        """Returns whether some of it is left, which `drain` must send before any other reply."""
        transport = self._transport
        # Once it is closed, the socket's number may be another connection's.
        if transport.is_closing():
            return False
        rest: list[bytes | memoryview]
        rest = [head, body] if isinstance(body, bytes) else _views((head, *body.parts))
        size = len(body)
        if self._direct and size <= _DIRECT_BYTES and not transport.get_write_buffer_size():
            try:
                unsent = len(head) + size
                while unsent := unsent - (sent := os.writev(self._socket, rest[:MOST_PARTS])):
                    drop_sent(rest, sent)
                return False
            except OSError:
                pass  # The socket is full. If it has failed, the transport will find that.
        if isinstance(body, Pieces) and RowView in map(type, body.parts):
            rest = [b"".join(rest)]
        self._rest.extend(rest)
        self._write_slice()
        return bool(self._rest) or not self.writable.is_set()

    async def drain(self) -> None:
        """Returns once the system has the whole reply, or the connection is gone."""
        try:
            while not self._transport.is_closing():
                await (asyncio.sleep(0) if self.writable.is_set() else self.writable.wait())
                if not self._rest or self._transport.is_closing():
                    break
                self._write_slice()
        finally:
            self._rest.clear()

    def _write_slice(self) -> None:
        parts, room = [], self._slice
        while self._rest and room:
            if len(part := self._rest.popleft()) > room:
                self._rest.appendleft(memoryview(part)[room:])
                part = memoryview(part)[:room]
            parts.append(part)
            room -= len(part)
        self._transport.writelines(parts)

    def undelivered(self) -> int:
        """The bytes that the client's machine lacks. Only Linux tells of those in the socket."""
        count = sum(map(len, self._rest)) + self._transport.get_write_buffer_size()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
                count += int.from_bytes(queued, sys.byteorder)
        return count
