"""A client's connection. It has one request at a time, from its head until its reply is sent.

A command whose head the connection knows is answered within the read that completes its body,
unless it has to wait for something else. Any other request gets a task.

An ASGI server would run more Python for each, copy a store's body several times, and put no bound
on pipelined requests or on unsent replies.
"""

import asyncio
import contextlib
import http
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, cast

from replayhub.protocol.errors import ReplayHubError

from ..core.idempotency import RequestKey, Revision
from ..service.context import Context
from ..service.errors import ClientLeftError
from .gateway import Gateway
from .heads import ENDING, Head, Routes, read_head
from .incoming import Body, Incoming
from .replies import Reply, refusal
from .request import HttpRequest, Route
from .sending import ReplyWriter
from .started import Started

# A client that moves less than this has made no progress.
PROGRESS_BYTES = 64 << 10

_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode()
    for status in http.HTTPStatus
}
# Every read that is not into a body lands here, and is dealt with before the next.
_scratch_bytes = bytearray(256 << 10)
_scratch = memoryview(_scratch_bytes)
# What a read brings is not charged to the allowance. So only a request's first read may fill the
# scratch space, and only while few connections are busy with such a long read.
_short_scratch = _scratch[: 64 << 10]
_MAX_LONG_READS = 16
_long_reads: set["Connection"] = set()


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self,
        gateway: Gateway,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        on_lost: Callable[["Connection"], None],
        on_configured: Callable[[], None],
    ) -> None:
        self._gateway, self._allowance = gateway, gateway.allowance
        self._spawn, self._on_lost, self._on_configured = spawn, on_lost, on_configured
        # For a connection that the server has no room for: makes the error for its one request.
        self.turned_away: Callable[[], Exception] | None = None
        # None while it has a request.
        self.idle_since: float | None = monotonic()
        self.made = self.used = self.is_last = self._dropped = False
        # Of a request that is being read, or run in a task.
        self._context: Context | None = None
        # A command without a task, which waits for the rest of its body, and what it awaits.
        self._receiving: tuple[Coroutine[Any, None, None], object] | None = None
        # Of the newest reply, until that is known to have arrived.
        self._key: RequestKey | None = None
        self._unsent = False
        # While the server holds a part of that reply: frees its share of the allowance.
        self._release: Callable[[], None] | None = None
        # The seconds that the server has waited for the client since it had moved `_mark` bytes.
        self.stalled_for = 0.0
        self._mark: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._incoming, self._writer = Incoming(self._transport), ReplyWriter(self._transport)
        # So it is paused for as long as the transport holds anything.
        self._transport.set_write_buffer_limits(1, 0)
        self._scope: dict[str, Any] = {
            "type": "http",
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
            "server": (transport.get_extra_info("sockname") or ())[:2] or None,
        }
        self._routes = Routes(self._scope, self._gateway.route_of)
        self._disconnected = self._incoming.ended.wait
        self.made = True

    def get_buffer(self, sizehint: int) -> memoryview:
        if self.idle_since is None:
            return self._incoming.space or _short_scratch
        crowded = len(_long_reads) >= _MAX_LONG_READS or self._allowance.crowded
        return _short_scratch if crowded else _scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self.idle_since is None:
            if self._incoming.space is None:
                self._incoming.add(_scratch[:nbytes])
            else:
                self._incoming.filled(nbytes)
                if self._receiving and self._incoming.space is None:
                    self._advance(self._receiving[0])
            return
        if self.turned_away or not self._run_known(nbytes):
            self._incoming.add(_scratch[:nbytes])
            self._go_on_in_task(None)
        if nbytes > len(_short_scratch) and self.idle_since is None:
            _long_reads.add(self)

    def _run_known(self, size: int) -> bool:
        """Run the command in the scratch space, if it has a route and nothing follows it."""
        end = _scratch_bytes.find(b"\r\n\r\n", 0, size) + 4
        if (ending := ENDING.search(_scratch_bytes, 0, end)) is None:
            return False
        channel, sequence, boot, number, length = ending.groups()
        if (lacking := end + int(length) - size) < 0:
            return False
        route = self._routes[_scratch[: ending.start()].tobytes()]
        if route is None or (lacking and not route.says_msgpack):
            return False
        context = route.context(
            RequestKey(channel.decode(), int(sequence)),
            Revision(int(boot), int(number)) if boot else None,
            size - end,
            self._disconnected,
        )
        if lacking:
            self.idle_since, self.used, self.stalled_for, self._mark = None, True, 0, None
            self._incoming.append(_scratch[end:size])
            self._advance(self._exchange_known(route, context, int(length)))
            self._incoming.pause_if_full()
            return True
        answering = self._gateway.answer(route, context, memoryview(_scratch_bytes[end:size]))
        try:
            awaited = answering.send(None)
        except StopIteration as done:
            self._send(context, done.value)
            if self._release is None:
                self.idle_since, self.used = monotonic(), True
            else:
                self._go_on_in_task(None)
        else:
            self._go_on_in_task(self._send_later(context, Started(answering, awaited)))
        return True

    async def _exchange_known(self, route: Route, context: Context, size: int) -> None:
        body = Body(self._incoming, self._transport, size, expects_continue=False)
        self._context = context
        await self._send_later(context, self._gateway.answer(route, context, body))
        self._context = None
        await self._finish(body)

    def _advance(self, exchange: Coroutine[Any, None, None]) -> None:
        """Run it until it waits. It gets a task unless it waits only for its body."""
        self._receiving = None
        try:
            awaited = exchange.send(None)
        except StopIteration:
            if self.is_last or self._incoming.pending:
                self._go_on_in_task(None)
            else:
                self._become_idle()
        else:
            self._receiving = exchange, awaited
            if self._incoming.space is None:
                self._stop_receiving()

    def _stop_receiving(self) -> None:
        """Leave the rest of the command to a task."""
        if self._receiving:
            begun, self._receiving = Started(*self._receiving), None
            self._go_on_in_task(begun)

    def make_last(self) -> None:
        self.is_last = True
        self._stop_receiving()

    async def _send_later(self, context: Context, reply: Awaitable[Reply]) -> None:
        done = await reply
        # The requests behind one whose client has left must not consume anything.
        self.is_last |= done.status >= 400 and self._incoming.ended.is_set()
        self._send(context, done)

    def _send(self, context: Context, reply: Reply) -> None:
        ending = b"connection: close\r\n\r\n" if self.is_last else b"\r\n"
        # Behind a proxy, the next request may be another channel's.
        if self._unsent:
            self._set_unsent(False)
        self._key = context.key
        if self._writer.write(_STATUS_LINES[reply.status] + reply.headers + ending, reply.body):
            self._release = self._gateway.unsent.hold(context, len(reply.body), reply.shared)
            self._set_unsent(True)
            self.stalled_for, self._mark = 0, None
        elif context.held:
            self._allowance.resize(context, 0)
            if context.changed and self._allowance.kept.size and not self._transport.is_closing():
                self._note_delivery()

    def _go_on_in_task(self, begun: Awaitable[None] | None) -> None:
        self.idle_since, self.used = None, True
        self._spawn(self._serve(begun))

    async def _serve(self, begun: Awaitable[None] | None) -> None:
        """Until no request is pending."""
        try:
            if begun is not None:
                await begun
            await self._drain()
            while self._has_request():
                await self._exchange()
                if self._incoming.pending:
                    # Other clients get a turn between pipelined requests.
                    await asyncio.sleep(0)
            if not self.is_last and not self._incoming.ended.is_set():
                self._become_idle()
        except ClientLeftError:
            pass
        finally:
            if self.idle_since is None:
                self._transport.close()

    def _become_idle(self) -> None:
        self.idle_since = monotonic()
        _long_reads.discard(self)
        self._incoming.resume()

    def _has_request(self) -> bool:
        pending = self._incoming.pending
        # Some clients end a body with a line break that its length leaves out.
        if pending.startswith((b"\r", b"\n")):
            pending[:] = pending.lstrip(b"\r\n")
        return bool(pending) and not self.is_last and not self._transport.is_closing()

    async def _exchange(self) -> None:
        self.stalled_for, self._mark = 0, None
        try:
            head = await read_head(self._incoming, self._scope)
        except ReplayHubError as error:
            self.is_last = True
            self._send(context := Context(), refusal(error, context))
            await self._linger()
            return
        body = Body(self._incoming, self._transport, head.body_bytes, head.expects_continue)
        request = HttpRequest(head.scope, self._disconnected)
        await self._send_later(request.context, self._respond(request, head, body))
        # Its memory is no longer charged, and the rest may take long.
        del request
        await self._finish(body)

    async def _finish(self, body: Body) -> None:
        """Send the rest of the reply, and pass over what is unread of its request."""
        await self._drain()
        if not self.is_last or body.has_come:
            await body.skip()
        if self.is_last and (body.unread or self._incoming.pending):
            await self._linger()

    async def _respond(self, request: HttpRequest, head: Head, body: Body) -> Reply:
        self._context = request.context
        reply = await self._gateway.respond(request, body, self.turned_away)
        self._context = None
        if self.turned_away or not head.keep_alive or not body.can_be_skipped:
            self.is_last = True
        if head.scope["method"] == "HEAD":
            reply.body = b""
        elif request.options:
            self._on_configured()
        return reply

    async def _drain(self) -> None:
        if (release := self._release) is not None:
            try:
                await self._writer.drain()
            finally:
                self._release = None
                release()
            if not self._transport.is_closing():
                self._note_delivery()

    async def _linger(self) -> None:
        """To close with bytes unread would reset the connection, and the reply could be lost."""
        await self._drain()
        if not self._transport.is_closing() and self._transport.can_write_eof():
            with contextlib.suppress(OSError):
                self._transport.write_eof()
        while True:
            await self._incoming.some(len(_scratch))

    def pause_writing(self) -> None:
        self._writer.writable.clear()

    def resume_writing(self) -> None:
        self._writer.writable.set()

    def eof_received(self) -> bool:
        """A client may end its half right behind a request. Unless that waits, it is answered."""
        self._incoming.end()
        self._stop_receiving()
        # TLS has no halves.
        return self.idle_since is None and self._scope["scheme"] == "http"

    def connection_lost(self, exc: Exception | None) -> None:
        self._incoming.end()
        self._stop_receiving()
        self._writer.writable.set()
        if not self._dropped:
            self._set_unsent(False)
        _long_reads.discard(self)
        self._on_lost(self)

    @property
    def holds_memory(self) -> bool:
        return self._release is not None or bool(self._context and self._context.held)

    def note_time(self, seconds: float) -> None:
        """Count these seconds against the client if the server waits for it, and it is stalled."""
        if self._release is None and not self._transport.is_closing():
            self._note_delivery()
        waits = self._release or self._incoming.awaited or self._transport.is_closing()
        if waits and self.idle_since is None:
            moved = self._incoming.received - self._writer.undelivered()
            if self._mark is not None and moved - self._mark < PROGRESS_BYTES:
                self.stalled_for += seconds
                return
            self.stalled_for, self._mark = 0, moved
            return
        self.stalled_for, self._mark = 0, None

    def _note_delivery(self) -> None:
        """A socket takes several MiB, so a reply that was written whole may not have arrived."""
        if self._key is not None:
            self._set_unsent(self._writer.undelivered() > 0)
            self._key = self._key if self._unsent else None

    def _set_unsent(self, unsent: bool) -> None:
        self._unsent = unsent
        self._allowance.kept.set_unsent(self._key, unsent)

    def drop(self) -> None:
        """Without a word, which a client would take for the reply to its next request."""
        self._note_delivery()
        self._dropped = True
        self._transport.abort()
