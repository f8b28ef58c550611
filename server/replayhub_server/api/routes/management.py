"""The JSON routes, on FastAPI."""

from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from replayhub import __version__
from replayhub.protocol import messages
from replayhub.protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    show,
    with_status,
)

from ...service.buffers.info import describe_buffer
from ...service.buffers.lifecycle import BufferLifecycle
from ...service.errors import explain
from ...service.hub import Hub
from .. import dashboard, json_form
from ..access import STATIC_PREFIX
from ..request import HttpRequest
from ..statuses import error_reply
from ..traffic import Traffic
from . import metrics, monitoring, openapi
from .replies import json_reply

# `:path`, so that a name with a slash is told the rule for names instead of "not found".
_BUFFER = "/v1/buffers/{name:path}"


def build_app(hub: Hub, traffic: Traffic) -> FastAPI:
    app = FastAPIOffline(
        title="ReplayHub",
        version=__version__,
        description="A replay buffer that many processes share.",
        redoc_url=None,
        static_url=STATIC_PREFIX,
        redirect_slashes=False,
        # By default the page would send the API's address to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.hub, app.state.metrics = hub, metrics.registry_of(hub, traffic)
    for routes in (router, metrics.router, monitoring.router):
        app.include_router(routes)
    dashboard.attach(app)
    app.add_exception_handler(ReplayHubError, _refuse)
    app.add_exception_handler(MemoryError, _refuse)
    app.add_exception_handler(Exception, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    openapi.complete(app)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {show(request['path'])}"
        headers = error.headers
        error = with_status(error.status_code, InvalidRequestError(message))
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = f"{first['loc'][-1]} is {show(first.get('input'))}: {first['msg']}"
        error = InvalidRequestError(message)
    refusal = explain(error)
    request["http"].error_code = refusal.code
    status, body = error_reply(refusal)
    return Response(body, status, headers, messages.JSON)


router = APIRouter(tags=["management"])


def _parts(request: Request) -> tuple[Hub, HttpRequest]:
    return request.app.state.hub, request["http"]


def _info(lifecycle: BufferLifecycle, http: HttpRequest, status: int = 200) -> Response:
    lifecycle.service.note_lost_changes(http.context)
    response = json_reply(describe_buffer(lifecycle), status)
    response.raw_headers += http.reply_headers()
    return response


@router.get("/healthz")
async def health() -> Response:
    """Answers once the buffers are loaded. Needs no token."""
    return json_reply({"status": "ok", "version": __version__})


@router.get("/v1/buffers", openapi_extra=openapi.json_route(messages.InfoList))
async def list_buffers(request: Request) -> Response:
    hub, _ = _parts(request)
    infos = [describe_buffer(hub.lifecycles[name]) for name in sorted(hub.lifecycles)]
    return json_reply(messages.InfoList(infos, hub.boot))


@router.put(_BUFFER, status_code=201, openapi_extra=openapi.json_route(messages.Info, "Options"))
async def create_buffer(request: Request, name: str, exist_ok: bool = False) -> Response:
    """With exist_ok, a buffer that was created with the same options is opened (200)."""
    hub, http = _parts(request)
    options = json_form.parse_object(http.body)
    lifecycle, created = await hub.create(name, options, http.context, exist_ok=exist_ok)
    return _info(lifecycle, http, 201 if created else 200)


@router.get(_BUFFER, openapi_extra=openapi.json_route(messages.Info))
async def buffer_info(
    request: Request,
    name: str,
    timeout: Annotated[float, Query(ge=0, description="Seconds to wait for it to appear")] = 0,
) -> Response:
    hub, http = _parts(request)
    http.read_timeout(default=0)
    return _info(await hub.wait_for(name, http.context), http)


@router.patch(_BUFFER, openapi_extra=openapi.json_route(messages.Info, "ChangeableOptions"))
async def configure_buffer(request: Request, name: str) -> Response:
    hub, http = _parts(request)
    options = json_form.parse_object(http.body)
    lifecycle = hub.find(name)
    await lifecycle.run_once(
        http.context, "configure", messages.Empty, lambda: lifecycle.configure(options)
    )
    return _info(lifecycle, http)


@router.delete(_BUFFER, openapi_extra=openapi.json_route(messages.Empty))
async def delete_buffer(request: Request, name: str) -> Response:
    """Remove a buffer with all of its files."""
    hub, http = _parts(request)
    await hub.delete(name, http.context)
    return json_reply(messages.Empty())


@router.get("/v1/channels/{channel}", openapi_extra=openapi.json_route(messages.Progress))
async def request_progress(request: Request, channel: str) -> Response:
    """What the request that is in flight on a channel is waiting for."""
    hub, _ = _parts(request)
    return json_reply(messages.Progress(hub.requests.progress(channel)))
