"""Sends a reply's parts, straight to the socket where that is possible.

uvloop would hold a small reply until it has served every other connection that is ready, and a
transport would keep row views, whose rows may change meanwhile.
"""

import asyncio
import os
from collections.abc import Sequence

from replayhub.protocol.bodies import MOST_PARTS, Pieces, drop_sent

from ..core.storage.row_views import RowView

# An ASGI extension: a reply's body may be `Pieces`.
TAKES_PIECES = "replayhub.pieces"

Parts = Sequence[bytes | memoryview | RowView]


def join(parts: Parts) -> bytes:
    return b"".join(_views(parts))


def _views(parts: Parts) -> list[bytes | memoryview]:
    return [
        view for part in parts for view in (part.views() if isinstance(part, RowView) else [part])
    ]


class ReplyWriter:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        direct = hasattr(os, "writev") and transport.get_extra_info("sslcontext") is None
        self._socket = transport.get_extra_info("socket").fileno() if direct else None

    def write(self, head: bytes, body: bytes | Pieces) -> None:
        transport = self._transport
        # Once it is closed, the socket's number may be another connection's.
        if transport.is_closing():
            return
        rest: list[bytes | memoryview]
        rest = [head, body] if isinstance(body, bytes) else _views((head, *body.parts))
        if self._socket is not None and not transport.get_write_buffer_size():
            try:
                while rest:
                    drop_sent(rest, os.writev(self._socket, rest[:MOST_PARTS]))
            except OSError:
                pass  # The socket is full. If it has failed, the transport will find that.
        if not rest:
            return
        if isinstance(body, Pieces) and RowView in map(type, body.parts):
            transport.write(b"".join(rest))
        else:
            transport.writelines(rest)
