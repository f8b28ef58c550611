"""Limits the share of time that listing items takes, however fast pages are asked for."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

SHARE = 0.02
# It may use this many seconds' share at once, so that a few quick pages do not wait.
_BURST_SECONDS = 2


class Pace:
    def __init__(self) -> None:
        self._due = 0.0

    async def turn(self) -> None:
        # Others may have had their turn meanwhile.
        while (wait := self._due - time.monotonic()) > 0:
            await asyncio.sleep(wait)

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """By processor time: a slow disk, or a process that was stopped, would leave long debts."""
        started = time.thread_time()
        try:
            yield
        finally:
            earliest = time.monotonic() - _BURST_SECONDS
            self._due = max(self._due, earliest) + (time.thread_time() - started) / SHARE
