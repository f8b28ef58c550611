"""Sockets, pauses and queues whose waits yield to the event loop, or block in another thread.

None of them belongs to a loop between two waits, so a client can go from one loop to the next.
"""

import _thread
import asyncio
import contextlib
import functools
import os
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from .._transport.waiting import Waiting
from ..protocol.errors import InvalidRequestError
from .greenlets import can_suspend, suspend, unshielded, wake

_Result = TypeVar("_Result")


def _wait_for(connected: socket.socket, seconds: float, *, writable: bool) -> None:
    loop, descriptor = asyncio.get_running_loop(), connected.fileno()
    ready = loop.create_future()
    try:
        (loop.add_writer if writable else loop.add_reader)(descriptor, wake, ready)
    except NotImplementedError:
        raise InvalidRequestError(
            f"AsyncClient cannot run in a {type(loop).__name__}: use asyncio.SelectorEventLoop"
        ) from None
    try:
        suspend(ready, seconds)
    finally:
        (loop.remove_writer if writable else loop.remove_reader)(descriptor)


class _Socket(socket.socket):
    """It is non-blocking, but its calls behave as if its timeout were `patience`."""

    patience = 0.0

    def patiently(
        self, operation: Callable[..., _Result], *arguments: Any, writes: bool = False
    ) -> _Result:
        if not can_suspend():
            try:
                self.settimeout(self.patience)
                return operation(*arguments)
            finally:
                self.settimeout(0)
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                writable = writes
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                writable = isinstance(error, ssl.SSLWantWriteError)
            # Only after a try: the time may have passed because the loop was blocked.
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            _wait_for(self, left, writable=writable)

    def recv(self, *arguments: Any) -> bytes:
        return self.patiently(super().recv, *arguments)

    def recv_into(self, *arguments: Any) -> int:
        return self.patiently(super().recv_into, *arguments)

    def send(self, *arguments: Any) -> int:
        return self.patiently(super().send, *arguments, writes=True)

    def sendmsg(self, *arguments: Any) -> int:
        return self.patiently(super().sendmsg, *arguments, writes=True)

    def reach(self, target: tuple[Any, ...]) -> None:
        try:
            self.connect(target)
        except BlockingIOError:
            self.patiently(self._check_connected, writes=True)

    def _check_connected(self) -> None:
        if code := self.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        try:
            self.getpeername()
        except OSError:
            raise BlockingIOError from None


class _TlsSocket(_Socket, ssl.SSLSocket):  # type: ignore[misc]
    pass


class _Queue(SimpleQueue[None]):
    _waiter: asyncio.Future[None] | None = None

    def put(self, item: None, block: bool = True, timeout: float | None = None) -> None:
        super().put(item)
        if (waiter := self._waiter) is not None:
            # The loop may have been closed meanwhile.
            with contextlib.suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(wake, waiter)

    def get(self, block: bool = True, timeout: float | None = None) -> None:
        if not can_suspend():
            return super().get(block, timeout)
        self._waiter = waiter = asyncio.get_running_loop().create_future()
        try:
            if self.empty():
                suspend(waiter, timeout)
        finally:
            self._waiter = None
        return super().get(block=False)


class LoopWaiting(Waiting):
    def sleep(self, seconds: float) -> None:
        if can_suspend():
            suspend(asyncio.get_running_loop().create_future(), seconds)
        else:
            super().sleep(seconds)

    def queue(self) -> SimpleQueue[None]:
        return _Queue()

    def cancellably(self, call: Callable[[], None]) -> None:
        if can_suspend():
            unshielded(call)
        else:
            call()

    def resolve(self, host: bytes, port: int) -> Sequence[tuple[Any, ...]]:
        if not can_suspend():
            return super().resolve(host, port)
        with contextlib.suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
        return self.run(functools.partial(Waiting.resolve, self, host, port))

    def run(self, call: Callable[[], _Result]) -> _Result:
        if not can_suspend():
            return call()
        # Not the loop's executor, which the program may have filled with long work.
        results, errors, done = list[_Result](), list[Exception](), _Queue()

        def work() -> None:
            try:
                results.append(call())
            except Exception as error:
                errors.append(error)
            done.put(None)

        _thread.start_new_thread(work, ())
        done.get()
        if errors:
            raise errors.pop()
        return results[0]

    def connect(self, family: int, target: tuple[Any, ...], timeout: float) -> socket.socket:
        connected = _Socket(family, socket.SOCK_STREAM)
        try:
            connected.patience = timeout
            connected.settimeout(0)
            if can_suspend():
                connected.reach(target)
            else:
                connected.patiently(connected.connect, target)
            return connected
        except BaseException:
            connected.close()
            raise

    def start_tls(
        self, connected: socket.socket, context: ssl.SSLContext, host: str
    ) -> socket.socket:
        context.sslsocket_class = _TlsSocket
        secure = context.wrap_socket(connected, server_hostname=host, do_handshake_on_connect=False)
        assert isinstance(connected, _Socket)
        assert isinstance(secure, _TlsSocket)
        try:
            secure.patience = connected.patience
            secure.patiently(secure.do_handshake)
            return secure
        except BaseException:
            secure.close()
            raise

    def peek(self, connected: socket.socket, seconds: float) -> bytes | None:
        if seconds and can_suspend():
            _wait_for(connected, seconds, writable=False)
            seconds = 0
        return super().peek(connected, seconds)

    def finalizer(self, action: Callable[[], object]) -> Callable[[], object]:
        """In a thread, since the garbage collector can neither await nor hold up the loop."""
        return functools.partial(_in_thread, action)


def _in_thread(action: Callable[[], object]) -> None:
    # Python starts none while it exits, and by then the exit hooks do this work.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(action, ())


class LoopLock:
    """Call it for the running loop's lock. An `asyncio.Lock` could be used in only one loop."""

    def __init__(self) -> None:
        self._current: tuple[object, asyncio.Lock] | None = None

    def __call__(self) -> asyncio.Lock:
        loop = asyncio.get_running_loop()
        if self._current is None or self._current[0] is not loop:
            self._current = loop, asyncio.Lock()
        return self._current[1]
