"""Requests that cannot be served yet. Waiting holds no thread and polls nothing."""

import asyncio
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from replayhub.protocol.errors import ReplayHubError, timed_out

from ..monitoring.activity import clock
from .context import Call, Calls, ClientLeftError

_Result = TypeVar("_Result")


class Blocked(NamedTuple):
    """Why a request must wait."""

    reason: str
    # For a sample that lacks items: how many it wants.
    wanted: int = 0
    # The seconds that its client has waited in requests before this one.
    earlier: float = 0


@dataclass(eq=False)
class Waiter:
    check: Callable[[], Blocked | None]
    act: Callable[[], Any]
    # Waiters with the same likeness are held for the same reason, so a crowd costs one check.
    likeness: Hashable
    hold: Blocked | None
    timeout: float
    outcome: asyncio.Future[Any]
    sender: str
    since: float = field(default_factory=clock)


@dataclass(eq=False)
class WaitQueue:
    """`lacking` starts the message of a timeout. An ordered line serves its first waiter only."""

    lacking: str
    ordered: Callable[[], bool] = lambda: False
    waiters: list[Waiter] = field(default_factory=list)
    _waited: float = 0

    def remove(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)
        self._waited += clock() - waiter.since

    def waited(self, now: float) -> float:
        """The seconds that all requests together have spent in the line."""
        return self._waited + sum(now - waiter.since for waiter in self.waiters)

    def in_turn(self) -> list[Waiter]:
        return self.waiters[: 1 if self.ordered() else None]

    def advance(self) -> bool:
        """Serve those who can be served now. Returns whether anyone was."""
        served = False
        holds: dict[Hashable, Blocked] = {}
        for waiter in self.in_turn():
            try:
                waiter.hold = holds.get(waiter.likeness) or waiter.check()
                if waiter.hold is not None:
                    holds[waiter.likeness] = waiter.hold
                    continue
                waiter.outcome.set_result(waiter.act())
            except Exception as error:  # It belongs to the waiter, not to whoever woke the line.
                waiter.outcome.set_exception(error)
            self.remove(waiter)
            served = True
        return served

    def reason(self, waiter: Waiter) -> str:
        ahead = self.waiters.index(waiter) if self.ordered() and waiter in self.waiters else 0
        hold = self.waiters[0].hold if ahead else waiter.hold
        reason = hold.reason if hold else "it is about to be served"
        return f"{ahead} earlier request(s) wait ahead of it: {reason}" if ahead else reason


class WaitingRoom:
    """Lines that depend on the same state. After any service the first line is tried again."""

    def __init__(self, calls: Calls, *lines: WaitQueue) -> None:
        self._calls = calls
        self._lines = lines

    def wake(self) -> None:
        while any(line.advance() for line in self._lines if line.waiters):
            pass

    def reasons(self) -> list[str]:
        return [
            f"{line.lacking} for {len(line.waiters)} request(s): {line.reason(line.waiters[0])}"
            for line in self._lines
            if line.waiters
        ]

    async def serve(
        self,
        line: WaitQueue,
        call: Call,
        check: Callable[[], Blocked | None],
        act: Callable[[], _Result],
        timeout: float | None = None,
        likeness: Callable[[], Hashable] = object,
    ) -> _Result:
        """Run `act` as soon as `check` finds no hold, with nothing in between.

        A wait that times out, or whose client leaves, has not acted.
        """
        hold = check()
        if hold is None and not (line.waiters and line.ordered()):
            result = act()
            self.wake()
            return result
        timeout = call.timeout() if timeout is None else timeout
        outcome = asyncio.get_running_loop().create_future()
        waiter = Waiter(check, act, likeness(), hold, timeout, outcome, call.sender)
        self._calls.start_waiting(call)
        try:
            waited: _Result = await self._wait(line, call, waiter)
            return waited
        finally:
            self._calls.stop_waiting(call)
            # A failure's traceback holds this frame and the buffer. The cycle would keep both.
            del outcome, waiter.outcome

    async def _wait(self, line: WaitQueue, call: Call, waiter: Waiter) -> Any:
        def dismiss(error: ReplayHubError) -> None:
            if not waiter.outcome.done():
                line.remove(waiter)
                waiter.outcome.set_exception(error)
                if line.ordered():
                    # Not at once: a retry or a shutdown is still in the middle of its own work.
                    loop.call_soon(self.wake)

        def expire() -> None:
            dismiss(timed_out(line.lacking, waiter.timeout, line.reason(waiter)))

        async def watch() -> None:
            await call.client_left()
            dismiss(ClientLeftError("the client left"))

        loop = asyncio.get_running_loop()
        call.dismiss, progress = dismiss, call.progress
        call.progress = lambda: f"{line.lacking} yet: {line.reason(waiter)}"
        line.waiters.append(waiter)
        # A sample that starts to wait can release a store, which may in turn serve it.
        self.wake()
        if waiter.timeout == 0:
            expire()
        timer = None if waiter.timeout == math.inf else loop.call_later(waiter.timeout, expire)
        watcher = loop.create_task(watch())
        try:
            return await waiter.outcome
        finally:
            # Both lead back to the call. A cycle would keep its body and reply until the next GC.
            call.dismiss, call.progress = None, progress
            watcher.cancel()
            if timer is not None:
                timer.cancel()
            if waiter in line.waiters:
                line.remove(waiter)
