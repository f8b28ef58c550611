"""Lets a buffer's jobs run one at a time, and each request's job once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from msgspec import Struct

from ...context import Context
from ...errors import ClientLeftError
from ..buffer_service import BufferService, cached_reply
from .snapshotter import Snapshotter

_Outcome = TypeVar("_Outcome", bound=Struct)


class JobLocks:
    """A snapshot needs only `contents`, and most changes of options only `options`, so that a
    trainer can set `min_version` during a snapshot. Every other job takes both, in that order.
    """

    def __init__(self, service: BufferService, snapshotter: Snapshotter) -> None:
        self._service, self._snapshotter = service, snapshotter
        self.contents, self.options = asyncio.Lock(), asyncio.Lock()
        self._doing = "busy"

    @contextlib.asynccontextmanager
    async def held_for(
        self, context: Context, only: asyncio.Lock | None = None
    ) -> AsyncIterator[None]:
        """Hold the locks for a request, unless its client left while it waited for them."""
        context.progress = lambda: (
            f"buffer {self._service.name!r} is {self._snapshotter.progress or self._doing}"
        )
        requests, left = self._service.resources.requests, None
        async with contextlib.AsyncExitStack() as held:
            requests.start_waiting(context)
            try:
                for lock in (only,) if only else (self.contents, self.options):
                    if lock.locked() and left is None:
                        left = asyncio.ensure_future(context.disconnected())
                    await held.enter_async_context(lock)
            finally:
                requests.stop_waiting(context)
                still_there = left is None or left.cancel()
            if not still_there:
                raise ClientLeftError("the client left")
            yield

    async def run_once(
        self,
        context: Context,
        operation: str,
        kind: type[_Outcome],
        job: Callable[[], Awaitable[_Outcome]],
        only: asyncio.Lock | None = None,
    ) -> _Outcome:
        """Run a job for a request. A retry waits for the first attempt and shares its outcome."""

        async def run() -> _Outcome:
            async with self.held_for(context, only):
                if (recalled := self._service.recall(context, operation, kind)) is not None:
                    return recalled
                self._doing = f"in a {operation}"
                outcome = await job()
                if (kept := cached_reply(context.key, operation, outcome)) is not None:
                    self._service.kept.remember(self._service.idempotency_log, kept)
                return outcome

        # Shutdown cancels slow handlers, and a job must not stop halfway.
        return await asyncio.shield(run())
