"""The front of the app. It checks access, and passes each command to the service."""

import asyncio
import contextlib
import re
import time
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from replayhub.protocol.bodies import Pieces, encode_body
from replayhub.protocol.commands import COMMANDS, Command
from replayhub.protocol.errors import (
    InvalidRequestError,
    WaitTimeoutError,
    show,
    suggest,
    with_status,
)
from replayhub.protocol.heap import expect_churn
from replayhub.protocol.limits import MAX_BODY_BYTES, MAX_JSON_BYTES
from replayhub.protocol.messages import JSON, MSGPACK

from ..service.commands import dispatch
from ..service.errors import ClientLeftError, explain
from ..service.hub import Hub
from . import json_form, management, sending
from .access import Access
from .connection import TAKES_PIECES
from .pages.lazy import Pages
from .request import HttpRequest
from .statuses import WrongMethodError, error_headers, error_reply
from .traffic import Traffic

_COMMAND_ROUTE = re.compile(r"/v1/(buffers|published)/(.*)/([^/]*)", re.DOTALL)
_JSON, _MSGPACK = JSON.encode(), MSGPACK.encode()
_DECODERS = {command: msgspec.msgpack.Decoder(command.request) for command in COMMANDS.values()}


class Gateway:
    """The API skips FastAPI, whose routing and validation would cost more than a command does."""

    def __init__(self, hub: Hub, access: Access) -> None:
        self._hub = hub
        self._access = access
        self._traffic = Traffic()
        self._pages = Pages(hub, self._traffic)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        http, started = HttpRequest(scope, receive), time.perf_counter()
        try:
            reply = await self._handle(http, scope, receive, send)
            if reply is None:
                return
            status, (content_type, body), headers = http.status, reply, []
        except (Exception, asyncio.CancelledError) as error:
            refusal = explain(error)
            (status, body), content_type = error_reply(refusal), _JSON
            headers = error_headers(status, refusal)
            # A learner that closes its iterator leaves requests behind, and the clients of
            # shards wait in short turns. Neither is a fault.
            expected = isinstance(error, ClientLeftError) or (
                http.context.shard is not None and isinstance(error, WaitTimeoutError)
            )
            http.error_code = None if expected else refusal.code
            del refusal
        finally:
            self._traffic.note(http.route, time.perf_counter() - started, http.error_code)
        expect_churn(length := len(body))
        headers += [
            (b"content-type", content_type),
            (b"content-length", b"%d" % length),
            *http.reply_headers(),
        ]
        if isinstance(body, Pieces) and TAKES_PIECES not in scope.get("extensions", ()):
            body = sending.join(body.parts)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle(
        self, http: HttpRequest, scope: Scope, receive: Receive, send: Send
    ) -> tuple[bytes, bytes | Pieces] | None:
        """The reply's content type and body, or None if FastAPI has sent the reply."""
        method, path = scope["method"], scope["path"]
        route = _COMMAND_ROUTE.fullmatch(path)
        command = COMMANDS.get((route[1], route[3])) if route else None
        if command:
            http.route = command.verb
        elif path.startswith("/v1/"):
            http.route = "manage"
        read_only = command.read_only if command else method in ("GET", "HEAD")
        self._access.check(http.headers, path, read_only=read_only)
        http.read_headers()
        if route and command:
            if method != "POST":
                raise WrongMethodError(path, ["POST"])
            return await self._run(command, route[2], http)
        if route and method == "POST":
            verbs = [verb for collection, verb in COMMANDS if collection == route[1]]
            message = f"there is no call {show(route[3])}{suggest(route[3], verbs)}"
            raise with_status(404, InvalidRequestError(message))
        await http.read_body(MAX_JSON_BYTES, "management calls are small")
        self._hub.requests.enter(http.context)
        try:
            if (found := management.match(path)) is not None:
                routes, name = found
                if method not in routes:
                    raise WrongMethodError(path, routes)
                reply = await routes[method].handler(self._hub, name, http)
                return _JSON, msgspec.json.encode(reply) + b"\n"
            app = await self._pages.app()
            # FastAPI answers a failure, which logs it, and then raises it again.
            with contextlib.suppress(Exception):
                await app({**scope, "http": http}, receive, send)
            return None
        finally:
            self._hub.requests.leave(http.context)

    async def _run(
        self, command: Command[Any, Any], name: str, http: HttpRequest
    ) -> tuple[bytes, bytes | Pieces]:
        await http.read_body(MAX_BODY_BYTES, "send fewer items at a time")
        if command.waits:
            http.read_timeout()
        context, binary = http.context, _is_msgpack(http)
        request = decode_request(command, http.body, binary)
        if binary:
            context.takes_row_views = True
            reply = await dispatch.run(self._hub, command, name, request, context)
            return _MSGPACK, encode_body(reply)
        context.reply_limit = MAX_JSON_BYTES
        reply = await dispatch.run(self._hub, command, name, request, context)
        return _JSON, json_form.encode(reply)


def _is_msgpack(http: HttpRequest) -> bool:
    # `curl -d` labels JSON as a form, so go by the content: no JSON text starts like a map.
    body = http.body
    starts_a_map = bool(body) and (body[0] >> 4 == 8 or body[0] in (0xDE, 0xDF))
    return starts_a_map or b"msgpack" in http.headers.get(b"content-type", b"")


def decode_request(command: Command[Any, Any], body: memoryview, binary: bool) -> Any:
    try:
        if binary:
            return _DECODERS[command].decode(body or b"\x80")
        return json_form.decode(body, command.request)
    except msgspec.ValidationError as error:
        form = "msgpack" if binary else "JSON"
        fields = ", ".join(command.request.__struct_fields__) or "no arguments"
        raise InvalidRequestError(
            f"the body is not a {form} {command.verb} request, which takes {fields}: "
            f"{show(str(error))[1:-1]}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the body is not valid msgpack or text: {error}") from None
