"""The routes behind the dashboard and `replayhub top`. They change nothing."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from replayhub import __version__
from replayhub.protocol.messages import JSON

from ...monitoring import item_reports, reports
from ...monitoring.activity import clock
from ...monitoring.inspector import Inspector
from ...persistence.value_files import UnreadableValueError
from ...service.buffers import status
from ...service.hub import Hub
from ..access import INSIDE_PREFIX
from .openapi import json_route

router = APIRouter(tags=["watching (may change between releases)"])


def _json_reply(content: Struct) -> Response:
    return Response(msgspec.json.encode(content) + b"\n", media_type=JSON)


def _hub(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


async def _inspect(request: Request, name: str, see: Callable[[Inspector], Struct]) -> Response:
    service = _hub(request).find(name).service
    try:
        return await service.when_ready(
            request["http"].context,
            lambda: _json_reply(see(Inspector(service.buffer, service.activity.age_tracker))),
        )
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


@router.get(INSIDE_PREFIX + "{name}/items", openapi_extra=json_route(item_reports.Items))
async def items(
    request: Request,
    name: str,
    order: item_reports.Order = "newest",
    n: Annotated[int, Query(ge=1, le=32)] = 8,
) -> Response:
    """Fewer than n if they are large."""
    return await _inspect(request, name, lambda inspector: inspector.items(order, n))


@router.get(INSIDE_PREFIX + "{name}/step", openapi_extra=json_route(item_reports.Item))
async def step(
    request: Request, name: str, id: Annotated[int, Query(ge=1, lt=2**63)], move: int = 0
) -> Response:
    """The step so many after or before this one in its episode, or the nearest that there is."""
    return await _inspect(request, name, lambda inspector: inspector.step(id, move))


@router.get(INSIDE_PREFIX + "{name}/fields", openapi_extra=json_route(item_reports.FieldReport))
async def fields(request: Request, name: str) -> Response:
    """Each field's range, over a bounded random sample."""
    return await _inspect(request, name, Inspector.fields)
