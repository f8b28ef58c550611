"""The limit: a bare TCP exchange of the same bytes with another process, which does nothing else.

As ours does, it turns Nagle's algorithm off, receives in place and keeps requests in flight. It
also reuses its memory, which a real client cannot.
"""

import contextlib
import multiprocessing
import socket
import struct
import time
from collections.abc import Iterator

from machinery.loops import SECONDS

# As many as batches() has. It beat one, and eight gained nothing.
IN_FLIGHT = 3
_SIZES = struct.Struct("QQ")
_STAMP = 8


def _receive(connection: socket.socket, into: memoryview) -> bool:
    while into:
        if not (count := connection.recv_into(into, 0, socket.MSG_WAITALL)):
            return False
        into = into[count:]
    return True


def _serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sizes = _SIZES.unpack(connection.recv(_SIZES.size, socket.MSG_WAITALL))
            request, reply = (memoryview(bytearray(b"x" * size)) for size in sizes)
            while _receive(connection, request):
                reply[-_STAMP:] = request[-_STAMP:]
                connection.sendall(reply)


@contextlib.contextmanager
def server() -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(listener,), daemon=True)
        process.start()
        address = listener.getsockname()
    try:
        yield address
    finally:
        process.terminate()
        process.join()


def rate(address: tuple[str, int], sent: int, received: int) -> float:
    """Exchanges a second. Each request ends with its number, and its reply must too."""
    request, reply = (memoryview(bytearray(b"x" * size)) for size in (sent, received))
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_SIZES.pack(sent, received))
        asked = answered = 0
        started = time.perf_counter()
        while (going := time.perf_counter() < started + SECONDS) or answered < asked:
            while going and asked < answered + IN_FLIGHT:
                request[-_STAMP:] = asked.to_bytes(_STAMP)
                connection.sendall(request)
                asked += 1
            if not _receive(connection, reply) or int.from_bytes(reply[-_STAMP:]) != answered:
                raise AssertionError("a reply is missing, or answers another request")
            answered += 1
        return answered / (time.perf_counter() - started)


def step_rate(address: tuple[str, int], n: int, item_bytes: int) -> float:
    """Ids and priorities go out, and items come back with their ids and weights."""
    return rate(address, n * (8 + 8), n * (item_bytes + 8 + 4))
