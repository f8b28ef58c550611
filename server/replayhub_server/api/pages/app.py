"""The FastAPI app."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from replayhub import __version__
from replayhub.protocol import messages
from replayhub.protocol.errors import InvalidRequestError, ReplayHubError, show, with_status

from ...service.errors import explain
from ...service.hub import Hub
from ..access import STATIC_PREFIX
from ..statuses import error_reply
from ..traffic import Traffic
from . import dashboard, metrics, monitoring, openapi


def build_app(hub: Hub, traffic: Traffic, dashboard_files: Mapping[str, bytes]) -> FastAPI:
    app = FastAPIOffline(
        title="ReplayHub",
        version=__version__,
        description="A replay buffer that many processes share.",
        docs_url=None,
        redoc_url=None,
        static_url=STATIC_PREFIX,
        redirect_slashes=False,
        # Relative, like every address in the pages, since a proxy may add a prefix to the paths.
        servers=[{"url": "."}],
    )
    app.add_api_route("/docs", _docs, include_in_schema=False)
    app.state.hub, app.state.metrics = hub, metrics.registry_of(hub, traffic)
    for routes in (metrics.router, monitoring.router):
        app.include_router(routes)
    dashboard.attach(app, dashboard_files)
    for kind in (ReplayHubError, MemoryError, Exception, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    openapi.complete(app)
    return app


async def _docs() -> Response:
    return get_swagger_ui_html(
        title="ReplayHub - Swagger UI",
        openapi_url="./openapi.json",
        swagger_js_url=f".{STATIC_PREFIX}/swagger-ui-bundle.js",
        swagger_css_url=f".{STATIC_PREFIX}/swagger-ui.css",
        swagger_favicon_url=f".{STATIC_PREFIX}/favicon.png",
        # By default the page would send the API's address to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
    )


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
