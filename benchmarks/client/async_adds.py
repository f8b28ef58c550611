"""Adds from asyncio for each second of the client's CPU time, by the library that sends them.

The two bare loops only encode, send and decode. They do not number or retry a request.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from urllib.parse import urlsplit

import httptools
import httpx
import msgspec

import replayhub
from machinery.common import alternate, compare, private_server
from machinery.work import Columns, items, rows
from replayhub.protocol import messages
from replayhub.protocol.data.leaves import pack_values
from replayhub.protocol.data.schema import item_values

ITEMS = rows(items(0, 1000))
# httpx looks through all of its connections and queued requests for each request. So it is fastest
# behind a semaphore, with few connections.
CONNECTIONS = 4
TARGET = "/v1/buffers/b/store"
OURS, BLOCKING, HTTPX, STREAMS = "AsyncClient", "Client", "httpx", "asyncio streams and httptools"

Add = Callable[[Columns], Awaitable[object]]
Opener = Callable[[str], contextlib.AbstractAsyncContextManager[Add]]


def encode(item: Columns) -> bytes:
    store = messages.Store(pack_values(item_values(item, None, 0)), single=True)
    return msgspec.msgpack.encode(store)


def decode(body: bytes) -> messages.Stored:
    return msgspec.msgpack.decode(body, type=messages.Stored)


@contextlib.asynccontextmanager
async def through_async_client(url: str) -> AsyncIterator[Add]:
    async with replayhub.AsyncClient(url) as client:
        yield (await client.buffer("b")).add


@contextlib.asynccontextmanager
async def through_client(url: str) -> AsyncIterator[Add]:
    async def add(item: Columns) -> int:
        return buffer.add(item)

    with replayhub.Client(url) as client:
        buffer = client.buffer("b")
        yield add


@contextlib.asynccontextmanager
async def through_httpx(url: str) -> AsyncIterator[Add]:
    async def add(item: Columns) -> messages.Stored:
        async with connections:
            return decode((await client.post(url + TARGET, content=encode(item))).content)

    connections, headers = asyncio.Semaphore(CONNECTIONS), {"content-type": messages.MSGPACK}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=None) as client:
        yield add


class Reply:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body, self.complete = self.pieces.append, False

    def on_message_complete(self) -> None:
        self.complete = True


@contextlib.asynccontextmanager
async def through_streams(url: str) -> AsyncIterator[Add]:
    async def add(item: Columns) -> messages.Stored:
        reader, writer = connection = await idle.get()
        body, reply = encode(item), Reply()
        writer.write(b"%scontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        parser = httptools.HttpResponseParser(reply)
        while not reply.complete:
            parser.feed_data(await reader.read(1 << 16) or b"closed")
        idle.put_nowait(connection)
        return decode(b"".join(reply.pieces))

    address = urlsplit(url)
    head = f"POST {TARGET} HTTP/1.1\r\nhost: {address.netloc}\r\nuser-agent: bare\r\n".encode()
    head += f"content-type: {messages.MSGPACK}\r\n".encode()
    idle: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
    for _ in range(CONNECTIONS):
        idle.put_nowait(await asyncio.open_connection(address.hostname, address.port))
    yield add
    while not idle.empty():
        idle.get_nowait()[1].close()


async def cpu_seconds(opener: Opener, url: str, *, at_once: bool) -> float:
    async with opener(url) as add:
        started = time.process_time()
        if at_once:
            await asyncio.gather(*map(add, ITEMS))
        else:
            for item in ITEMS:
                await add(item)
        return time.process_time() - started


def rate(buffer: replayhub.Buffer, url: str, opener: Opener, *, at_once: bool) -> float:
    buffer.clear()
    seconds = asyncio.run(cpu_seconds(opener, url, at_once=at_once))
    assert sorted(buffer.get(buffer.ids())["reward"]) == [*range(len(ITEMS))]
    return len(ITEMS) / seconds


def run() -> bool:
    met = []
    with private_server() as (client, _):
        buffer = client.create_buffer("b", capacity=2 * len(ITEMS))
        for at_once, how in ((False, "one after another"), (True, "1,000 at once")):
            openers = {OURS: through_async_client, HTTPX: through_httpx, STREAMS: through_streams}
            openers |= {} if at_once else {BLOCKING: through_client}
            rates = alternate(
                {
                    name: partial(rate, buffer, client.url, opener, at_once=at_once)
                    for name, opener in openers.items()
                },
                rounds=7,
                title=f"Adds for each second of CPU time, {how}",
            )
            met.append(compare(f"{how}: AsyncClient / httpx", rates[OURS], rates[HTTPX], least=2))
            compare(f"{how}: AsyncClient / streams", rates[OURS], rates[STREAMS])
    return all(met)
