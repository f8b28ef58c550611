"""The heads of plain requests. A client repeats its own, so each is parsed and routed once."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import httptools
from starlette.types import Scope

from replayhub.protocol.limits import MAX_BODY_BYTES
from replayhub.protocol.messages import KEY_HEADER, REVISION_HEADER

from .request import KEY_PATTERN, REVISION_PATTERN, Route

_PLAIN_METHODS = frozenset((b"POST", b"GET", b"PUT", b"PATCH", b"DELETE"))
_PLAIN_PATHS = (b"/v1/", b"/healthz")
_UNUSUAL = frozenset((b"transfer-encoding", b"expect", b"upgrade"))
# The SDK ends each head with the headers that change from call to call.
_CHANGING = frozenset((KEY_HEADER.encode(), REVISION_HEADER.encode(), b"content-length"))
ENDING = re.compile(
    f"\r\n{KEY_HEADER}: {KEY_PATTERN}(?:\r\n{REVISION_HEADER}: {REVISION_PATTERN})?"
    "\r\ncontent-length: ([0-9]{1,10})\r\n\r\n".encode()
)
# For each connection.
_MAX_ROUTES, _MAX_HEAD_BYTES = 16, 2048


class _Parsed:
    """llhttp calls the `on_*` methods."""

    url = b""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}

    def on_url(self, url: bytes) -> None:
        self.url = url

    def on_header(self, name: bytes, value: bytes) -> None:
        # llhttp drops only the white space before a value.
        self.headers[name.lower()] = value.rstrip()


class Head(NamedTuple):
    scope: Scope
    body_bytes: int


def plain_head(data: bytes | memoryview, connection: dict[str, Any]) -> Head | None:
    """None for a head that is malformed or unusual, or whose URL would need decoding."""
    parsed = _Parsed()
    parser = httptools.HttpRequestParser(parsed)
    try:
        parser.feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    method, url, headers = parser.get_method(), parsed.url, parsed.headers
    length = headers.get(b"content-length", b"0")
    if not (
        method in _PLAIN_METHODS
        and url.startswith(_PLAIN_PATHS)
        and url.isascii()
        and b"%" not in url
        and b"#" not in url
        and parser.get_http_version() == "1.1"
        and _UNUSUAL.isdisjoint(headers)
        and headers.get(b"connection", b"keep-alive") == b"keep-alive"
        and length.isdigit()
        and len(length) <= 10
        and int(length) <= MAX_BODY_BYTES
    ):
        return None
    path, _, query = url.partition(b"?")
    request = {"method": method.decode(), "path": path.decode(), "query_string": query}
    return Head(connection | request | {"headers": headers.items()}, int(length))


class Routes(dict[bytes, Route | None]):
    """One connection's routes, by the part of the head before its `ENDING`.

    None is for a head that asks for no command, or that will be refused.
    """

    def __init__(self, connection: dict[str, Any], find: Callable[[Scope], Route | None]) -> None:
        self._connection, self._find = connection, find

    def __missing__(self, start: bytes) -> Route | None:
        if len(start) > _MAX_HEAD_BYTES:
            return None
        if len(self) >= _MAX_ROUTES:
            self.clear()
        route, head = None, plain_head(start + b"\r\n\r\n", self._connection)
        if head and _CHANGING.isdisjoint(dict(head.scope["headers"])):
            route = self._find(head.scope)
        self[start] = route
        return route
