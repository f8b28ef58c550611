"""Reads a request's body, once it is known to be within its limit and has room in the allowance."""

from replayhub.protocol.bodies import check_body_size
from replayhub.protocol.limits import MAX_JSON_BYTES, too_large

from ..service.allowance import Allowance
from ..service.context import Context
from .decoding import MSGPACK_MAPS
from .incoming import Body
from .request import HttpRequest, Route

# How long a body that will probably be refused may take to show what it is.
_FIRST_BYTE_SECONDS = 0.5


async def read_body(
    body: Body, http: HttpRequest, route: Route | None, allowance: Allowance
) -> memoryview:
    """`route` is None for management."""
    if body.size is None:
        grown = bytearray()
        async for piece in body.pieces():
            size = len(grown) + len(piece)
            _check_size(size, route, (grown or piece)[0] not in MSGPACK_MAPS)
            await allowance.take(http.context, size, "the body")
            grown += piece
        return memoryview(grown)
    if route and not route.says_msgpack and body.size > MAX_JSON_BYTES:
        _check_size(body.size, route, is_json=False)
        _check_size(body.size, route, await _is_json(body, body.size, http, allowance))
    return await read_sized_body(body, http.context, route, allowance)


async def read_sized_body(
    body: Body, context: Context, route: Route | None, allowance: Allowance
) -> memoryview:
    """A body that is not chunked, and not JSON past its limit."""
    assert body.size is not None
    if not body.has_come:
        _check_size(body.size, route, is_json=False)
        await allowance.take(context, body.size, "the body")
    return await body.whole()


def _check_size(size: int, route: Route | None, is_json: bool) -> None:
    if route is not None:
        check_body_size(route.command.request, size)
    if size > MAX_JSON_BYTES and route is None:
        raise too_large("the body", size, MAX_JSON_BYTES, "management calls are small")
    if size > MAX_JSON_BYTES and route and is_json and not route.says_msgpack:
        raise too_large("a JSON body", size, MAX_JSON_BYTES, "send msgpack")


async def _is_json(body: Body, size: int, http: HttpRequest, allowance: Allowance) -> bool:
    """The first byte decides. The label counts only if that is slow to come."""
    labelled = b"json" in http.headers.get(b"content-type", b"")
    if not labelled:
        body.invite()
    doomed = labelled or size > allowance.largest
    first = await body.first_byte(_FIRST_BYTE_SECONDS if doomed else None)
    return labelled if first is None else first not in MSGPACK_MAPS
