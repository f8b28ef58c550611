"""One HTTP request: its headers, its body, and what it is doing now."""

import functools
import re
from collections.abc import Callable
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from replayhub.protocol.errors import (
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    show,
    with_status,
)
from replayhub.protocol.limits import MAX_JSON_BYTES, MAX_REPLY_BYTES, check_seconds, too_large
from replayhub.protocol.messages import (
    CHANNEL_PATTERN,
    KEY_HEADER,
    MARK_HEADER,
    SENDER_HEADER,
    SHARD_HEADER,
)

from ..core.idempotency import Key, Mark

DEFAULT_TIMEOUT = 60.0
MAX_WAITERS = 4096
MAX_WAITING_BYTES = 2 << 30

_KEY = re.compile(f"({CHANNEL_PATTERN}):([0-9]{{1,18}})".encode())
_MARK = re.compile(rb"([0-9]{1,19}):([0-9]{1,18})")
_KEY_HEADER, _MARK_HEADER = KEY_HEADER.encode(), MARK_HEADER.encode()
_SENDER_HEADER, _SHARD_HEADER = SENDER_HEADER.encode(), SHARD_HEADER.encode()


class ClientLeftError(ServerUnavailableError):
    """Nobody is there to answer."""


# Clients send the same few query strings over and over.
@functools.lru_cache(maxsize=64)
def _timeout(query: bytes) -> float | None:
    given = dict(parse_qsl(query.decode("latin-1"))).get("timeout")
    try:
        return None if given is None else check_seconds(float(given))
    except ValueError:
        return check_seconds(given)


@functools.lru_cache(maxsize=1024)
def _plain(name: bytes) -> str:
    return printable(name.decode(errors="replace"))


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


class Call:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._query: bytes = scope["query_string"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.reply_headers: list[tuple[bytes, bytes]] = []
        # Whether it speaks msgpack, and not JSON.
        self.binary = False
        self.body_bytes = 0
        self._peer = scope.get("client")
        # For the metrics.
        self.route = "other"
        self.error_code: str | None = None
        self.key: Key | None = None
        self.mark: Mark | None = None
        self.shard = self.headers.get(_SHARD_HEADER)
        # Whether the reply acknowledges a change.
        self.changed = False
        self.progress: Callable[[], str] = lambda: "the server is working on it"
        # While the call waits: ends the wait with an error.
        self.dismiss: Callable[[ReplayHubError], None] | None = None

    def read_headers(self) -> None:
        if (key := self.headers.get(_KEY_HEADER)) is not None:
            if not (match := _KEY.fullmatch(key)):
                raise InvalidRequestError(
                    f"header {KEY_HEADER} is {show(key)}, but must be <channel>:<number>"
                )
            self.key = Key(match[1].decode(), int(match[2]))
        if match := _MARK.fullmatch(self.headers.get(_MARK_HEADER, b"")):
            self.mark = Mark(int(match[1]), int(match[2]))

    @property
    def reply_limit(self) -> int:
        return MAX_REPLY_BYTES if self.binary else MAX_JSON_BYTES

    @property
    def sender(self) -> str:
        """What the client calls itself, or else its address."""
        given = self.headers.get(_SENDER_HEADER, b"")
        return _plain(given[:100]) or (self._peer[0] if self._peer else "unknown")

    def timeout(self, default: float = DEFAULT_TIMEOUT) -> float:
        given = _timeout(self._query)
        return default if given is None else given

    async def read_body(self, limit: int, cure: str) -> memoryview:
        size = int(self.headers.get(b"content-length", 0))
        body = bytearray()
        # A chunked body does not say its size, so check as it grows.
        while max(size, len(body)) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeftError("the client left")
            # A view is the whole body, in memory of its own.
            if isinstance(part := message["body"], memoryview):
                self.body_bytes = size
                return part
            body += part
            if not message.get("more_body") and len(body) <= limit:
                self.body_bytes = len(body)
                return memoryview(body)
        raise too_large("the body", max(size, len(body)), limit, cure)

    async def client_left(self) -> None:
        """Returns when the connection closes. uvicorn does not cancel a handler for that."""
        while (await self._receive())["type"] != "http.disconnect":
            pass


class Calls:
    """The calls in progress, by channel, and the bounds on those that wait."""

    def __init__(self) -> None:
        self._by_channel: dict[str, Call] = {}
        self._waiting: set[Call] = set()
        self._waiting_bytes = 0
        self._closed = False

    def enter(self, call: Call) -> None:
        self._check_open()
        if call.key is None:
            return
        earlier = self._by_channel.get(call.key.channel)
        if earlier is not None and earlier.key is not None:
            if earlier.key.sequence > call.key.sequence:
                raise ConflictError(f"channel {call.key.channel!r} has gone on to a later request")
            if earlier.dismiss is not None:
                earlier.dismiss(ServerUnavailableError("a retry took this request's place"))
        self._by_channel[call.key.channel] = call

    def leave(self, call: Call) -> None:
        if call.key is not None and self._by_channel.get(call.key.channel) is call:
            del self._by_channel[call.key.channel]

    def progress(self, channel: str) -> str | None:
        call = self._by_channel.get(channel)
        return None if call is None else call.progress()

    def start_waiting(self, call: Call) -> None:
        self._check_open()
        if len(self._waiting) >= MAX_WAITERS:
            crowd = f"{MAX_WAITERS} requests are waiting already, which is the limit"
        elif self._waiting_bytes + call.body_bytes > MAX_WAITING_BYTES:
            crowd = f"waiting requests hold {MAX_WAITING_BYTES >> 30} GiB already, the limit"
        else:
            self._waiting.add(call)
            self._waiting_bytes += call.body_bytes
            return
        raise with_status(429, ServerUnavailableError(crowd))

    def stop_waiting(self, call: Call) -> None:
        self._waiting.remove(call)
        self._waiting_bytes -= call.body_bytes

    def close(self) -> None:
        self._closed = True
        for call in list(self._waiting):
            if call.dismiss is not None:
                call.dismiss(ServerUnavailableError("the server is shutting down"))

    def _check_open(self) -> None:
        if self._closed:
            raise ServerUnavailableError("the server is shutting down")
