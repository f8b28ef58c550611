"""Requests that cannot be served yet. Waiting holds no thread and polls nothing."""

import asyncio
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from replayhub.protocol.errors import ReplayHubError, counted, timed_out, with_subject

from ..monitoring.activity import clock
from .attempts import BEHIND_JOB, IN_JOB, IN_LINE, NEEDS_JOB, Attempts, Blocked
from .context import Context
from .ended_waits import EndedWaits
from .errors import ClientLeftError
from .requests import ActiveRequests, superseded
from .worker import Worker

__all__ = ["Blocked", "WaitQueue", "WaitQueues", "Waiter"]

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Waiter:
    context: Context
    check: Callable[[], Blocked | None]
    act: Callable[[], Any]
    # Waiters with equal keys are blocked for the same reason, so many of them cost one check.
    check_key: Hashable
    blocked: Blocked | None
    timeout: float
    outcome: asyncio.Future[Any]
    sender: str
    since: float = field(default_factory=clock)
    # When its caller began to wait, perhaps in an earlier request. None while it only prefetches.
    waiting_since: float | None = None
    # When a job last found it blocked, and how often its queues had been woken by then.
    last_job: tuple[float, int] = (0, -1)
    # Why its wait was ended while its job ran, which cannot be stopped.
    ended_by: ReplayHubError | None = None


@dataclass(eq=False)
class WaitQueue:
    # Starts the message of a timeout, as in "no room in 'pong'".
    lacking: str
    # While this is true, only the first waiter can be served.
    ordered: Callable[[], bool] = lambda: False
    waiters: list[Waiter] = field(default_factory=list)
    ended: EndedWaits = field(default_factory=EndedWaits)
    _waited: float = 0

    def add(self, waiter: Waiter) -> None:
        context = waiter.context
        if context.ahead:
            self._note_prefetch(waiter)
        else:
            context.waited = max(context.waited, self.ended.waited_before(context, waiter.since))
            waiter.waiting_since = waiter.since - context.waited
        self.waiters.append(waiter)

    def _note_prefetch(self, new: Waiter) -> None:
        """A learner sends one as it asks for a batch, so it waits if that batch is still here."""
        own = [w for w in self.waiters if w.sender == new.sender and w.check_key == new.check_key]
        if len(own) >= new.context.ahead and own[0].waiting_since is None:
            own[0].waiting_since = new.since

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        now, since, blocked = clock(), waiter.waiting_since, self.leader(waiter).blocked
        self.waiters.remove(waiter)
        self._waited += now - waiter.since
        if served:
            self.ended.unserved.pop(waiter.sender, None)
        if since is not None and waiter.timeout and blocked is not None and not blocked.busy:
            self.ended.note(waiter.context, since, now, blocked.reason, served=served)

    def waited(self, now: float) -> float:
        """The seconds that all requests together have spent in the queue."""
        return self._waited + sum(now - waiter.since for waiter in self.waiters)

    def eligible(self) -> list[Waiter]:
        """The waiters that no earlier one holds up."""
        return self.waiters[: 1 if self.ordered() else None]

    def leader(self, waiter: Waiter) -> Waiter:
        """The one who must be served before it can be: the first in line, or else itself."""
        return self.waiters[0] if self.ordered() and self.waiters else waiter

    def is_blocked(self, waiter: Waiter) -> bool:
        """Whether it waits for what only another client can bring."""
        blocked = self.leader(waiter).blocked
        return blocked is not None and not blocked.busy

    def reason(self, waiter: Waiter) -> str:
        ahead = self.waiters.index(waiter) if self.ordered() and waiter in self.waiters else 0
        blocked = self.waiters[0].blocked if ahead else waiter.blocked
        blocked = blocked or IN_LINE
        if not ahead:
            return blocked.reason
        place = f"the call is behind {counted(ahead, 'earlier request')}"
        if blocked.busy:
            return place
        return f"{place}, and the first in line waits as {with_subject(blocked.reason)}"


def _in_line() -> Blocked:
    return IN_LINE


class WaitQueues:
    """Queues that depend on the same state. Once a waiter is served, all are tried again.

    A large call runs as a job of the `worker`. Meanwhile no other call of these queues runs.
    """

    def __init__(
        self,
        requests: ActiveRequests,
        *queues: WaitQueue,
        before_job: Callable[[], None] = lambda: None,
    ) -> None:
        self._requests, self._allowance = requests, requests.allowance
        self._queues = queues
        self.worker = Worker(before_job)
        self._attempts = Attempts(self._allowance, self.worker, self.wake)
        self._attempt = self._attempts.run
        # The work done for waiters in this turn of the loop. From 1 on, the rest wait for the next.
        self._spent = 0.0
        # Whose call the worker runs.
        self.in_job: Context | None = None
        self._wakes = 0
        # Those whose time ran out while they waited for the server itself.
        self._overdue: dict[Waiter, WaitQueue] = {}

    def wake(self) -> None:
        self._wakes += 1
        for queue in self._queues:
            if queue.waiters:
                self._serve_waiters()
                return

    def in_use(self) -> list[WaitQueue]:
        return [queue for queue in self._queues if queue.waiters]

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

        A wait that times out, or whose client leaves, has not acted. Both functions may be
        stopped by `scratch.need`, and then run again, perhaps in a thread.
        """
        if context.superseded:
            raise superseded()
        result: _Result | Blocked = BEHIND_JOB
        if not self.worker.busy and queue.waiters and queue.ordered():
            # A faulty call fails now.
            result = self._attempt(context, check, _in_line)
            self._allowance.withdraw(context)
        elif not self.worker.busy:
            result = self._attempt(context, check, act)
        if not isinstance(result, Blocked):
            if unserved := queue.ended.unserved:
                unserved.pop(context.sender, None)
            self.wake()
            return result
        timeout = context.timeout if timeout is None else timeout
        outcome = asyncio.get_running_loop().create_future()
        waiter = Waiter(context, check, act, check_key(), result, timeout, outcome, context.sender)
        try:
            self._requests.start_waiting(context, for_job=result is NEEDS_JOB)
            waited: _Result = await self._wait(queue, context, waiter)
            return waited
        finally:
            self._requests.stop_waiting(context)
            # A failure's traceback holds this frame and the buffer. The cycle would keep both.
            del outcome, waiter.outcome

    async def exclusively(self, job: Callable[[], _Result]) -> _Result:
        """Run the server's own long work on the buffer. It ends even if the caller is cancelled."""
        await self.worker.idle()
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[asyncio.Future[_Result]] = loop.create_future()

        def on_done(done: asyncio.Future[_Result]) -> None:
            if not ended.cancelled():
                ended.set_result(done)
            loop.call_soon(self.wake)

        self._start(job, on_done)
        return (await ended).result()

    def _serve_waiters(self) -> None:
        if self.worker.busy or self._spent >= 1:
            return
        self._spent = 0
        large: dict[Waiter, WaitQueue] = {}
        while any(self._advance(queue, large) for queue in self._queues if queue.waiters):
            self._wakes += 1
            if self._spent >= 1:
                self._take_break()
                break
            large.clear()
        for waiter, queue in list(self._overdue.items()):
            self._expire(queue, waiter)
        # After all the small calls, and the one that has waited longest.
        if large:
            waiter = min(large, key=lambda one: max(one.since, one.last_job[0]))
            self._start_call(large[waiter], waiter)

    def _take_break(self) -> None:
        """One store can release hundreds of samples, which together are a large call."""

        def go_on() -> None:
            self._spent = 0
            self.wake()

        asyncio.get_running_loop().call_soon(go_on)
        # Their reasons may be out of date, and must not end them in a timeout.
        for queue in self._queues:
            for waiter in queue.waiters:
                waiter.blocked = IN_LINE

    def _advance(self, queue: WaitQueue, large: dict[Waiter, WaitQueue]) -> bool:
        """Serve those who can be served now, and list those who need a job in `large`.

        Returns whether anyone was served.
        """
        served, crowded = False, self._allowance.crowded
        checked: dict[Hashable, Blocked] = {}
        for waiter in queue.eligible():
            if known := checked.get(waiter.check_key):
                waiter.blocked = known
                if crowded:
                    self._allowance.withdraw(waiter.context)
                continue
            # Nothing has changed since, and two waiters' jobs could undo each other's indexes.
            if waiter.last_job[1] == self._wakes:
                continue
            try:
                result = self._try(waiter)
            except Exception as error:  # It belongs to the waiter, not to whoever woke the queue.
                waiter.outcome.set_exception(error)
            else:
                if isinstance(result, Blocked):
                    waiter.blocked = result
                    if result is NEEDS_JOB:
                        large[waiter] = queue
                    elif not result.busy:
                        checked[waiter.check_key] = result
                        self._allowance.withdraw(waiter.context)
                    continue
                waiter.outcome.set_result(result)
            queue.remove(waiter, served=True)
            served = True
            self._spent += self._attempts.share_of_turn
            if self._spent >= 1:
                break
        return served

    def _try(self, waiter: Waiter) -> Any:
        return self._attempt(waiter.context, waiter.check, waiter.act)

    def _start(
        self, job: Callable[[], _Result], on_done: Callable[[asyncio.Future[_Result]], None]
    ) -> None:
        self.worker.start(job, on_done)
        # They could not use memory now, and would keep other buffers' calls from it.
        for queue in self._queues:
            for waiter in queue.waiters:
                self._allowance.withdraw(waiter.context)

    def _start_call(self, queue: WaitQueue, waiter: Waiter) -> None:
        def on_done(done: asyncio.Future[Any]) -> None:
            self.in_job, error = None, done.exception()
            asyncio.get_running_loop().call_soon(self._serve_waiters)
            if error is None and isinstance(blocked := done.result(), Blocked):
                waiter.blocked, error = blocked, waiter.ended_by
                waiter.last_job = clock(), -1 if blocked.busy else self._wakes
                if error is None:
                    self._allowance.advance()
                    return
            self._wakes += 1
            # A shutdown may have cancelled it.
            if waiter in queue.waiters:
                queue.remove(waiter, served=error is None)
                if error is None:
                    waiter.outcome.set_result(done.result())
                else:
                    waiter.outcome.set_exception(error)

        waiter.blocked, self.in_job = IN_JOB, waiter.context
        self._start(lambda: self._try(waiter), on_done)

    def _end_wait(self, queue: WaitQueue, waiter: Waiter, error: ReplayHubError) -> None:
        if waiter.blocked is IN_JOB:
            waiter.ended_by = error
        elif not waiter.outcome.done():
            queue.remove(waiter, served=False)
            waiter.outcome.set_exception(error)
            if queue.ordered():
                # Not at once: a retry or a shutdown is still in the middle of its own work.
                asyncio.get_running_loop().call_soon(self.wake)

    def _expire(self, queue: WaitQueue, waiter: Waiter) -> None:
        if queue.is_blocked(waiter):
            self._end_wait(
                queue, waiter, timed_out(queue.lacking, waiter.timeout, queue.reason(waiter))
            )
        else:
            self._overdue[waiter] = queue

    async def _wait(self, queue: WaitQueue, context: Context, waiter: Waiter) -> Any:
        async def end_on_disconnect() -> None:
            await context.disconnected()
            self._end_wait(queue, waiter, ClientLeftError("the client left"))

        loop, progress = asyncio.get_running_loop(), context.progress
        context.cancel = lambda error: self._end_wait(queue, waiter, error)
        context.progress = lambda: f"{queue.lacking} yet: {queue.reason(waiter)}"
        context.blocked = lambda: (
            queue.is_blocked(waiter) or self._allowance.is_wanted_by(queue.leader(waiter).context)
        )
        queue.add(waiter)
        # A sample that starts to wait can release a store, which may in turn serve it.
        self.wake()
        timer = None
        if waiter.timeout == 0:
            self._expire(queue, waiter)
        elif waiter.timeout < math.inf:
            timer = loop.call_later(waiter.timeout, self._expire, queue, waiter)
        listener = loop.create_task(end_on_disconnect())
        try:
            return await waiter.outcome
        finally:
            # These lead back to the context. A cycle would keep the request until the next GC.
            context.cancel, context.progress, context.blocked = None, progress, bool
            listener.cancel()
            self._overdue.pop(waiter, None)
            if timer is not None:
                timer.cancel()
            if waiter in queue.waiters:
                queue.remove(waiter, served=False)
