"""The memory for work in flight: bodies, scratch space, unsent replies and kept replies."""

import asyncio
import itertools
from collections.abc import Callable
from typing import NamedTuple

from replayhub.protocol.errors import InvalidRequestError, show_bytes, with_status

from .context import Context
from .errors import ClientLeftError, OverloadedError
from .kept_replies import KeptReplies


class _Want(NamedTuple):
    size: int
    wake: Callable[[], object]


class Allowance:
    """Each request holds `context.held` bytes of it. Those that want more get it oldest first.

    Large requests leave an eighth of it to the small ones, which therefore need not wait for them.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._reserve = limit // 8
        self._small = self._reserve // 2
        # The most that one request can hold.
        self.largest = limit - self._reserve
        # By requests, and the part of that which the small ones hold.
        self._held = self._held_by_small = 0
        self._holders: set[Context] = set()
        self._wants: dict[Context, _Want] = {}
        self._arrivals = itertools.count(1)
        self._advancing = False
        # The most that requests have held since the hub last reset this.
        self.peak = 0
        self.kept = KeptReplies(limit // 4, self.advance)

    @property
    def used(self) -> int:
        return self._held + self.kept.size

    @property
    def full(self) -> bool:
        return self._held + self.kept.size >= self.limit

    @property
    def crowded(self) -> bool:
        """Whether a request waits for room."""
        return bool(self._wants)

    def is_wanted_by(self, context: Context) -> bool:
        return context in self._wants

    def check(self, size: int, what: str) -> None:
        """Refuse what could never fit."""
        if size > self.largest:
            message = (
                f"{what} needs {size:,} bytes of memory while it is in flight, but the server "
                f"allows one call {self.largest:,}: use fewer items or fields at a time, or raise "
                f"--max-in-flight, which is {show_bytes(self.limit)}"
            )
            raise with_status(413, InvalidRequestError(message))

    def try_take(self, context: Context, size: int, wake: Callable[[], object]) -> bool:
        """Hold at least `size` in all. If that fails, `wake` is called when it is worth a new try.

        The request keeps its place until it succeeds, or until `withdraw`.
        """
        if size <= context.held:
            return True
        context.arrival = context.arrival or next(self._arrivals)
        if self._fits(context, size, self._is_first(context)):
            self.withdraw(context)
            self.resize(context, size)
            return True
        if context not in self._wants or self._wants[context].size != size:
            self._wants[context] = _Want(size, wake)
            self.advance()
        return False

    async def take(self, context: Context, size: int, what: str) -> None:
        """Wait until the request holds `size`. `context.cancel` and a disconnect end the wait."""
        self.check(size, what)
        news, failures = asyncio.Event(), []
        if self.try_take(context, size, news.set):
            return

        def cancel(error: Exception) -> None:
            failures.append(error)
            news.set()

        async def cancel_on_disconnect() -> None:
            await context.disconnected()
            cancel(ClientLeftError("the client left"))

        listener, progress = asyncio.create_task(cancel_on_disconnect()), context.progress
        context.cancel, context.progress = cancel, self.why_waiting
        try:
            while not failures:
                if self.try_take(context, size, news.set):
                    return
                await news.wait()
                news.clear()
            raise failures.pop()
        finally:
            context.cancel, context.progress = None, progress
            listener.cancel()
            self.withdraw(context)

    def why_waiting(self) -> str:
        return (
            f"the call waits for memory, since work in flight holds {show_bytes(self.used)} of "
            f"{show_bytes(self.limit)} (--max-in-flight)"
        )

    def withdraw(self, context: Context) -> None:
        """The request no longer waits for room."""
        if self._wants.pop(context, None) is not None:
            self.advance()

    def resize(self, context: Context, size: int) -> None:
        """Hold exactly `size`, without waiting: for memory that is freed, or in use already."""
        before, context.held = context.held, size
        self._held += size - before
        self.peak = max(self.peak, self._held)
        self._held_by_small += size * (size <= self._small) - before * (before <= self._small)
        if size:
            self._holders.add(context)
        else:
            self._holders.discard(context)
        if size < before:
            self.advance()

    def advance(self) -> None:
        """Something has changed that may let a waiting request go on."""
        # Not at once, since the caller may be in the middle of a change to a buffer.
        if self._wants and not self._advancing:
            self._advancing = True
            asyncio.get_running_loop().call_soon(self._wake_those_that_fit)

    def _is_first(self, context: Context) -> bool:
        return not self._wants or all(context.arrival <= other.arrival for other in self._wants)

    def _fits(self, context: Context, size: int, is_first: bool) -> bool:
        if self.used - context.held + size > self.limit:
            return False
        small_others = self._held_by_small - context.held * (context.held <= self._small)
        if size <= self._small:
            return is_first or small_others + size <= self._reserve
        return is_first and self.used - context.held - small_others + size <= self.largest

    def _wake_those_that_fit(self) -> None:
        self._advancing = False
        for place, context in enumerate(sorted(self._wants, key=lambda one: one.arrival)):
            if (want := self._wants.get(context)) is None:
                continue
            if self._fits(context, want.size, is_first=not place):
                want.wake()
            elif not place:
                self._make_room(context, want.size)

    def _make_room(self, context: Context, size: int) -> None:
        """Take memory back from those who would not give it up by themselves."""
        stuck = [
            other
            for other in self._holders
            if other is not context and other.cancel and (other in self._wants or other.blocked())
        ]
        ceiling = self.limit if size <= self._small else self.largest
        excess = sum(other.held for other in stuck) + self.kept.size + size - ceiling
        # Their clients send them again, so this loses nothing.
        for other in sorted(stuck, key=lambda one: (one.held > self._small, one.arrival))[::-1]:
            if excess > 0 and other.cancel:
                excess -= other.held
                message = "the server needs this waiting request's memory (--max-in-flight)"
                other.cancel(OverloadedError(message))
        if excess > 0:
            self.kept.free(excess)
