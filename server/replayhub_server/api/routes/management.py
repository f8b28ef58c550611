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
    encode_error,
    show,
    with_status,
)

from ...service.buffers.info import describe_buffer
from ...service.buffers.lifecycle import BufferLifecycle
from ...service.context import Call
from ...service.failures import explain
from ...service.hub import Hub
from .. import dashboard, json_form
from ..access import STATIC_PREFIX
from . import metrics, monitoring, openapi
from .replies import json_reply

# `:path`, so that a name with a slash is told the rule for names instead of "not found".
_BUFFER = "/v1/buffers/{name:path}"


def build_app(hub: Hub) -> FastAPI:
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
    app.state.hub, app.state.metrics = hub, metrics.registry_of(hub)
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
    request["call"].error_code = refusal.code
    status, body = encode_error(refusal)
    return Response(body, status, headers, messages.JSON)


router = APIRouter(tags=["management"])


def _parts(request: Request) -> tuple[Hub, Call]:
    return request.app.state.hub, request["call"]


def _info(keeper: BufferLifecycle, call: Call, status: int = 200) -> Response:
    keeper.hosted.greet(call)
    response = json_reply(describe_buffer(keeper), status)
    response.raw_headers += call.reply_headers
    return response


@router.get("/healthz")
async def health() -> Response:
    """Answers once the buffers are loaded. Needs no token."""
    return json_reply({"status": "ok", "version": __version__})


@router.get("/v1/buffers", openapi_extra=openapi.json_route(messages.InfoList))
async def list_buffers(request: Request) -> Response:
    hub, _ = _parts(request)
    infos = [describe_buffer(hub.keepers[name]) for name in sorted(hub.keepers)]
    return json_reply(messages.InfoList(infos, hub.boot))


@router.put(_BUFFER, status_code=201, openapi_extra=openapi.json_route(messages.Info, "Options"))
async def create_buffer(request: Request, name: str, exist_ok: bool = False) -> Response:
    """With exist_ok, a buffer that was created with the same options is opened (200)."""
    hub, call = _parts(request)
    options = json_form.parse_object(request["body"])
    keeper, created = await hub.create(name, options, call, exist_ok=exist_ok)
    return _info(keeper, call, 201 if created else 200)


@router.get(_BUFFER, openapi_extra=openapi.json_route(messages.Info))
async def buffer_info(
    request: Request,
    name: str,
    timeout: Annotated[float, Query(ge=0, description="Seconds to wait for it to appear")] = 0,
) -> Response:
    hub, call = _parts(request)
    return _info(await hub.wait_for(name, call), call)


@router.patch(_BUFFER, openapi_extra=openapi.json_route(messages.Info, "ChangeableOptions"))
async def configure_buffer(request: Request, name: str) -> Response:
    hub, call = _parts(request)
    options = json_form.parse_object(request["body"])
    keeper = hub.find(name)
    await keeper.once(call, "configure", messages.Empty, lambda: keeper.configure(options))
    return _info(keeper, call)


@router.delete(_BUFFER, openapi_extra=openapi.json_route(messages.Empty))
async def delete_buffer(request: Request, name: str) -> Response:
    """Remove a buffer with all of its files."""
    hub, call = _parts(request)
    await hub.delete(name, call)
    return json_reply(messages.Empty())


@router.get("/v1/channels/{channel}", openapi_extra=openapi.json_route(messages.Progress))
async def request_progress(request: Request, channel: str) -> Response:
    """What the request that is in flight on a channel is waiting for."""
    hub, _ = _parts(request)
    return json_reply(messages.Progress(hub.calls.progress(channel)))
