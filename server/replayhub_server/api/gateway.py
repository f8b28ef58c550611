"""The front of the app. It checks access, and passes each command to the service."""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.types import Scope

from replayhub.protocol import copying, messages
from replayhub.protocol.bodies import LARGE_BYTES, Pieces, encode_body, encode_large_body
from replayhub.protocol.commands import COMMANDS, FETCH, STORE
from replayhub.protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    show,
    suggest,
    with_status,
)
from replayhub.protocol.heap import expect_churn
from replayhub.protocol.limits import MAX_JSON_BYTES

from ..service.buffers.buffer_service import VIEW_BYTES
from ..service.buffers.info import schema_of
from ..service.buffers.lifecycle import BufferLifecycle
from ..service.commands import dispatch
from ..service.context import Context
from ..service.hub import Hub
from . import asgi, first_sdk, json_form, management
from .access import INSIDE_PREFIX, STATIC_PREFIX, Access
from .bodies import read_body, read_sized_body
from .decoding import MSGPACK_MAPS, decode_request, msgpack_cost
from .incoming import Body
from .pages.lazy import Pages
from .replies import JSON_TYPE, MSGPACK_TYPE, Reply, refusal, reply_headers
from .request import HttpRequest, Route
from .statuses import WrongMethodError
from .traffic import Traffic
from .turns import StoreTurns
from .unsent import UnsentReplies

_COMMAND_PATH = re.compile(r"/v1/(buffers|published)/(.*)/([^/]*)", re.DOTALL)
# These are answered even on a connection that the server has no room for.
_CHECKS = ("/healthz", "/v1/channels/")
# A body up to this size is decoded at once, and what that takes is not charged.
_SMALL_JSON_BYTES, _SMALL_MSGPACK_BYTES = 8 << 10, 64 << 10
# A call that holds more than this may have a reply that takes long to encode.
_LARGE_CALL_BYTES = 1 << 20
_WITH_ARRAYS = (messages.Rows, messages.IdsReply, messages.Walked, copying.Page)
# Arrays as JSON take about this many times their size.
_JSON_GROWTH = 6
# These pages are put together in memory: the script of /docs, and images of stored items.
_LARGE_PAGES, _PAGE_BYTES = (STATIC_PREFIX, INSIDE_PREFIX), 1 << 20


class Gateway:
    """The API skips FastAPI, whose routing and validation would cost more than a command does."""

    def __init__(self, hub: Hub, access: Access) -> None:
        self._hub = hub
        self._access = access
        self.allowance, self.unsent = hub.allowance, UnsentReplies(hub.allowance)
        self._traffic, self._store_turns = Traffic(), StoreTurns()
        self._pages = Pages(hub, self._traffic)
        self._longest_reply = 0

    async def respond(
        self, http: HttpRequest, body: Body, turned_away: Callable[[], Exception] | None
    ) -> Reply:
        """For any request. It raises nothing, and the caller frees what the context then holds."""
        started, context = time.perf_counter(), http.context
        try:
            if turned_away and not http.scope["path"].startswith(_CHECKS):
                raise turned_away()
            route = self._admit(http)
            # Already, so that a client whose body waits for room can ask why.
            self._hub.requests.enter(context)
            data = await read_body(body, http, route, self.allowance)
            context.request_bytes = len(data)
            reply = await (self._run(route, context, data) if route else self._manage(http, data))
        except (Exception, asyncio.CancelledError) as error:
            reply = refusal(error, context)
        self._hub.requests.leave(context)
        self._traffic.note(http.route_label, time.perf_counter() - started, reply.error_code)
        return reply

    def route_of(self, scope: Scope) -> Route | None:
        """None unless a request with this head is for a command, and may give it."""
        try:
            return self._admit(HttpRequest(scope, Context().disconnected))
        except ReplayHubError:
            return None

    async def answer(self, route: Route, context: Context, body: memoryview | Body) -> Reply:
        """Like `respond`, where the route is known. A body that is still to come is msgpack."""
        started = time.perf_counter()
        try:
            if isinstance(body, Body):
                self._hub.requests.enter(context)
                body = await read_sized_body(body, context, route, self.allowance)
                context.request_bytes = len(body)
            reply = await self._run(route, context, body)
        except (Exception, asyncio.CancelledError) as error:
            reply = refusal(error, context)
            self._hub.requests.leave(context)
        self._traffic.note(route.command.verb, time.perf_counter() - started, reply.error_code)
        return reply

    def _admit(self, http: HttpRequest) -> Route | None:
        """Check a request's head. Returns its route, if it is for a command."""
        method, path = http.method, http.scope["path"]
        parts = _COMMAND_PATH.fullmatch(path)
        command = COMMANDS.get((parts[1], parts[3])) if parts else None
        if command:
            http.route_label = command.verb
        elif path.startswith("/v1/"):
            http.route_label = "manage"
        read_only = command.read_only if command else method == "GET"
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

    async def _manage(self, http: HttpRequest, body: memoryview) -> Reply:
        path, context = http.scope["path"], http.context
        if (found := management.match(path)) is None:
            if path.startswith(_LARGE_PAGES):
                await self.allowance.take(context, _PAGE_BYTES, "the page")
            return await asgi.reply_of(await self._pages.app(), http)
        routes, name = found
        if (route := routes.get(http.method)) is None:
            raise WrongMethodError(path, routes)
        if route.body:
            http.options = await self._from_json(context, body, json_form.parse_object)
        text = msgspec.json.encode(await route.handler(self._hub, name, http)) + b"\n"
        return Reply(http.status, reply_headers(context, JSON_TYPE, len(text)), text)

    def _buffer(self, route: Route) -> BufferLifecycle | None:
        for_buffer = route.command.collection == "buffers"
        return self._hub.lifecycles.get(route.name) if for_buffer else None

    async def _run(self, route: Route, context: Context, body: memoryview) -> Reply:
        command = route.command
        from_first_sdk = first_sdk.is_caller(context, route.has_user_agent)
        if from_first_sdk and (buffer := self._buffer(route)):
            first_sdk.check_command(command, buffer)
        # Without a key, a client that is cut off meanwhile could not repeat its store.
        if command is STORE and context.key and (turn := self._store_turns.take()):
            await turn
        if not (route.says_msgpack or (body and body[0] in MSGPACK_MAPS)):
            return await self._run_json(route, context, body)
        if len(body) > _SMALL_MSGPACK_BYTES and (cost := msgpack_cost(command, body)) > LARGE_BYTES:
            context.request_bytes += cost
            await self.allowance.take(context, context.request_bytes, "the decoded request")
        request = decode_request(command, body, True)
        context.takes_row_views = True
        reply = await dispatch.run(self._hub, command, route.name, request, context)
        if from_first_sdk and command is FETCH:
            first_sdk.check_can_read(route.name, reply)
        elif from_first_sdk and (buffer := self._buffer(route)):
            reply = first_sdk.hide_added_fields(buffer, request, reply)
        shared = None
        if context.held < _LARGE_CALL_BYTES and command is not FETCH:
            encoded = encode_body(reply)
        else:
            # A reply's smaller arrays may be used again once it is encoded.
            encoded = encode_large_body(
                reply, LARGE_BYTES if context.after_encoding else VIEW_BYTES
            )
            if command is FETCH and _mostly_views(encoded):
                shared = route.name, reply.version
        if context.after_encoding is not None:
            context.after_encoding()
        if (length := len(encoded)) > self._longest_reply:
            self._longest_reply = length
            expect_churn(length)
        return Reply(200, reply_headers(context, MSGPACK_TYPE, length), encoded, None, shared)

    async def _run_json(self, route: Route, context: Context, body: memoryview) -> Reply:
        command, schema = route.command, schema_of(self._buffer(route))
        request = await self._from_json(
            context, body, lambda text: decode_request(command, text, False, schema)
        )
        if len(body) > _SMALL_JSON_BYTES:
            # The text, and arrays with 8 bytes for each number, which took at least two in it.
            context.request_bytes = min(5 * len(body), context.held)
            self.allowance.resize(context, context.request_bytes)
        context.reply_limit = MAX_JSON_BYTES
        context.reply_growth = _JSON_GROWTH if command.reply in _WITH_ARRAYS else 0
        reply = await dispatch.run(self._hub, command, route.name, request, context)
        if command is FETCH:
            # Nothing has been consumed, so it can still wait for room.
            size = min(sum(leaf.data.nbytes for leaf in reply.value), MAX_JSON_BYTES)
            await self.allowance.take(context, _JSON_GROWTH * size, "the reply as JSON")
        if context.held > LARGE_BYTES:
            encoded = await json_form.in_thread(json_form.encode, reply)
        else:
            encoded = json_form.encode(reply)
        if context.after_encoding is not None:
            context.after_encoding()
        return Reply(200, reply_headers(context, JSON_TYPE, len(encoded)), encoded)

    async def _from_json(
        self, context: Context, body: memoryview, decode: Callable[[memoryview], Any]
    ) -> Any:
        if len(body) <= _SMALL_JSON_BYTES:
            return decode(body)
        await self.allowance.take(context, json_form.decoding_cost(bytes(body)), "the JSON body")
        return await json_form.in_thread(decode, body)


def _mostly_views(body: bytes | Pieces) -> bool:
    parts = body.parts if isinstance(body, Pieces) else [body]
    return 8 * sum(len(part) for part in parts if isinstance(part, bytes)) < len(body)
