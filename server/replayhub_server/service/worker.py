"""Runs a buffer's long work in a thread, so that the event loop can serve the other buffers."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

# Not the loop's own pool, which syncs the journals.
_THREADS = ThreadPoolExecutor(32, "replayhub-job")
# A request takes the GIL back a dozen times, and waits this long for it each time.
_SWITCH_SECONDS = 0.0005


class Worker:
    """One job at a time. While it is `busy`, the loop may read only the buffer's counters."""

    def __init__(self, before_job: Callable[[], None]) -> None:
        self.busy = False
        self._before_job = before_job
        self._loop: asyncio.AbstractEventLoop
        self._idle: list[asyncio.Future[None]] = []

    def start(
        self, job: Callable[[], _Result], on_done: Callable[[asyncio.Future[_Result]], None]
    ) -> None:
        assert not self.busy

        def finish(done: asyncio.Future[_Result]) -> None:
            self.busy = False
            # First, so that a run of jobs cannot keep a snapshot from its turn.
            while self._idle:
                if not (idle := self._idle.pop(0)).cancelled():
                    idle.set_result(None)
            on_done(done)

        self._before_job()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._loop, self.busy = asyncio.get_running_loop(), True
        self._loop.run_in_executor(_THREADS, job).add_done_callback(finish)

    async def idle(self) -> None:
        """Wait until no job runs. That holds until the caller next yields."""
        while self.busy:
            self._idle.append(idle := self._loop.create_future())
            await idle

    def on_loop(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """For a call's use of what all buffers have in common, whether it is a job or not."""
        if not self.busy:
            return function(*arguments)

        async def call() -> _Result:
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()
