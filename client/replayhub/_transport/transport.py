"""A pool of channels to one server, and the bodies that travel on them."""

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from ..protocol.bodies import Pieces
from ..protocol.errors import InvalidRequestError, ReplayHubError, show
from ..protocol.limits import MAX_BODY_BYTES, check_seconds, too_large
from ..protocol.messages import JSON
from .address import Address
from .channel import Channel, Link, Request
from .marks import Marks

log = logging.getLogger("replayhub")

_Reply = TypeVar("_Reply", bound=Struct)
_Body = TypeVar("_Body", bytes, bytes | Pieces)


class Transport:
    """Thread-safe without a lock, which a fork or a finalizer could find held."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.link = Link(address, timeout, Marks())
        self._idle: deque[Channel] = deque()
        self._warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def wait(self, timeout: float | None) -> float:
        """A call's timeout in seconds. None is the client's."""
        return self.link.timeout if timeout is None else check_seconds(timeout)

    def acquire(self) -> Channel:
        try:
            return self._idle.pop()
        except IndexError:
            return Channel(self.link)

    def release(self, channel: Channel) -> None:
        if channel.settle():
            self._idle.append(channel)

    def call(self, request: Request, kind: type[_Reply], patience: float | None = None) -> _Reply:
        channel = self.acquire()
        try:
            channel.start(request)
            return decode(channel.finish(patience), kind, as_json=request.content_type == JSON)
        finally:
            self.release(channel)

    def close(self) -> None:
        for _ in range(len(self._idle)):
            self.acquire().close()


def encode(message: Struct, encoder: Callable[[Struct], _Body] = msgspec.msgpack.encode) -> _Body:
    try:
        body = encoder(message)
    except (TypeError, OverflowError, UnicodeError, msgspec.EncodeError) as error:
        raise InvalidRequestError(f"an argument cannot be sent: {error}") from None
    if len(body) > MAX_BODY_BYTES:
        raise too_large("the request", len(body), MAX_BODY_BYTES, "send fewer items at a time")
    return body


def decode(body: memoryview, kind: type[_Reply], *, as_json: bool = False) -> _Reply:
    try:
        return (msgspec.json if as_json else msgspec.msgpack).decode(body, type=kind)  # type: ignore[no-any-return]
    except msgspec.DecodeError as error:
        raise ReplayHubError(f"the reply is not ReplayHub's: {error}") from None


def management(
    method: str, name: str | None = None, options: Mapping[str, Any] | None = None, query: str = ""
) -> Request:
    plain = {key: plain_value(key, value) for key, value in (options or {}).items()}
    target = "/v1/buffers" if name is None else f"/v1/buffers/{name}{query}"
    return Request(target, json.dumps(plain).encode() if plain else b"", None, name, method, JSON)


def plain_value(option: str, value: object) -> object:
    """An option's value as JSON can carry it."""
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        raise InvalidRequestError(
            f"option {show(option)} is {show(value)}, but must be a number, a string or a bool"
        ) from None
    return value
