"""One try at a call. It gets scratch space from the allowance, or is put off until it can."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..core import scratch
from .allowance import Allowance
from .context import Context
from .worker import Worker

_Result = TypeVar("_Result")

# A call that is answered at once, and needs no more than this, is not charged for it.
_UNCHARGED_BYTES = 256 << 10


class Blocked(NamedTuple):
    """Why a request must wait. An "it" that starts the reason is the buffer."""

    reason: str
    # For a sample that lacks items: how many it wants.
    wanted: int = 0
    # It waits only for the server itself, which does not count against its timeout.
    busy: bool = False
    # For a store that waits under `max_bytes`: how many bytes it needs.
    wanted_bytes: int = 0


NEEDS_JOB = Blocked("the call is large, and waits for its turn", busy=True)
BEHIND_JOB = Blocked("the buffer is busy with a large call", busy=True)
IN_JOB = Blocked("the server is working on it", busy=True)
IN_LINE = Blocked("the call is about to be served", busy=True)


class _PutOffError(Exception):
    def __init__(self, blocked: Blocked) -> None:
        self.blocked = blocked


class Attempts:
    """For the calls of one buffer, which run one at a time. `wake` tries them again."""

    def __init__(self, allowance: Allowance, worker: Worker, wake: Callable[[], None]) -> None:
        self._allowance, self._worker, self._wake = allowance, worker, wake
        self._context: Context | None = None
        self._bytes = self._rows = 0

    def run(
        self, context: Context, check: Callable[[], Blocked | None], act: Callable[[], _Result]
    ) -> _Result | Blocked:
        self._context, self._bytes, self._rows = context, 0, 0
        token = scratch.provider.set(self._need)
        try:
            return check() or act()
        except _PutOffError as put_off:
            return put_off.blocked
        finally:
            scratch.provider.reset(token)
            self._context = None

    @property
    def share_of_turn(self) -> float:
        """The last try's work, where 1 is the most that the loop does without a break."""
        return (self._rows + self._bytes // scratch.BYTES_PER_ROW) / scratch.JOB_ROWS

    def _need(self, size: int, rows: int) -> None:
        self._bytes = size = self._bytes + size
        self._rows = rows = self._rows + rows
        context = self._context
        assert context is not None
        # Any number of waiting calls may be served before the first reply is sent.
        if size > _UNCHARGED_BYTES or context.cancel or self._allowance.full:
            self._worker.on_loop(self._take, context, size)
        if rows + size // scratch.BYTES_PER_ROW >= scratch.JOB_ROWS and not self._worker.busy:
            raise _PutOffError(NEEDS_JOB)

    def _take(self, context: Context, size: int) -> None:
        allowance = self._allowance
        size += context.reply_growth * min(size, context.reply_limit)
        # All that an earlier try came to need, or this one could fail at the same point.
        context.needed = max(context.needed, context.request_bytes + size)
        allowance.check(context.needed, "this call")
        if not allowance.try_take(context, context.needed, self._wake):
            allowance.resize(context, min(context.held, context.request_bytes))
            raise _PutOffError(Blocked(allowance.why_waiting(), busy=True))
