"""One HTTP request. Its headers become a `Context`, which in turn gives the reply's headers."""

import functools
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Scope

from replayhub.protocol.commands import Command
from replayhub.protocol.errors import InvalidRequestError, show
from replayhub.protocol.limits import check_seconds
from replayhub.protocol.messages import (
    AHEAD_HEADER,
    CHANNEL_PATTERN,
    KEY_HEADER,
    REVISION_HEADER,
    SENDER_HEADER,
    SHARD_HEADER,
    WAITED_HEADER,
)

from ..core.idempotency import RequestKey, Revision
from ..monitoring.words import printable
from ..service.context import DEFAULT_TIMEOUT, Context

KEY_PATTERN = f"({CHANNEL_PATTERN}):([0-9]{{1,18}})"
REVISION_PATTERN = "([0-9]{1,19}):([0-9]{1,18})"
_KEY, _REVISION = re.compile(KEY_PATTERN.encode()), re.compile(REVISION_PATTERN.encode())
_KEY_HEADER, _REVISION_HEADER = KEY_HEADER.encode(), REVISION_HEADER.encode()
_SENDER_HEADER, _SHARD_HEADER = SENDER_HEADER.encode(), SHARD_HEADER.encode()
_SECONDS, _COUNT = re.compile(rb"[0-9]{1,9}(\.[0-9]{1,20})?"), re.compile(rb"[0-9]{1,9}")


# Clients send the same few query strings over and over.
@functools.lru_cache(maxsize=64)
def _timeout(query: bytes) -> float | None:
    given = dict(parse_qsl(query.decode("latin-1"))).get("timeout")
    try:
        return None if given is None else check_seconds(float(given))
    except ValueError:
        return check_seconds(given)


@functools.lru_cache(maxsize=1024)
def _sender(name: bytes) -> str:
    return printable(name.decode(errors="replace"))


@dataclass(frozen=True, slots=True)
class Route:
    """What a head says about the command that it asks for, and which a client repeats."""

    command: Command[Any, Any]
    # Of a buffer, or of a published value.
    name: str
    says_msgpack: bool
    shard: bytes | None
    timeout: float
    sender: str
    has_user_agent: bool
    waited: float
    ahead: int

    def context(
        self,
        key: RequestKey | None,
        seen: Revision | None,
        request_bytes: int,
        disconnected: Callable[[], Awaitable[object]],
    ) -> Context:
        return Context(
            key,
            seen,
            self.shard,
            self.timeout,
            self.sender,
            request_bytes,
            disconnected,
            self.waited,
            self.ahead,
        )


class HttpRequest:
    def __init__(self, scope: Scope, disconnected: Callable[[], Awaitable[object]]) -> None:
        self.scope = scope
        # A reply to HEAD is that to GET, and the connection leaves out its body.
        self.method: str = "GET" if scope["method"] == "HEAD" else scope["method"]
        self._query: bytes = scope["query_string"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.has_user_agent = b"user-agent" in self.headers
        # The body of a management request that takes one.
        self.options: dict[str, Any] = {}
        # The status of a reply that is no error.
        self.status = 200
        # For the metrics.
        self.route_label = "other"
        self.error_code: str | None = None
        self.context = context = Context(disconnected=disconnected)
        context.shard = self.headers.get(_SHARD_HEADER)
        if name := self.headers.get(_SENDER_HEADER):
            context.sender = _sender(name[:100])
        elif peer := scope.get("client"):
            context.sender = peer[0]

    def read_headers(self) -> None:
        if (key := self.headers.get(_KEY_HEADER)) is not None:
            if not (match := _KEY.fullmatch(key)):
                raise InvalidRequestError(
                    f"header {KEY_HEADER} is {show(key)}, but must be <channel>:<number>"
                )
            self.context.key = RequestKey(match[1].decode(), int(match[2]))
        if match := _REVISION.fullmatch(self.headers.get(_REVISION_HEADER, b"")):
            self.context.seen = Revision(int(match[1]), int(match[2]))

    def parameter(self, name: str) -> str | None:
        return dict(parse_qsl(self._query.decode("latin-1"), keep_blank_values=True)).get(name)

    def read_timeout(self, default: float = DEFAULT_TIMEOUT) -> None:
        given = _timeout(self._query)
        self.context.timeout = default if given is None else given

    def _number(self, header: str, pattern: re.Pattern[bytes], what: str) -> bytes:
        if not pattern.fullmatch(given := self.headers.get(header.encode(), b"0")):
            raise InvalidRequestError(
                f"header {header} is {show(given)}, but must be {what} from 0 to 999,999,999"
            )
        return given

    def route(self, command: Command[Any, Any], name: str) -> Route:
        if command.waits:
            self.read_timeout()
            self.context.waited = float(self._number(WAITED_HEADER, _SECONDS, "seconds"))
            self.context.ahead = int(self._number(AHEAD_HEADER, _COUNT, "a whole number"))
        context, says_msgpack = self.context, b"msgpack" in self.headers.get(b"content-type", b"")
        return Route(
            command,
            name,
            says_msgpack,
            context.shard,
            context.timeout,
            context.sender,
            self.has_user_agent,
            context.waited,
            context.ahead,
        )
