"""A client's connection. Plain requests to the API get a short way to the app.

uvicorn's way runs more Python for each, and copies a store's body four times. It gets the
connection for good at the first request that is anything but plain: chunked, pipelined, malformed,
or for a page. That handover uses classes which uvicorn does not document, so pyproject.toml caps
its version.
"""

import asyncio
import functools
import http
from typing import Any, cast

import httptools
import numpy as np
from starlette.types import ASGIApp, Message, Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from replayhub.protocol.bodies import Pieces
from replayhub.protocol.limits import MAX_BODY_BYTES

from . import sending

# An ASGI extension: a reply's body may be `Pieces`.
TAKES_PIECES = "replayhub.pieces"

_PLAIN_METHODS = frozenset((b"POST", b"GET", b"PUT", b"PATCH", b"DELETE"))
_PLAIN_PATHS = (b"/v1/", b"/healthz")
_UNUSUAL = frozenset((b"transfer-encoding", b"expect", b"upgrade"))
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode()
    for status in http.HTTPStatus
}
# Every read that is not into a body lands here, and is dealt with before the next.
_scratch_bytes = bytearray(64 << 10)
_scratch = memoryview(_scratch_bytes)


class _Head:
    """A request's first line and headers. llhttp calls the `on_*` methods."""

    method = url = b""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}

    def on_url(self, url: bytes) -> None:
        self.url = url

    def on_header(self, name: bytes, value: bytes) -> None:
        # llhttp drops only the white space before a value.
        self.headers[name.lower()] = value.rstrip()


def _plain_head(data: memoryview) -> _Head | None:
    """None for a head that is malformed, or whose URL would need decoding."""
    head = _Head()
    parser = httptools.HttpRequestParser(head)
    try:
        parser.feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    head.method, url = parser.get_method(), head.url
    for_the_api = head.method in _PLAIN_METHODS and url.startswith(_PLAIN_PATHS)
    literal = url.isascii() and b"%" not in url and b"#" not in url
    return head if for_the_api and literal and parser.get_http_version() == "1.1" else None


class _Exchange:
    """One plain request and its reply, as ASGI's `receive` and `send`."""

    def __init__(self, transport: asyncio.Transport, size: int, start: memoryview) -> None:
        self._transport = transport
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
        body = message["body"]
        if not self._transport.is_closing():
            parts = body.parts if isinstance(body, Pieces) else (body,)
            sending.send(self._transport, (self._head, *parts))
        # Not before: half of a reply must end the connection.
        self.answered = True
        self.end()


class Connection(asyncio.BufferedProtocol):
    def __init__(self, config: Config, server_state: ServerState, **more: Any) -> None:
        self._app: ASGIApp = config.loaded_app
        self._state = server_state
        self._make_general = functools.partial(HttpToolsProtocol, config, server_state, **more)
        self._general: HttpToolsProtocol | None = None
        self._exchange: _Exchange | None = None
        # What came before the last request was answered.
        self._early = b""
        self._congested = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._state.connections.add(self)  # type: ignore[arg-type]
        self._scope: dict[str, Any] = {
            "type": "http",
            "extensions": {TAKES_PIECES: {}},
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
        }

    def get_buffer(self, sizehint: int) -> memoryview:
        exchange = self._exchange
        return exchange.space() if exchange and exchange.missing else _scratch

    def buffer_updated(self, nbytes: int) -> None:
        exchange, data = self._exchange, _scratch[:nbytes]
        if exchange and exchange.missing:
            exchange.arrived(nbytes)
        elif self._general is not None:
            self._general.data_received(bytes(data))
        elif exchange and (self._early or not exchange.answered):
            # Reading goes on, or a request that waits would not learn that its client has left.
            self._early += data
            if len(self._early) > len(_scratch):
                self._transport.pause_reading()
        elif self._congested or not self._start(data):
            self._hand_over(bytes(data))

    def _start(self, data: memoryview) -> bool:
        """Serve the request that `data`, the start of the scratch space, begins, if it is plain."""
        end = _scratch_bytes.find(b"\r\n\r\n", 0, len(data))
        if end <= 0 or (head := _plain_head(data[: end + 4])) is None:
            return False
        headers, start = head.headers, data[end + 4 :]
        path, _, query = head.url.partition(b"?")
        length = headers.get(b"content-length", b"0")
        if not (
            _UNUSUAL.isdisjoint(headers)
            and headers.get(b"connection", b"keep-alive") == b"keep-alive"
            and length.isdigit()
            and len(length) <= 10
            and len(start) <= int(length) <= MAX_BODY_BYTES
        ):
            return False
        try:
            self._exchange = exchange = _Exchange(self._transport, int(length), start)
        except MemoryError:
            return False
        scope = self._scope | {
            "method": head.method.decode(),
            "path": path.decode(),
            "query_string": query,
            "headers": headers.items(),
        }
        task = asyncio.create_task(self._serve(scope, exchange))
        self._state.tasks.add(task)
        task.add_done_callback(self._state.tasks.discard)
        return True

    async def _serve(self, scope: Scope, exchange: _Exchange) -> None:
        try:
            await self._app(scope, exchange.receive, exchange.send)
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
