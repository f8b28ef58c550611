"""What a connection reads: a bounded number of bytes ahead, and bodies straight to their memory."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

import numpy as np

from replayhub.protocol.errors import InvalidRequestError, show

from ..service.errors import ClientLeftError

# Reading pauses once this much is pending.
MAX_HEAD_BYTES = 32 << 10
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]*)?")


class Incoming:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        # Read, but not yet taken.
        self.pending = bytearray()
        # The part of a body that is still to come.
        self.space: memoryview | None = None
        self.received = 0
        # Whether the client has ended its half, or the connection is lost.
        self.ended = asyncio.Event()
        # Whether the server waits for the client to send.
        self.awaited = False
        self._paused = False
        self._news = asyncio.Event()

    def add(self, data: memoryview) -> None:
        self.append(data)
        self.pause_if_full()
        self._news.set()

    def append(self, data: memoryview) -> None:
        self.received += len(data)
        self.pending += data

    def pause_if_full(self) -> None:
        """Until then reading goes on, or a request that waits would not learn that it was left."""
        if len(self.pending) >= MAX_HEAD_BYTES:
            self._paused = True
            self._transport.pause_reading()

    def filled(self, count: int) -> None:
        """That many bytes were read into `space`."""
        assert self.space is not None
        self.received += count
        self.space = self.space[count:] or None
        if self.space is None:
            self._news.set()

    def end(self) -> None:
        self.ended.set()
        self._news.set()

    def resume(self) -> None:
        if self._paused and not self.ended.is_set() and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()

    async def more(self) -> None:
        """Wait until more is pending, or until `space` is full."""
        if self.ended.is_set():
            raise ClientLeftError("the client left before it had sent the whole request")
        self._news.clear()
        self.resume()
        self.awaited = True
        try:
            await self._news.wait()
        finally:
            self.awaited = False

    def take(self, most: int) -> bytearray:
        taken = self.pending[:most]
        self._discard(most)
        return taken

    def _discard(self, most: int) -> None:
        del self.pending[:most]
        if len(self.pending) < MAX_HEAD_BYTES:
            self.resume()

    async def some(self, most: int) -> bytearray:
        while not self.pending:
            await self.more()
        return self.take(most)

    async def fill(self, memory: memoryview) -> None:
        count = min(len(self.pending), len(memory))
        memory[:count] = memoryview(self.pending)[:count]
        self._discard(count)
        self.space = memory[count:] or None
        try:
            while self.space is not None:
                await self.more()
        finally:
            self.space = None

    async def line(self) -> bytes:
        while (end := self.pending.find(b"\r\n")) < 0:
            if len(self.pending) >= MAX_HEAD_BYTES:
                raise InvalidRequestError("the chunked body has a line that does not end")
            await self.more()
        return bytes(self.take(end + 2)[:end])


class Body:
    """A request's body, of which nothing is read until it is asked for."""

    def __init__(
        self,
        incoming: Incoming,
        transport: asyncio.Transport,
        size: int | None,
        expects_continue: bool,
    ) -> None:
        self._incoming, self._transport = incoming, transport
        # None if it is chunked.
        self.size = size
        self.unread = size != 0
        self._uninvited = expects_continue and self.unread

    @property
    def has_come(self) -> bool:
        return self.size is not None and self.size <= len(self._incoming.pending)

    @property
    def can_be_skipped(self) -> bool:
        """Whether it is certain where the next request starts."""
        return not self.unread or (self.size is not None and not self._uninvited)

    def invite(self) -> None:
        if self._uninvited and not self._transport.is_closing():
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._uninvited = False

    async def first_byte(self, timeout: float | None) -> int | None:
        """Of a body that is not chunked. None if it has not come in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._incoming.pending:
                    await self._incoming.more()
                return self._incoming.pending[0]
        return None

    async def whole(self) -> memoryview:
        assert self.size is not None
        # Unlike a bytearray, it takes no memory until it is written.
        memory = np.empty(self.size, np.uint8).data
        self.invite()
        await self._incoming.fill(memory)
        self.unread = False
        return memory

    async def pieces(self) -> AsyncIterator[bytearray]:
        """Of a chunked body."""
        incoming = self._incoming
        self.invite()
        while left := _chunk_size(await incoming.line()):
            while left:
                piece = await incoming.some(left)
                left -= len(piece)
                yield piece
            if await incoming.line():
                raise InvalidRequestError("a chunk of the body is longer than it says")
        while await incoming.line():
            pass  # Trailers mean nothing here.
        self.unread = False

    async def skip(self) -> None:
        """Many clients read no reply until they have sent everything."""
        left = (self.size or 0) if self.unread else 0
        while left:
            left -= len(await self._incoming.some(left))
        self.unread = False


def _chunk_size(line: bytes) -> int:
    if not (match := _CHUNK_HEAD.fullmatch(line)):
        raise InvalidRequestError(f"a chunk of the body starts with {show(line)}, not its size")
    return int(match[1], 16)
