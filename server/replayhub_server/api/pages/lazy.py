"""Imports FastAPI when a page is first asked for. That is a sixth of a start, and few runs do."""

import asyncio
import gc

from starlette.types import ASGIApp

from ...service.hub import Hub
from ..dashboard import read_files
from ..traffic import Traffic


class Pages:
    def __init__(self, hub: Hub, traffic: Traffic) -> None:
        self._hub, self._traffic = hub, traffic
        # Now, so that an upgrade under a running server cannot give it a newer dashboard.
        self._dashboard_files = read_files()
        self._app: ASGIApp | None = None
        self._building = asyncio.Lock()

    async def app(self) -> ASGIApp:
        async with self._building:
            if self._app is None:
                # In a thread, so that buffers are served meanwhile.
                self._app = await asyncio.to_thread(self._build)
                # As at the start: full collections need not walk all of FastAPI.
                gc.freeze()
            return self._app

    def _build(self) -> ASGIApp:
        from .app import build_app

        return build_app(self._hub, self._traffic, self._dashboard_files)
