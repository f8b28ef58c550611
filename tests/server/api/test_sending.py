"""Row views bypass the transport, whose own bytes must still come in their turn."""

import asyncio
import socket

import numpy as np
import pytest
import uvloop

from replayhub.protocol.bodies import Pieces
from replayhub_server.api import sending
from replayhub_server.core.storage.row_views import RowView


class Protocol(asyncio.Protocol):
    """It takes attributes, as its base does not."""


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("earlier", [0, 8 << 20])
@pytest.mark.parametrize(("count", "width"), [(3, 10), (3000, 10), (3000, 4099)])
def test_every_byte_comes_once_and_in_order(new_loop, earlier, count, width):
    rng = np.random.default_rng(0)
    column, slots = rng.integers(1, 256, (50, width), np.uint8), rng.integers(0, 50, count)
    wanted = bytes(earlier) + b"head" + column[slots].tobytes() + b"tail"

    async def exchange(ours, theirs):
        loop = asyncio.get_running_loop()
        transport, protocol = await loop.connect_accepted_socket(Protocol, ours)
        writer = sending.ReplyWriter(transport)
        protocol.pause_writing, protocol.resume_writing = writer.writable.clear, writer.writable.set
        transport.write(bytes(earlier))
        # The socket has room again before the transport can know.
        received = bytearray(theirs.recv(1 << 20) if earlier else b"")
        writer.write(b"head", Pieces([RowView(column, slots), b"tail"]))
        column[:] = 0
        draining = asyncio.create_task(writer.drain())
        draining.add_done_callback(lambda _: transport.close())
        theirs.setblocking(False)
        while more := await loop.sock_recv(theirs, 1 << 20):
            received += more
        return received

    ours, theirs = socket.socketpair()
    with theirs, asyncio.Runner(loop_factory=new_loop) as runner:
        theirs.settimeout(20)
        assert np.array_equal(runner.run(exchange(ours, theirs)), bytearray(wanted))
