"""The routes behind the dashboard and `replayhub top`. They change nothing."""

import asyncio
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from replayhub import __version__
from replayhub.protocol.messages import JSON

from ...monitoring import item_ids, item_reports, reports, values
from ...monitoring.activity import clock
from ...monitoring.inspector import Inspector
from ...monitoring.pace import Pace
from ...monitoring.paging import PageRequest
from ...persistence.value_files import UnreadableValueError
from ...service.buffers import status
from ...service.hub import Hub
from ..access import INSIDE_PREFIX
from .openapi import json_route

router = APIRouter(tags=["watching (may change between releases)"])
# One for all buffers, since they share the processor.
_listing = Pace()

_Seen = TypeVar("_Seen")


def _json_reply(content: Struct) -> Response:
    return Response(msgspec.json.encode(content) + b"\n", media_type=JSON)


def _hub(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


async def _inspect(request: Request, name: str, see: Callable[[Inspector], _Seen]) -> _Seen:
    lifecycle = _hub(request).find(name)
    service, membership = lifecycle.service, lifecycle.membership

    def look() -> _Seen:
        shards = membership.current() if membership else []
        return see(Inspector(service.buffer, service.activity.age_tracker, shards))

    try:
        return await service.when_ready(request["http"].context, look)
    except UnreadableValueError as error:
        raise await service.explain(error) from None


@router.get("/watch/overview", openapi_extra=json_route(reports.Overview))
async def overview(request: Request) -> Response:
    hub = _hub(request)
    buffers = [status.summarize(hub.lifecycles[name]) for name in sorted(hub.lifecycles)]
    memory = hub.budget.limit, hub.budget.reserved
    return _json_reply(reports.Overview(clock(), hub.started_at, __version__, *memory, buffers))


@router.get("/watch/buffers/{name}", openapi_extra=json_route(reports.Detail))
async def buffer_detail(request: Request, name: str, span: reports.Span = "recent") -> Response:
    """`recent` is the last 600 seconds and 600 episodes; `run` is since the server started."""
    hub = _hub(request)
    await hub.find(name).service.idle()
    return _json_reply(status.detail(hub.find(name), span, hub.snapshot_interval))


@router.get(INSIDE_PREFIX + "{name}/items", openapi_extra=json_route(item_reports.ItemPage))
async def items(
    request: Request,
    name: str,
    *,
    order: item_reports.Order = "newest",
    n: Annotated[int, Query(ge=1, le=32)] = 10,
    after: str | None = None,
    before: str | None = None,
    first: bool = False,
) -> Response:
    """`after` takes a page's `next`, and `before` its `previous`, or `end` for the last page."""

    def see(inspector: Inspector) -> item_reports.ItemPage:
        with _listing.charged():
            return inspector.page(PageRequest(order, n, after, before), with_first=first)

    await _listing.turn()
    return _json_reply(await _inspect(request, name, see))


@router.get(INSIDE_PREFIX + "{name}/item", openapi_extra=json_route(item_reports.Item))
async def item(request: Request, name: str, id: str, move: int = 0) -> Response:
    """With `move`, the step so many after or before it in its episode, or the nearest."""
    item_id = item_ids.parse(id)
    return _json_reply(await _inspect(request, name, lambda inside: inside.item(item_id, move)))


@router.get(INSIDE_PREFIX + "{name}/value", openapi_extra=json_route(item_reports.ItemValue))
async def value(
    request: Request, name: str, id: str, field: Annotated[int, Query(ge=0)]
) -> Response:
    """More of one value than its item carries. `field` counts the item's fields from 0."""
    item_id = item_ids.parse(id)
    column = await _inspect(request, name, lambda inside: inside.column(item_id, field))
    # Writing it out takes far longer than reading it, and need not hold up the buffer.
    return _json_reply(await asyncio.to_thread(values.write_out, column, values.WHOLE))


@router.get(INSIDE_PREFIX + "{name}/fields", openapi_extra=json_route(item_reports.FieldReport))
async def fields(request: Request, name: str) -> Response:
    """Each field's range, over a bounded random sample."""
    return _json_reply(await _inspect(request, name, Inspector.fields))
