"""The front of the app: access and errors for every route, and the lean path of the data routes."""

import asyncio
import contextlib
import re
import time
from typing import Any

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from replayhub.protocol.bodies import Pieces, encode_body
from replayhub.protocol.errors import (
    InvalidRequestError,
    WaitTimeoutError,
    encode_error,
    show,
    suggest,
    with_status,
)
from replayhub.protocol.heap import expect_churn
from replayhub.protocol.limits import MAX_BODY_BYTES, MAX_JSON_BYTES
from replayhub.protocol.messages import JSON, MSGPACK

from ..service.commands.operations import OPERATIONS, Operation
from ..service.context import Call, ClientLeftError
from ..service.failures import explain
from ..service.hub import Hub
from . import json_form, sending
from .access import Access
from .connection import TAKES_PIECES

_DATA_ROUTE = re.compile(r"/v1/(buffers|published)/(.*)/([^/]*)", re.DOTALL)
_JSON, _MSGPACK = JSON.encode(), MSGPACK.encode()


class Gateway:
    """Data routes skip FastAPI's routing and validation, which would cost more than they do."""

    def __init__(self, hub: Hub, access: Access, management: ASGIApp) -> None:
        self._hub = hub
        self._access = access
        self._management = management

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        call, started = Call(scope, receive), time.perf_counter()
        try:
            reply = await self._handle(call, scope, receive, send)
            if reply is None:
                return
            status, (content_type, body) = 200, reply
        except (Exception, asyncio.CancelledError) as error:
            refusal = explain(error)
            (status, body), content_type = encode_error(refusal), _JSON
            # A learner that closes its iterator leaves requests behind, and the clients of
            # shards wait in short turns. Neither is a fault.
            expected = isinstance(error, ClientLeftError) or (
                call.shard is not None and isinstance(error, WaitTimeoutError)
            )
            call.error_code = None if expected else refusal.code
            del refusal
            if status == 401:
                call.reply_headers.append((b"www-authenticate", b"Bearer"))
            if status == 405:
                call.reply_headers.append((b"allow", b"POST"))
        finally:
            self._hub.calls.leave(call)
            self._hub.traffic.note(call.route, time.perf_counter() - started, call.error_code)
        expect_churn(length := len(body))
        headers = [
            (b"content-type", content_type),
            (b"content-length", b"%d" % length),
        ]
        headers += call.reply_headers
        if isinstance(body, Pieces) and TAKES_PIECES not in scope.get("extensions", ()):
            body = sending.join(body.parts)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle(
        self, call: Call, scope: Scope, receive: Receive, send: Send
    ) -> tuple[bytes, bytes | Pieces] | None:
        method, path = scope["method"], scope["path"]
        route = _DATA_ROUTE.fullmatch(path)
        operation = OPERATIONS.get((route[1], route[3])) if route else None
        if operation:
            call.route = operation.verb
        elif path.startswith("/v1/"):
            call.route = "manage"
        read_only = operation.read_only if operation else method in ("GET", "HEAD")
        self._access.check(call, path, read_only=read_only)
        call.read_headers()
        if route and operation:
            if method != "POST":
                raise with_status(405, InvalidRequestError(f"{show(path)} takes POST"))
            return await self._run(operation, route[2], call)
        if route and method == "POST":
            verbs = [verb for collection, verb in OPERATIONS if collection == route[1]]
            message = f"there is no call {show(route[3])}{suggest(route[3], verbs)}"
            raise with_status(404, InvalidRequestError(message))
        body = await call.read_body(MAX_JSON_BYTES, "management calls are small")
        self._hub.calls.enter(call)
        # FastAPI answers a failure, which logs it, and then raises it again.
        with contextlib.suppress(Exception):
            await self._management({**scope, "call": call, "body": body}, receive, send)
        return None

    async def _run(
        self, operation: Operation, name: str, call: Call
    ) -> tuple[bytes, bytes | Pieces]:
        body = await call.read_body(MAX_BODY_BYTES, "send fewer items at a time")
        if operation.waits:
            call.timeout()
        call.binary = _is_msgpack(call, body)
        request = decode_request(operation, body, call.binary)
        self._hub.calls.enter(call)
        reply = await operation.run(self._hub, name, request, call)
        if call.binary:
            return _MSGPACK, encode_body(reply)
        return _JSON, json_form.encode(reply)


def _is_msgpack(call: Call, body: memoryview) -> bool:
    # `curl -d` labels JSON as a form, so go by the content: no JSON text starts like a map.
    starts_a_map = bool(body) and (body[0] >> 4 == 8 or body[0] in (0xDE, 0xDF))
    return starts_a_map or b"msgpack" in call.headers.get(b"content-type", b"")


def decode_request(operation: Operation, body: memoryview, binary: bool) -> Any:
    try:
        if binary:
            return operation.decoder.decode(body or b"\x80")
        return json_form.decode(body, operation.request)
    except msgspec.ValidationError as error:
        form = "msgpack" if binary else "JSON"
        fields = ", ".join(operation.request.__struct_fields__) or "no arguments"
        raise InvalidRequestError(
            f"the body is not a {form} {operation.verb} request, which takes {fields}: "
            f"{show(str(error))[1:-1]}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the body is not valid msgpack or text: {error}") from None
