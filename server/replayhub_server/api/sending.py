"""Sends a reply's parts. A transport would keep row views, whose rows may change meanwhile."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from replayhub.protocol.bodies import MOST_PARTS, drop_sent

from ..core.storage.row_views import RowView

Parts = Sequence[bytes | memoryview | RowView]


def join(parts: Parts) -> bytes:
    return b"".join(_views(parts))


def send(transport: asyncio.Transport, parts: Parts) -> None:
    if RowView not in map(type, parts):
        transport.writelines(parts)  # type: ignore[arg-type]
        return
    views = _views(parts)
    encrypts = transport.get_extra_info("sslcontext") is not None
    if hasattr(os, "writev") and not encrypts and not transport.get_write_buffer_size():
        _write_what_fits(transport.get_extra_info("socket").fileno(), views)
    if views:
        transport.write(b"".join(views))


def _views(parts: Parts) -> list[bytes | memoryview]:
    return [
        view for part in parts for view in (part.views() if isinstance(part, RowView) else [part])
    ]


def _write_what_fits(socket: int, views: list[bytes | memoryview]) -> None:
    """Leaves the rest in `views`. If the connection has failed, the transport will find that."""
    with contextlib.suppress(OSError):
        while views:
            drop_sent(views, os.writev(socket, views[:MOST_PARTS]))
