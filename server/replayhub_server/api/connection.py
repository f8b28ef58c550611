"""A client's connection. Plain requests to the API get a short way to the app.

A command whose head the connection knows, and whose body came with it, is answered within the read
that brought it. Other plain requests get a task and an ASGI exchange.

uvicorn's way runs more Python for each, and copies a store's body four times. It gets the
connection for good at the first request that is anything but plain: chunked, pipelined, malformed,
or for a page. That handover uses classes which uvicorn does not document, so pyproject.toml caps
its version.
"""

import asyncio
import functools
import http
from collections.abc import Awaitable
from typing import Any, cast

import numpy as np
from starlette.types import Message
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from ..core.idempotency import RequestKey, Revision
from . import sending
from .gateway import Gateway, Reply
from .heads import ENDING, Routes, plain_head
from .started import Started

_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode()
    for status in http.HTTPStatus
}
# Every read that is not into a body lands here, and is dealt with before the next.
_scratch_bytes = bytearray(64 << 10)
_scratch = memoryview(_scratch_bytes)


class _Exchange:
    """One plain request and its reply, as ASGI's `receive` and `send`."""

    def __init__(self, writer: sending.ReplyWriter, size: int, start: memoryview) -> None:
        self._writer = writer
        # Unlike a bytearray, it takes no memory until it is written, so a refusal costs none.
        self._body: memoryview | None = np.empty(size, np.uint8).data
        self._body[: len(start)] = start
        self.missing = size - len(start)
        self.answered = self.is_last = self._gone = False
        self._head = b""
        self._news: asyncio.Event | None = None

    def space(self) -> memoryview:
        """For the rest of the body, which is thrown away after an early refusal."""
        return _scratch[: self.missing] if self._body is None else self._body[-self.missing :]

    def arrived(self, count: int) -> None:
        self.missing -= count
        if self._news is not None and not self.missing:
            self._news.set()

    def end(self) -> None:
        self._gone, self._body = True, None
        if self._news is not None:
            self._news.set()

    async def receive(self) -> Message:
        while not self._gone:
            if self._body is not None and not self.missing:
                body, self._body = self._body, None
                return {"type": "http.request", "body": body}
            self._news = self._news or asyncio.Event()
            self._news.clear()
            await self._news.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Sent alone, the head would wake the client, which could only wait again.
            lines = [b"%s: %s\r\n" % header for header in message["headers"]]
            ending = b"connection: close\r\n\r\n" if self.is_last else b"\r\n"
            self._head = b"".join([_STATUS_LINES[message["status"]], *lines, ending])
            return
        assert not message.get("more_body"), "the API's replies are whole, and say their length"
        self._writer.write(self._head, message["body"])
        # Not before: half of a reply must end the connection.
        self.answered = True
        self.end()


class Connection(asyncio.BufferedProtocol):
    def __init__(self, config: Config, server_state: ServerState, **more: Any) -> None:
        self._gateway = cast(Gateway, config.app)
        self._state = server_state
        self._make_general = functools.partial(HttpToolsProtocol, config, server_state, **more)
        self._general: HttpToolsProtocol | None = None
        self._exchange: _Exchange | None = None
        # What came before the last request was answered.
        self._early = b""
        self._congested = False
        self._lost = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writer = sending.ReplyWriter(self._transport)
        self._state.connections.add(self)  # type: ignore[arg-type]
        self._scope: dict[str, Any] = {
            "type": "http",
            "extensions": {sending.TAKES_PIECES: {}},
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
        }
        self._routes = Routes(self._scope, self._gateway.route_of)

    def get_buffer(self, sizehint: int) -> memoryview:
        exchange = self._exchange
        return exchange.space() if exchange and exchange.missing else _scratch

    def buffer_updated(self, nbytes: int) -> None:
        exchange = self._exchange
        if exchange and exchange.missing:
            exchange.arrived(nbytes)
        elif self._general is not None:
            self._general.data_received(bytes(_scratch[:nbytes]))
        elif exchange and (self._early or not exchange.answered):
            # Reading goes on, or a request that waits would not learn that its client has left.
            self._early += _scratch[:nbytes]
            if len(self._early) > len(_scratch):
                self._transport.pause_reading()
        elif self._congested or not self._start(nbytes):
            self._hand_over(bytes(_scratch[:nbytes]))

    def _start(self, size: int) -> bool:
        """Serve the request that the first `size` bytes of the scratch space begin, if plain."""
        end = _scratch_bytes.find(b"\r\n\r\n", 0, size) + 4
        if end <= 4:
            return False
        if self._run_known(end, size):
            return True
        head = plain_head(_scratch[:end], self._scope)
        if head is None or size - end > head.body_bytes:
            return False
        try:
            exchange = _Exchange(self._writer, head.body_bytes, _scratch[end:size])
        except MemoryError:
            return False
        self._in_task(exchange, self._gateway(head.scope, exchange.receive, exchange.send))
        return True

    def _run_known(self, end: int, size: int) -> bool:
        """Run a command that has come whole, if it has a route. Its head stops at `end`."""
        if (ending := ENDING.search(_scratch_bytes, 0, end)) is None:
            return False
        channel, sequence, boot, number, length = ending.groups()
        if end + int(length) != size:
            return False
        if (route := self._routes[_scratch[: ending.start()].tobytes()]) is None:
            return False
        context = route.context(
            RequestKey(channel.decode(), int(sequence)),
            Revision(int(boot), int(number)) if boot else None,
            size - end,
            self._lost.wait,
        )
        self._exchange = None
        answering = self._gateway.answer(route, context, memoryview(_scratch_bytes[end:size]))
        try:
            awaited = answering.send(None)
        except StopIteration as done:
            reply = done.value
            self._writer.write(_STATUS_LINES[reply.status] + reply.headers + b"\r\n", reply.body)
        else:
            exchange = _Exchange(self._writer, 0, _scratch[:0])
            self._in_task(exchange, self._send_later(Started(answering, awaited), exchange))
        return True

    @staticmethod
    async def _send_later(reply: Awaitable[Reply], exchange: _Exchange) -> None:
        await (await reply).send(exchange.send)

    def _in_task(self, exchange: _Exchange, work: Awaitable[None]) -> None:
        self._exchange = exchange
        task = asyncio.create_task(self._serve(exchange, work))
        self._state.tasks.add(task)
        task.add_done_callback(self._state.tasks.discard)

    async def _serve(self, exchange: _Exchange, work: Awaitable[None]) -> None:
        try:
            await work
        finally:
            if exchange.is_last or not exchange.answered:
                self._transport.close()
            elif self._early and self._exchange is exchange and not self._transport.is_closing():
                self._transport.resume_reading()
                self._hand_over(self._early)

    def _hand_over(self, data: bytes) -> None:
        self._state.connections.discard(self)
        self._exchange, self._early, self._general = None, b"", self._make_general()
        self._general.connection_made(self._transport)
        if self._congested:
            self._general.pause_writing()
        self._general.data_received(data)

    def pause_writing(self) -> None:
        self._congested = True
        if self._general is not None:
            self._general.pause_writing()

    def resume_writing(self) -> None:
        self._congested = False
        if self._general is not None:
            self._general.resume_writing()

    def eof_received(self) -> bool:
        """A client may end its half right behind a request, which gets one turn to answer."""
        asyncio.get_running_loop().call_soon(self._transport.close)
        # TLS has no halves.
        return bool(self._scope["scheme"] == "http")

    def connection_lost(self, exc: Exception | None) -> None:
        self._state.connections.discard(self)
        self._lost.set()
        if self._general is not None:
            self._general.connection_lost(exc)
        elif self._exchange is not None:
            self._exchange.end()

    def shutdown(self) -> None:
        """uvicorn calls this when the server stops."""
        if self._exchange is None or self._exchange.answered:
            self._transport.close()
        else:
            self._exchange.is_last = True
