"""Runs a blocking function as a coroutine. Where it would wait, it yields to the event loop.

The function has a stack of its own, a greenlet, but stays in the loop's thread. So it is suspended
only in `suspend`, and that is also the only place where a cancellation can reach it.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

_Result = TypeVar("_Result")


class _Call(greenlet):  # type: ignore[misc]
    shielded = False
    # Whether a cancellation came while it was shielded.
    cancelled = False


async def run(function: Callable[[], _Result], *, shielded: bool = False) -> _Result:
    """Nothing is awaited once the function has returned, so a cancellation cannot lose its result.

    A `shielded` function runs to its end, and a cancellation is raised only then.
    """
    call = _Call(function)
    call.gr_context = getcurrent().gr_context
    call.shielded = shielded
    # While the call lives, this is the future that it waits for.
    outcome: Any = call.switch()
    try:
        while not call.dead:
            try:
                await (asyncio.shield(outcome) if call.shielded else outcome)
            except asyncio.CancelledError as error:
                if call.shielded:
                    call.cancelled = True
                else:
                    outcome = call.throw(error)
            else:
                outcome = call.switch()
    finally:
        if call.cancelled:
            raise asyncio.CancelledError
    return outcome  # type: ignore[no-any-return]


def unshielded(function: Callable[[], None]) -> None:
    """A part of the running call that a cancellation may end, also one that has come before."""
    call = getcurrent()
    if call.cancelled:
        raise asyncio.CancelledError
    shielded, call.shielded = call.shielded, False
    try:
        function()
    finally:
        call.shielded = shielded


def can_suspend() -> bool:
    """False in the threads of writers and leases, which share the client's connections."""
    return type(getcurrent()) is _Call


def suspend(future: asyncio.Future[None], seconds: float | None = None) -> None:
    """Let the loop run until the future is done, or the time has passed."""
    timer = None if seconds is None else future.get_loop().call_later(seconds, wake, future)
    try:
        getcurrent().parent.switch(future)
    finally:
        if timer is not None:
            timer.cancel()


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
