"""Ends a buffer's leases and drops its groups when their time is up."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from replayhub.protocol.errors import StorageError

from ...core.buffer import Buffer
from ...core.change import Change
from ...core.rollouts import clock
from ...core.taking.drops import plan_overdue
from ..waiting import WaitQueues


class Upkeep:
    """One timer, for the earliest deadline. `buffer` gives None while it must be left alone."""

    def __init__(
        self,
        queues: WaitQueues,
        buffer: Callable[[], Buffer | None],
        commit: Callable[[Change], None],
    ) -> None:
        self._queues, self._buffer, self._commit = queues, buffer, commit
        self._timer: asyncio.TimerHandle | None = None
        self._timer_for = math.inf
        self._task: asyncio.Task[None] | None = None

    def schedule(self) -> None:
        """After a change that may have brought an earlier deadline."""
        contents = buffer.contents if (buffer := self._buffer()) else None
        if contents and contents.tracker:
            deadline = min(contents.holds.next_deadline, contents.tracker.next_timeout)
            if deadline < self._timer_for:
                self._set_timer(deadline)

    def check(self) -> None:
        """Once a second, for what a restart, a pause or a full disk has left undone."""
        if (buffer := self._buffer()) and (tracker := buffer.contents.tracker):
            if tracker.must_drop:
                self._start()
            self.schedule()

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_for = None, deadline
        if math.isfinite(deadline):
            # A timeout of years would overflow the timer, and an early run does no harm.
            delay = min(max(deadline - clock.now(), 0.001), 86400)
            self._timer = asyncio.get_running_loop().call_later(delay, self._start)

    def _start(self) -> None:
        if self._timer_for > -math.inf and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self.run())

    async def run(self) -> None:
        """Make every change that is due."""
        await self._queues.worker.idle()
        done = False
        try:
            if (buffer := self._buffer()) and buffer.contents.tracker:
                with contextlib.suppress(StorageError):  # It is in info(), and `check` tries again.
                    await self._queues.exclusively(lambda: self._make_changes(buffer))
                    done = True
        finally:
            if self._timer_for > -math.inf:
                self._set_timer(math.inf)
        if done:
            self.schedule()

    def _make_changes(self, buffer: Buffer) -> None:
        while change := buffer.plan_follow_up() or plan_overdue(buffer.contents):
            self._commit(change)

    def stop(self) -> None:
        """For good: nobody can renew a lease on a server that is stopping."""
        self._set_timer(-math.inf)
