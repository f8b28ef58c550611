"""Limits the share of time that listing items takes, however fast pages are asked for."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

SHARE = 0.02
# It may use this many seconds' share at once, so that a few quick pages do not wait.
_BURST_SECONDS = 2
# One page of huge items must not make the next one look like a server that hangs.
_LONGEST_WAIT = 2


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
            now, rest = time.monotonic(), (time.thread_time() - started) / SHARE
            self._due = min(max(self._due, now - _BURST_SECONDS) + rest, now + _LONGEST_WAIT)
