"""Lets a call say what it is about to cost, so that whoever runs it can prepare for that."""

from collections.abc import Callable
from contextvars import ContextVar

# A row is the work of drawing or storing one small item. This many bytes take about as long.
BYTES_PER_ROW = 1024
# From here on, a call on a large buffer can take over 15 ms, and so runs in a thread.
JOB_ROWS = 1 << 14
# The service sets it around a call's check and plan.
provider: ContextVar[Callable[[int, int], None] | None] = ContextVar("scratch", default=None)


def need(size: int, rows: int = 0) -> None:
    """The call is about to allocate `size` more bytes, and to work through `rows` more rows.

    This may raise in order to run the call again, once there is memory or in a thread. So nothing
    may have changed before it that the second run would change again.
    """
    if (provide := provider.get()) is not None:
        provide(size, rows)


def need_thread() -> None:
    """The call is about to wait for the disk. Like `need`, this may run it again."""
    need(0, JOB_ROWS)


def of_one_pass(chosen: int, live: int) -> int:
    """The trees choose a large share of the items in one pass over all of them, or by a sort."""
    return 30 * live if chosen >= max(4096, live // 64) else 0


def no_way_back() -> None:
    """The call is changing its buffer, so it must not be run again."""
    provider.set(None)
