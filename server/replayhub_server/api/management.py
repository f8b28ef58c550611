"""The JSON routes that create, describe, configure and delete buffers, and the health check."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from msgspec import Struct
from pydantic import TypeAdapter, ValidationError

from replayhub import __version__
from replayhub.protocol import messages
from replayhub.protocol.errors import InvalidRequestError, show

from ..service.buffers.info import describe_buffer
from ..service.buffers.lifecycle import BufferLifecycle
from ..service.hub import Hub
from . import first_sdk
from .request import HttpRequest

_BOOL = TypeAdapter(bool)


class Health(Struct):
    status: str
    version: str


def _check_can_use(lifecycle: BufferLifecycle, http: HttpRequest) -> None:
    if first_sdk.is_caller(http.context, http.has_user_agent):
        first_sdk.check_can_use(lifecycle)


async def _info(lifecycle: BufferLifecycle, http: HttpRequest) -> messages.Info:
    # So that it never shows half of a large change.
    await lifecycle.service.idle()
    _check_can_use(lifecycle, http)
    lifecycle.service.note_lost_changes(http.context)
    info = describe_buffer(lifecycle)
    if first_sdk.is_caller(http.context, http.has_user_agent):
        first_sdk.hide_schema(info, lifecycle)
    return info


async def health(hub: Hub, name: str, http: HttpRequest) -> Health:
    """Answers once the buffers are loaded. Needs no token."""
    return Health("ok", __version__)


async def list_buffers(hub: Hub, name: str, http: HttpRequest) -> messages.InfoList:
    """Describe every buffer."""
    infos = []
    for one in sorted(hub.lifecycles):
        if lifecycle := hub.lifecycles.get(one):
            infos.append(describe_buffer(lifecycle))
            if first_sdk.is_caller(http.context, http.has_user_agent):
                first_sdk.hide_schema(infos[-1], lifecycle)
            # A thousand of them take over a tenth of a second.
            await asyncio.sleep(0)
    return messages.InfoList(infos, hub.boot)


async def create_buffer(hub: Hub, name: str, http: HttpRequest) -> messages.Info:
    """Create a buffer (201). With exist_ok, one that has the same options is opened (200)."""
    given = http.parameter("exist_ok")
    try:
        exist_ok = given is not None and _BOOL.validate_python(given)
    except ValidationError:
        raise InvalidRequestError(f"exist_ok is {show(given)}, but must be true or false") from None
    lifecycle, created = await hub.create(name, http.options, http.context, exist_ok=exist_ok)
    http.status = 201 if created else 200
    return await _info(lifecycle, http)


async def buffer_info(hub: Hub, name: str, http: HttpRequest) -> messages.Info:
    """Describe a buffer. With a timeout, wait for it to be created."""
    if http.parameter("timeout") == "":
        raise InvalidRequestError("timeout is empty, but must be a number of seconds")
    http.read_timeout(default=0)
    return await _info(await hub.wait_for(name, http.context), http)


async def configure_buffer(hub: Hub, name: str, http: HttpRequest) -> messages.Info:
    """Change some of a buffer's options."""
    options, lifecycle = http.options, hub.find(name)
    _check_can_use(lifecycle, http)
    await lifecycle.configure_once(http.context, options)
    return await _info(lifecycle, http)


async def delete_buffer(hub: Hub, name: str, http: HttpRequest) -> messages.Empty:
    """Remove a buffer with all of its files."""
    await hub.delete(name, http.context)
    return messages.Empty()


async def request_progress(hub: Hub, channel: str, http: HttpRequest) -> messages.Progress:
    """Tell what the request that is in flight on a channel is waiting for."""
    return messages.Progress(hub.requests.progress(channel))


async def close_channel(hub: Hub, channel: str, http: HttpRequest) -> messages.Empty:
    """Free the reply that is kept in case the channel repeats its last request."""
    hub.allowance.kept.forget(channel)
    return messages.Empty()


class Route(NamedTuple):
    # Takes the part of the path that stands in braces.
    handler: Callable[[Hub, str, HttpRequest], Awaitable[Struct]]
    # For the OpenAPI page: the name of the body's schema, and the query parameters' schemas.
    body: str | None = None
    parameters: Mapping[str, Mapping[str, object]] = {}


# By path and method.
ROUTES: dict[str, dict[str, Route]] = {
    "/healthz": {"GET": Route(health)},
    "/v1/buffers": {"GET": Route(list_buffers)},
    "/v1/buffers/{name}": {
        "PUT": Route(create_buffer, "Options", {"exist_ok": {"type": "boolean", "default": False}}),
        "GET": Route(
            buffer_info, None, {"timeout": {"type": "number", "minimum": 0, "default": 0}}
        ),
        "PATCH": Route(configure_buffer, "ChangeableOptions"),
        "DELETE": Route(delete_buffer),
    },
    "/v1/channels/{channel}": {"GET": Route(request_progress), "DELETE": Route(close_channel)},
}
# A name may hold a slash here, so that it is told the rule for names instead of "not found".
_PATTERNS = {
    path: re.compile(path.format(name="(.*)", channel="([^/]+)"), re.DOTALL) for path in ROUTES
}


def match(path: str) -> tuple[dict[str, Route], str] | None:
    """The routes of this path by method, and the name in the path."""
    for template, pattern in _PATTERNS.items():
        if found := pattern.fullmatch(path):
            return ROUTES[template], "".join(found.groups())
    return None
