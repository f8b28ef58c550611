"""Bounds how many of a client's calls hold a connection, without letting any starve another.

A call that waits at the server holds its connection, and what it waits for may be the client's own
next call. So calls that never wait have connections of their own, and so has each kind of call that
does. When those of a kind are all in use, a further call is tried with a timeout of 0. If it cannot
go ahead yet, it waits here in a line with the calls that wait for the same, and the first of each
line tries again from time to time.
"""

import asyncio
import collections
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, Literal, NamedTuple, TypeVar

from .._backends.context import ClientContext
from ..protocol.errors import (
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    gave_up,
    reason_of,
    restate_timeout,
)
from .greenlets import run

_Result = TypeVar("_Result")
Kind = Literal["store", "draw", "other"]

# For each kind. More connections would make no call faster.
_MOST_WAITING = 64
# Each kind gets this part of the limit on open files. A long wait needs a second connection at
# times, to ask the server about it, and the program needs files of its own.
_SHARE_OF_FILES = 16
# The pause between two tries of a line, which grows so that all lines together cost little.
_LEAST_PAUSE, _PAUSE_PER_LINE = 0.05, 0.005
# A failure this close to the client's timeout counts as having lasted for it.
_NEARLY = 0.9
# How long calls that find no need to wait may keep the loop from its other tasks.
_TURN_SECONDS = 0.005


class WaitingCall(NamedTuple, Generic[_Result]):
    kind: Kind
    # Makes the call with a timeout. One that times out has had no effect.
    attempt: Callable[[float], _Result]
    # Equal for calls that wait for the same, so that while one cannot go ahead, none can.
    need: Callable[[], Hashable]
    not_yet: tuple[type[ReplayHubError], ...] = (WaitTimeoutError,)
    shielded: bool = False


class _Line:
    def __init__(self) -> None:
        self.calls, self.first, self.may_go = 0, asyncio.Lock(), asyncio.Event()


class _Waiters:
    """The calls of one kind."""

    def __init__(self, connections: int) -> None:
        self.free = connections
        self.lines = collections.OrderedDict[Hashable, _Line]()

    def offer_connection(self) -> None:
        if self.free and self.lines:
            next(iter(self.lines.values())).may_go.set()


class _Pools:
    """Those of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, servers: int) -> None:
        size = max(min(_open_files() // _SHARE_OF_FILES, _MOST_WAITING) // servers, 2)
        self.loop, self.turn_ends = loop, 0.0
        self.plain, self.tries = (asyncio.Semaphore(max(size // 4, 2)) for _ in range(2))
        self.waiters = collections.defaultdict[Kind, _Waiters](lambda: _Waiters(size))


def _open_files() -> int:
    if sys.platform == "win32":
        # What `select` can watch.
        return 512
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class Admission:
    def __init__(self, context: ClientContext) -> None:
        self._context = context
        self._by_thread = threading.local()
        # When a call last gave up on the server after the client's timeout, and why.
        self._outage = -math.inf, ""

    def _pools(self) -> _Pools:
        loop, pools = asyncio.get_running_loop(), getattr(self._by_thread, "pools", None)
        if pools is None or pools.loop is not loop:
            pools = self._by_thread.pools = _Pools(loop, len(self._context.urls))
        return pools

    async def direct(self, function: Callable[[], _Result]) -> _Result:
        """For a writer or an iterator, which keeps its own connections and may never wait."""
        pools = self._pools()
        if time.monotonic() > pools.turn_ends:
            await asyncio.sleep(0)
            pools.turn_ends = time.monotonic() + _TURN_SECONDS
        return await run(function)

    async def plain(self, function: Callable[[], _Result]) -> _Result:
        """For a call that the server answers without waiting for another."""
        return await self._queued(self._pools().plain, function, shielded=False)

    async def waiting(self, call: WaitingCall[_Result], timeout: float) -> _Result:
        pools = self._pools()
        waiters = pools.waiters[call.kind]
        if waiters.free and not waiters.lines:
            result = await self._at_server(waiters, call, timeout)
        else:
            try:
                result = await self._crowded(pools, call, time.monotonic() + timeout)
            except WaitTimeoutError as error:
                raise restate_timeout(error, timeout) from None
        # The first member of a group has made room for the others.
        if waiters.lines and (line := waiters.lines.get(call.need())):
            line.may_go.set()
        return result

    async def _at_server(
        self, waiters: _Waiters, call: WaitingCall[_Result], timeout: float
    ) -> _Result:
        waiters.free -= 1
        try:
            return await self._run(lambda: call.attempt(timeout), call.shielded)
        finally:
            waiters.free += 1
            waiters.offer_connection()

    async def _crowded(self, pools: _Pools, call: WaitingCall[_Result], deadline: float) -> _Result:
        waiters = pools.waiters[call.kind]
        try:
            return await self._try(pools, call)
        except call.not_yet:
            if time.monotonic() >= deadline:
                raise
        line = waiters.lines.setdefault(need := call.need(), _Line())
        line.calls += 1
        joined_at, is_first = time.monotonic(), False
        try:
            with contextlib.suppress(TimeoutError):
                async with _until(deadline):
                    is_first = await line.first.acquire()
            if ServerUnavailableError not in call.not_yet:
                self._check_outage(joined_at)
            while is_first and not waiters.free and time.monotonic() < deadline:
                line.may_go.clear()
                with contextlib.suppress(*call.not_yet):
                    return await self._try(pools, call)
                pause = max(_PAUSE_PER_LINE * len(waiters.lines), _LEAST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    async with _until(min(time.monotonic() + pause, deadline)):
                        await line.may_go.wait()
        finally:
            if is_first:
                line.first.release()
            line.calls -= 1
            waiters.lines.move_to_end(need)
            if not line.calls:
                del waiters.lines[need]
            waiters.offer_connection()
        if (left := deadline - time.monotonic()) > 0 and waiters.free:
            return await self._at_server(waiters, call, left)
        # The server says why the time ran out.
        return await self._try(pools, call)

    async def _try(self, pools: _Pools, call: WaitingCall[_Result]) -> _Result:
        return await self._queued(pools.tries, lambda: call.attempt(0), call.shielded)

    async def _queued(
        self, connections: asyncio.Semaphore, function: Callable[[], _Result], shielded: bool
    ) -> _Result:
        queued_at = time.monotonic()
        async with connections:
            self._check_outage(queued_at)
            return await self._run(function, shielded)

    async def _run(self, function: Callable[[], _Result], shielded: bool = False) -> _Result:
        started = time.monotonic()
        try:
            return await run(function, shielded=shielded)
        except ServerUnavailableError as error:
            if (now := time.monotonic()) - started >= _NEARLY * self._context.timeout:
                self._outage = now, reason_of(error)
            raise

    def _check_outage(self, since: float) -> None:
        """Or each call that was held back would spend the client's timeout in its turn."""
        failed_at, reason = self._outage
        if failed_at - since >= _NEARLY * self._context.timeout:
            raise gave_up(reason, time.monotonic() - since)


def _until(deadline: float) -> asyncio.Timeout:
    return asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic())
