"""Every way in which a call waits. `AsyncClient` replaces them with ways that yield to its loop."""

import _socket
import socket
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from ..protocol.interrupts import unless_interrupt

if TYPE_CHECKING:
    import ssl

_Result = TypeVar("_Result")


class Waiting:
    """These block the thread."""

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def queue(self) -> SimpleQueue[None]:
        """For one waiter, whom any thread may wake. An interrupt could leave an Event locked."""
        return SimpleQueue()

    def run(self, call: Callable[[], _Result]) -> _Result:
        """For a call that can only block, such as reading a file on a network."""
        return call()

    def cancellably(self, call: Callable[[], None]) -> None:
        """For a wait before a call has done anything, even one that must then run to its end."""
        call()

    def resolve(self, host: bytes, port: int) -> Sequence[tuple[Any, ...]]:
        """`socket`'s own `create_connection` and `getaddrinfo` can swallow an interrupt."""
        return _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)

    def connect(self, family: int, target: tuple[Any, ...], timeout: float) -> socket.socket:
        """A socket whose calls raise TimeoutError once they have waited for `timeout`."""
        connected = socket.socket(family, socket.SOCK_STREAM)
        try:
            connected.settimeout(timeout)
            connected.connect(target)
            return connected
        except BaseException:
            connected.close()
            raise

    def start_tls(
        self, connected: socket.socket, context: "ssl.SSLContext", host: str
    ) -> socket.socket:
        return context.wrap_socket(connected, server_hostname=host)

    def peek(self, connected: socket.socket, seconds: float) -> bytes | None:
        """The next byte, which stays unread. It is empty at the end, and None if nothing comes."""
        usual = connected.gettimeout()
        try:
            try:
                connected.settimeout(seconds)
                return socket.socket.recv(connected, 1, socket.MSG_PEEK)
            finally:
                connected.settimeout(usual)
        except unless_interrupt(OSError) as error:
            return None if isinstance(error, BlockingIOError | TimeoutError) else b""

    def finalizer(self, action: Callable[[], object]) -> Callable[[], object]:
        """What to give `when_collected` for an action that may wait."""
        return action


BLOCKING = Waiting()
