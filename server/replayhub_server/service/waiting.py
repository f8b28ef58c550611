"""Requests that cannot be served yet. Waiting holds no thread and polls nothing."""

import asyncio
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from replayhub.protocol.errors import ReplayHubError, timed_out

from ..monitoring.activity import clock
from .context import Context
from .errors import ClientLeftError
from .requests import ActiveRequests

_Result = TypeVar("_Result")


class Blocked(NamedTuple):
    """Why a request must wait."""

    reason: str
    # For a sample that lacks items: how many it wants.
    wanted: int = 0
    # The seconds that its client has waited in requests before this one.
    waited_before: float = 0


@dataclass(eq=False)
class Waiter:
    check: Callable[[], Blocked | None]
    act: Callable[[], Any]
    # Waiters with equal keys are blocked for the same reason, so many of them cost one check.
    check_key: Hashable
    blocked: Blocked | None
    timeout: float
    outcome: asyncio.Future[Any]
    sender: str
    since: float = field(default_factory=clock)


@dataclass(eq=False)
class WaitQueue:
    # Starts the message of a timeout, as in "no room in 'pong'".
    lacking: str
    # While this is true, only the first waiter can be served.
    ordered: Callable[[], bool] = lambda: False
    waiters: list[Waiter] = field(default_factory=list)
    _waited: float = 0

    def remove(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)
        self._waited += clock() - waiter.since

    def waited(self, now: float) -> float:
        """The seconds that all requests together have spent in the queue."""
        return self._waited + sum(now - waiter.since for waiter in self.waiters)

    def eligible(self) -> list[Waiter]:
        """The waiters that no earlier one holds up."""
        return self.waiters[: 1 if self.ordered() else None]

    def advance(self) -> bool:
        """Serve those who can be served now. Returns whether anyone was."""
        served = False
        checked: dict[Hashable, Blocked] = {}
        for waiter in self.eligible():
            try:
                waiter.blocked = checked.get(waiter.check_key) or waiter.check()
                if waiter.blocked is not None:
                    checked[waiter.check_key] = waiter.blocked
                    continue
                waiter.outcome.set_result(waiter.act())
            except Exception as error:  # It belongs to the waiter, not to whoever woke the queue.
                waiter.outcome.set_exception(error)
            self.remove(waiter)
            served = True
        return served

    def reason(self, waiter: Waiter) -> str:
        ahead = self.waiters.index(waiter) if self.ordered() and waiter in self.waiters else 0
        blocked = self.waiters[0].blocked if ahead else waiter.blocked
        reason = blocked.reason if blocked else "it is about to be served"
        return f"{ahead} earlier request(s) wait ahead of it: {reason}" if ahead else reason


class WaitQueues:
    """Queues that depend on the same state. Once a waiter is served, all are tried again."""

    def __init__(self, requests: ActiveRequests, *queues: WaitQueue) -> None:
        self._requests = requests
        self._queues = queues

    def wake(self) -> None:
        while any(queue.advance() for queue in self._queues if queue.waiters):
            pass

    def reasons(self) -> list[str]:
        return [
            f"{queue.lacking} for {len(queue.waiters)} request(s): {queue.reason(queue.waiters[0])}"
            for queue in self._queues
            if queue.waiters
        ]

    async def serve(
        self,
        queue: WaitQueue,
        context: Context,
        check: Callable[[], Blocked | None],
        act: Callable[[], _Result],
        timeout: float | None = None,
        check_key: Callable[[], Hashable] = object,
    ) -> _Result:
        """Run `act` as soon as `check` returns None, with nothing in between.

        A wait that times out, or whose client leaves, has not acted.
        """
        blocked = check()
        if blocked is None and not (queue.waiters and queue.ordered()):
            result = act()
            self.wake()
            return result
        timeout = context.timeout if timeout is None else timeout
        outcome = asyncio.get_running_loop().create_future()
        waiter = Waiter(check, act, check_key(), blocked, timeout, outcome, context.sender)
        self._requests.start_waiting(context)
        try:
            waited: _Result = await self._wait(queue, context, waiter)
            return waited
        finally:
            self._requests.stop_waiting(context)
            # A failure's traceback holds this frame and the buffer. The cycle would keep both.
            del outcome, waiter.outcome

    async def _wait(self, queue: WaitQueue, context: Context, waiter: Waiter) -> Any:
        def cancel(error: ReplayHubError) -> None:
            if not waiter.outcome.done():
                queue.remove(waiter)
                waiter.outcome.set_exception(error)
                if queue.ordered():
                    # Not at once: a retry or a shutdown is still in the middle of its own work.
                    loop.call_soon(self.wake)

        def expire() -> None:
            cancel(timed_out(queue.lacking, waiter.timeout, queue.reason(waiter)))

        async def cancel_on_disconnect() -> None:
            await context.disconnected()
            cancel(ClientLeftError("the client left"))

        loop = asyncio.get_running_loop()
        context.cancel, progress = cancel, context.progress
        context.progress = lambda: f"{queue.lacking} yet: {queue.reason(waiter)}"
        queue.waiters.append(waiter)
        # A sample that starts to wait can release a store, which may in turn serve it.
        self.wake()
        if waiter.timeout == 0:
            expire()
        timer = None if waiter.timeout == math.inf else loop.call_later(waiter.timeout, expire)
        listener = loop.create_task(cancel_on_disconnect())
        try:
            return await waiter.outcome
        finally:
            # Both lead back to the context. A cycle would keep the request until the next GC.
            context.cancel, context.progress = None, progress
            listener.cancel()
            if timer is not None:
                timer.cancel()
            if waiter in queue.waiters:
                queue.remove(waiter)
