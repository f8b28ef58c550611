"""Requests and the bodies of their replies, as values. Nothing here does I/O."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from ..protocol import messages
from ..protocol.bodies import Pieces, check_body_size
from ..protocol.commands import Command
from ..protocol.errors import InvalidRequestError, ReplayHubError, show
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_BODY_BYTES
from ..protocol.messages import JSON, MSGPACK

RequestT = TypeVar("RequestT", bound=messages.Request)
ReplyT = TypeVar("ReplyT", bound=Struct)
_Body = TypeVar("_Body", bytes, bytes | Pieces)


class PreparedRequest(Struct, Generic[ReplyT]):
    """An encoded request, which can be sent any number of times, and the type of its reply."""

    target: str
    reply: type[ReplyT]
    body: bytes | Pieces = b""
    # Seconds that the server may wait for data or room.
    wait: float | None = None
    buffer: str | None = None
    # More header lines.
    headers: str = ""
    method: str = "POST"
    content_type: str = MSGPACK
    # Seconds that the caller has waited in earlier requests, which are no part of `wait`.
    waited: float = 0
    # For a sample that is prefetched: how many earlier batches the caller will take first.
    ahead: int = 0

    def decode_reply(self, body: memoryview) -> ReplyT:
        return decode(body, self.reply, as_json=self.content_type == JSON)


def encode(message: Struct, encoder: Callable[[Struct], _Body] = msgspec.msgpack.encode) -> _Body:
    try:
        body = encoder(message)
    except unless_interrupt(TypeError, OverflowError, UnicodeError, msgspec.EncodeError) as error:
        raise InvalidRequestError(f"an argument cannot be sent: {error}") from None
    if len(body) > MAX_BODY_BYTES:
        check_body_size(type(message), len(body))
    return body


def decode(body: memoryview, kind: type[ReplyT], *, as_json: bool = False) -> ReplyT:
    try:
        return (msgspec.json if as_json else msgspec.msgpack).decode(body, type=kind)  # type: ignore[no-any-return]
    except unless_interrupt(msgspec.DecodeError) as error:
        raise ReplayHubError(f"the reply is not ReplayHub's: {error}") from None


def published_request(
    command: Command[RequestT, ReplyT], name: str, message: RequestT, wait: float | None = None
) -> PreparedRequest[ReplyT]:
    return PreparedRequest(
        f"/v1/published/{name}/{command.verb}", command.reply, encode(message), wait
    )


def get_request(target: str, reply: type[ReplyT]) -> PreparedRequest[ReplyT]:
    return PreparedRequest(target, reply, method="GET", content_type=JSON)


def list_request() -> PreparedRequest[messages.InfoList]:
    return get_request("/v1/buffers", messages.InfoList)


def info_request(name: str, wait: float | None = None) -> PreparedRequest[messages.Info]:
    """With `wait`, the server waits for the buffer to appear."""
    request = _management("GET", name, messages.Info, {})
    request.wait = wait
    return request


def create_request(
    name: str, options: Mapping[str, Any], *, exist_ok: bool
) -> PreparedRequest[messages.Info]:
    return _management("PUT", name, messages.Info, options, "?exist_ok=true" if exist_ok else "")


def configure_request(name: str, options: Mapping[str, Any]) -> PreparedRequest[messages.Info]:
    return _management("PATCH", name, messages.Info, options)


def delete_request(name: str) -> PreparedRequest[messages.Empty]:
    return _management("DELETE", name, messages.Empty, {})


def _management(
    method: str, name: str, reply: type[ReplyT], options: Mapping[str, Any], query: str = ""
) -> PreparedRequest[ReplyT]:
    plain = {key: plain_value(key, value) for key, value in options.items()}
    body = json.dumps(plain).encode() if plain else b""
    target = f"/v1/buffers/{name}{query}"
    return PreparedRequest(target, reply, body, buffer=name, method=method, content_type=JSON)


def plain_value(option: str, value: object) -> object:
    """An option's value as JSON can carry it."""
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        json.dumps(value)
    except unless_interrupt(TypeError, ValueError):
        raise InvalidRequestError(
            f"option {show(option)} is {show(value)}, but must be a number, a string or a bool"
        ) from None
    return value
