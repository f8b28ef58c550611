"""The heads of requests. A client repeats its own, so each is parsed and routed once."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

import httptools
from starlette.types import Scope

from replayhub.protocol.errors import InvalidRequestError, ReplayHubError, show, with_status
from replayhub.protocol.messages import KEY_HEADER, REVISION_HEADER

from .incoming import MAX_HEAD_BYTES, Incoming
from .request import KEY_PATTERN, REVISION_PATTERN, Route

# The SDK ends each head with the headers that change from call to call.
_CHANGING = frozenset((KEY_HEADER.encode(), REVISION_HEADER.encode(), b"content-length"))
ENDING = re.compile(
    f"\r\n{KEY_HEADER}: {KEY_PATTERN}(?:\r\n{REVISION_HEADER}: {REVISION_PATTERN})?"
    "\r\ncontent-length: ([0-9]{1,10})\r\n\r\n".encode()
)
_MAX_HEADERS = 128
# For each connection.
_MAX_ROUTES, _MAX_ROUTE_BYTES = 16, 2048


class Head(NamedTuple):
    scope: Scope
    # None if the body is chunked.
    body_bytes: int | None
    keep_alive: bool
    expects_continue: bool


def _not_http(reason: object) -> InvalidRequestError:
    return InvalidRequestError(f"the request is not valid HTTP/1.1: {reason}")


class _Parsed:
    """llhttp calls the `on_*` methods."""

    url, complete = b"", False

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) <= _MAX_HEADERS:
            # llhttp drops only the white space before a value.
            self.headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        self.complete = True


class _HeadParser:
    """It never sees a body, which llhttp would copy, or would skip after an `Upgrade` header."""

    def __init__(self) -> None:
        self._parsed = _Parsed()
        self._parser = httptools.HttpRequestParser(self._parsed)

    def feed(self, data: bytes | bytearray) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # A server may decline an upgrade by answering as usual.
        except httptools.HttpParserError as error:
            raise _not_http(error) from None
        if len(self._parsed.headers) > _MAX_HEADERS:
            message = f"the request has more than {_MAX_HEADERS} headers, which is the limit"
            raise with_status(431, InvalidRequestError(message))

    def head(self, connection: dict[str, Any]) -> Head:
        version, headers = self._parser.get_http_version(), self._parsed.headers
        if not self._parsed.complete or version not in ("1.0", "1.1"):
            raise _not_http(f"its version is {version}")
        coding = headers.get(b"transfer-encoding")
        if coding is not None and (coding.lower() != b"chunked" or b"content-length" in headers):
            raise _not_http(f"Transfer-Encoding is {show(coding)}, but must be 'chunked' alone")
        try:
            url = httptools.parse_url(self._parsed.url)
            path = (url.path or b"/").decode("ascii")
            length = None if coding else int(headers.get(b"content-length", 0))
        except (httptools.HttpParserError, ValueError):
            raise _not_http(f"the URL {show(self._parsed.url)} or its length is wrong") from None
        scope = connection | {
            "http_version": version,
            "method": self._parser.get_method().decode(),
            "path": unquote(path),
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": list(headers.items()),
        }
        current = version == "1.1"
        keep_alive = current and b"close" not in headers.get(b"connection", b"").lower()
        expects = current and headers.get(b"expect", b"").lower() == b"100-continue"
        return Head(scope, length, keep_alive, expects)


async def read_head(incoming: Incoming, connection: dict[str, Any]) -> Head:
    """What is not HTTP, such as a TLS greeting, is refused without waiting for its end."""
    parser, fed, pending = _HeadParser(), 0, incoming.pending
    while (end := pending.find(b"\r\n\r\n", max(fed - 3, 0), MAX_HEAD_BYTES)) < 0:
        parser.feed(pending[fed:MAX_HEAD_BYTES])
        if (fed := len(pending)) >= MAX_HEAD_BYTES:
            message = f"the request's head is longer than the limit of {MAX_HEAD_BYTES:,} bytes"
            raise with_status(431, InvalidRequestError(message))
        await incoming.more()
    parser.feed(incoming.take(end + 4)[fed:])
    return parser.head(connection)


class Routes(dict[bytes, Route | None]):
    """One connection's routes, by the part of the head before its `ENDING`.

    None is for a head that is unusual, that asks for no command, or that will be refused.
    """

    def __init__(self, connection: dict[str, Any], find: Callable[[Scope], Route | None]) -> None:
        self._connection, self._find = connection, find

    def __missing__(self, start: bytes) -> Route | None:
        if len(start) > _MAX_ROUTE_BYTES:
            return None
        if len(self) >= _MAX_ROUTES:
            self.clear()
        route, parser = None, _HeadParser()
        with contextlib.suppress(ReplayHubError):
            parser.feed(start + b"\r\n\r\n")
            head = parser.head(self._connection)
            usual = head.keep_alive and head.body_bytes == 0 and not head.expects_continue
            if usual and _CHANGING.isdisjoint(dict(head.scope["headers"])):
                route = self._find(head.scope)
        self[start] = route
        return route
