"""Runs the app on uvicorn, from binding the port to the last snapshot."""

import asyncio
import contextlib
import gc
import logging
import socket
import ssl
import sys
from collections.abc import Callable

import uvicorn

from replayhub.protocol.errors import CannotListenError, InvalidRequestError

from ..service import config_file
from ..service.hub import Hub
from ..service.settings import Settings
from .access import Access
from .connection import Connection
from .gateway import Gateway
from .stop import Stop

log = logging.getLogger("replayhub")


class _Server(uvicorn.Server):
    """The last snapshot is taken here, since a second Ctrl-C would skip a lifespan's shutdown."""

    def __init__(
        self,
        config: uvicorn.Config,
        hub: Hub,
        declarations: list[config_file.Declaration],
        on_ready: Callable[[], None],
        stop: Stop,
    ) -> None:
        super().__init__(config)
        self._hub, self._declarations = hub, declarations
        self._on_ready, self._stop = on_ready, stop
        self.saved = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await config_file.apply(self._hub, self._declarations)
        self._stop.defer()
        await super().startup(sockets)
        self._timers = [
            asyncio.create_task(timer)
            for timer in (self._hub.run_timers(), self._hub.record_history())
        ]
        # Otherwise each full collection walks all of Numba, stalling every request.
        gc.collect()
        gc.freeze()
        self._on_ready()

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """What a signal means is up to the command line."""
        return contextlib.nullcontext()

    async def on_tick(self, counter: int) -> bool:
        return self._stop.requested or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("shutting down")
        for timer in self._timers:
            timer.cancel()
        self._hub.requests.close()
        await super().shutdown(sockets)
        self.saved = await self._hub.close()


def serve(
    settings: Settings,
    on_ready: Callable[[str], None],
    stop: Stop,
    *,
    automatic_snapshots: bool = True,
) -> bool:
    """Serve until `stop` is requested. Returns whether everything was saved on the way out."""
    declarations = config_file.read(settings.config) if settings.config else []
    _allow_many_connections()
    hub = Hub(settings, automatic_snapshots=automatic_snapshots)
    config = uvicorn.Config(
        Gateway(hub, Access(settings)),
        interface="asgi3",
        http=Connection,  # type: ignore[arg-type]
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        # A learner may compute for long between calls. Plain connections never time out.
        timeout_keep_alive=3600,
        # A prefetched reply that nobody reads would hold shutdown for ever.
        timeout_graceful_shutdown=2,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InvalidRequestError(f"cannot use --tls-cert and --tls-key: {error}") from None
    with _bind(settings) as listener:
        hub.load()
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
        server = _Server(config, hub, declarations, lambda: on_ready(url), stop)
        server.run([listener])
    return server.saved


def _bind(settings: Settings) -> socket.socket:
    """Bind before loading, so that a taken port is reported at once. uvicorn listens after."""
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


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
