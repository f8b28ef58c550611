"""The front of the app. It checks access, and passes each command to the service."""

import asyncio
import contextlib
import re
import time
from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from replayhub.protocol.bodies import Pieces, encode_body
from replayhub.protocol.commands import COMMANDS, STORE, Command
from replayhub.protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    WaitTimeoutError,
    show,
    suggest,
    with_status,
)
from replayhub.protocol.heap import expect_churn
from replayhub.protocol.limits import MAX_BODY_BYTES, MAX_JSON_BYTES
from replayhub.protocol.messages import JSON, MSGPACK

from ..service.commands import dispatch
from ..service.context import Context
from ..service.errors import ClientLeftError, explain
from ..service.hub import Hub
from . import json_form, management, sending
from .access import Access
from .pages.lazy import Pages
from .request import HttpRequest, Route, reply_headers
from .statuses import WrongMethodError, error_headers, error_reply
from .traffic import Traffic
from .turns import StoreTurns

_COMMAND_PATH = re.compile(r"/v1/(buffers|published)/(.*)/([^/]*)", re.DOTALL)
_JSON, _MSGPACK = JSON.encode(), MSGPACK.encode()
_MSGPACK_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_DECODERS = {command: msgspec.msgpack.Decoder(command.request) for command in COMMANDS.values()}


class Reply(msgspec.Struct):
    status: int
    # Whole lines.
    headers: bytes
    body: bytes | Pieces
    # For the metrics.
    error_code: str | None = None

    async def send(self, send: Send) -> None:
        headers = [tuple(line.split(b": ", 1)) for line in self.headers.splitlines()]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def _refusal(error: BaseException, context: Context) -> Reply:
    refusal = explain(error)
    status, body = error_reply(refusal)
    headers = error_headers(status, refusal) + reply_headers(context, _JSON, len(body))
    # A learner that closes its iterator leaves requests behind, and the clients of shards wait in
    # short turns. Neither is a fault.
    expected = isinstance(error, ClientLeftError) or (
        context.shard is not None and isinstance(error, WaitTimeoutError)
    )
    return Reply(status, headers, body, None if expected else refusal.code)


class Gateway:
    """The API skips FastAPI, whose routing and validation would cost more than a command does."""

    def __init__(self, hub: Hub, access: Access) -> None:
        self._hub = hub
        self._access = access
        self._traffic, self._store_turns = Traffic(), StoreTurns()
        self._pages = Pages(hub, self._traffic)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        http, started = HttpRequest(scope, receive), time.perf_counter()
        try:
            if (route := self._admit(http, scope)) is None:
                reply = await self._manage(http, scope, receive, send)
            else:
                await http.read_body(MAX_BODY_BYTES, "send fewer items at a time")
                reply = await self._run(route, http.context, http.body)
        except (Exception, asyncio.CancelledError) as error:
            reply = _refusal(error, http.context)
        self._hub.allowance.resize(http.context, 0)
        error_code = reply.error_code if reply else http.error_code
        self._traffic.note(http.route_label, time.perf_counter() - started, error_code)
        if reply is None:
            return
        takes_pieces = sending.TAKES_PIECES in scope.get("extensions", ())
        if isinstance(reply.body, Pieces) and not takes_pieces:
            reply.body = sending.join(reply.body.parts)
        await reply.send(send)

    def route_of(self, scope: Scope) -> Route | None:
        """None unless a request with this head is for a command, and may give it."""
        try:
            return self._admit(HttpRequest(scope, _no_body), scope)
        except ReplayHubError:
            return None

    async def answer(self, route: Route, context: Context, body: memoryview) -> Reply:
        """For a request whose route is known. It raises nothing."""
        started = time.perf_counter()
        try:
            reply = await self._run(route, context, body)
        except (Exception, asyncio.CancelledError) as error:
            reply = _refusal(error, context)
        if context.held:
            self._hub.allowance.resize(context, 0)
        self._traffic.note(route.command.verb, time.perf_counter() - started, reply.error_code)
        return reply

    def _admit(self, http: HttpRequest, scope: Scope) -> Route | None:
        """Check a request's head. Returns its route, if it is for a command."""
        method, path = scope["method"], scope["path"]
        parts = _COMMAND_PATH.fullmatch(path)
        command = COMMANDS.get((parts[1], parts[3])) if parts else None
        if command:
            http.route_label = command.verb
        elif path.startswith("/v1/"):
            http.route_label = "manage"
        read_only = command.read_only if command else method in ("GET", "HEAD")
        self._access.check(http.headers, path, read_only=read_only)
        http.read_headers()
        if parts and command:
            if method != "POST":
                raise WrongMethodError(path, ["POST"])
            return http.route(command, parts[2])
        if parts and method == "POST":
            verbs = [verb for collection, verb in COMMANDS if collection == parts[1]]
            message = f"there is no call {show(parts[3])}{suggest(parts[3], verbs)}"
            raise with_status(404, InvalidRequestError(message))
        return None

    async def _manage(
        self, http: HttpRequest, scope: Scope, receive: Receive, send: Send
    ) -> Reply | None:
        """None if FastAPI has sent the reply."""
        method, path = scope["method"], scope["path"]
        await http.read_body(MAX_JSON_BYTES, "management calls are small")
        self._hub.requests.enter(http.context)
        try:
            if (found := management.match(path)) is not None:
                routes, name = found
                if method not in routes:
                    raise WrongMethodError(path, routes)
                reply = await routes[method].handler(self._hub, name, http)
                body = msgspec.json.encode(reply) + b"\n"
                return Reply(http.status, reply_headers(http.context, _JSON, len(body)), body)
            app = await self._pages.app()
            # FastAPI answers a failure, which logs it, and then raises it again.
            with contextlib.suppress(Exception):
                await app({**scope, "http": http}, receive, send)
            return None
        finally:
            self._hub.requests.leave(http.context)

    async def _run(self, route: Route, context: Context, body: memoryview) -> Reply:
        # A client that has ended its half is cut off after one turn. Without a key, it could not
        # learn whether its store took effect.
        if route.command is STORE and context.key and (turn := self._store_turns.take()):
            await turn
        # `curl -d` labels JSON as a form, so go by the content: no JSON text starts like a map.
        binary = route.says_msgpack or (bool(body) and body[0] in _MSGPACK_MAPS)
        request = decode_request(route.command, body, binary)
        context.takes_row_views = binary
        if not binary:
            context.reply_limit = MAX_JSON_BYTES
        reply = await dispatch.run(self._hub, route.command, route.name, request, context)
        encoded = encode_body(reply) if binary else json_form.encode(reply)
        if context.after_encoding is not None:
            context.after_encoding()
        expect_churn(length := len(encoded))
        return Reply(200, reply_headers(context, _MSGPACK if binary else _JSON, length), encoded)


async def _no_body() -> Message:
    raise AssertionError("only the head is read")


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
