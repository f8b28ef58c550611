"""Runs the server, from binding the port to the last snapshot."""

import asyncio
import contextlib
import gc
import logging
import socket
import ssl
import sys
from collections.abc import Callable

from replayhub.protocol.errors import CannotListenError, InvalidRequestError

from ..service import config_file
from ..service.hub import Hub
from ..service.memory import share_one_heap
from ..service.settings import Settings
from .access import Access
from .gateway import Gateway
from .listener import Listener
from .stop import Stop
from .url_file import UrlFile, host_for_others

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger("replayhub")


def serve(
    settings: Settings,
    on_ready: Callable[[str], None],
    stop: Stop,
    *,
    automatic_snapshots: bool = True,
) -> bool:
    """Serve until `stop` is requested. Returns whether everything was saved on the way out."""
    share_one_heap()
    declarations = config_file.read(settings.config) if settings.config else []
    hub = Hub(settings, automatic_snapshots=automatic_snapshots)
    listener = Listener(hub, Gateway(hub, Access(settings)), _tls(settings))
    url_file = UrlFile(settings.url_file) if settings.url_file else None

    async def run(bound: socket.socket) -> bool:
        await config_file.apply(hub, declarations)
        stop.defer()
        listener.start(bound)
        timers = [asyncio.create_task(timer) for timer in (hub.run_timers(), hub.record_history())]
        # Otherwise each full collection walks all of Numba, stalling every request.
        gc.collect()
        gc.freeze()
        host, port = bound.getsockname()[:2]
        async with contextlib.AsyncExitStack() as stack:
            if url_file:
                url = _url(settings, host_for_others(settings, bound), port)
                await stack.enter_async_context(url_file.holding(url))
            on_ready(_url(settings, host, port))
            while not stop.requested:
                await asyncio.sleep(0.1)
        log.info("shutting down")
        for timer in timers:
            timer.cancel()
        hub.requests.close()
        await listener.close()
        return await hub.close()

    with _bind(settings) as bound:
        hub.load()
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(run(bound))


def _url(settings: Settings, host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise InvalidRequestError(f"cannot use --tls-cert and --tls-key: {error}") from None
    return context


def _bind(settings: Settings) -> socket.socket:
    """Bind before loading, so that a taken port is reported at once. It listens only after."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    try:
        if sys.platform != "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise CannotListenError(
            f"cannot listen on {settings.host!r}, port {settings.port}: {error}; "
            "choose another --host or --port"
        ) from None
    # Connections inherit these. Keep-alive ends the waits of clients whose machine vanished.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return listener
