"""Updates that wait to be sent with a sample request. On the wire they are called riders."""

import os
import threading
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from msgspec import Raw

from .._transport.requests import encode
from ..protocol import commands, messages
from ..protocol.errors import InvalidRequestError, ReplayHubError, StorageError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_RIDERS
from .context import ClientContext
from .endpoint import BufferEndpoint
from .size_limit import is_too_large

AnyUpdate = messages.UpdatePriorities | messages.Update
# Past either, the updates are sent in a request of their own.
_MAX_WAITING = 64
_MAX_WAITING_BYTES = 32 << 20


class PendingUpdates:
    """Requests on different connections may overtake each other. So each carries every update
    that is not yet acknowledged, and the server skips those that it has seen: once, in order.
    """

    def __init__(self, context: ClientContext, endpoint: BufferEndpoint) -> None:
        self._context, self._endpoint, self._channel = context, endpoint, os.urandom(12).hex()
        # The number of the last acknowledged update, and those after it. Replaced rather than
        # changed, so that a request can read it without the lock.
        self._state: tuple[int, tuple[Raw, ...]] = (0, ())
        self._lock = threading.RLock()
        self._unsaved: str | None = None
        # Lowered when a proxy or the server refuses a request for its size.
        self._most_bytes = _MAX_WAITING_BYTES

    def __len__(self) -> int:
        return len(self._state[1])

    def add(self, update: AnyUpdate) -> bool:
        """Copy an update. Returns whether so many wait that they should be sent on their own."""
        with self._lock:
            acknowledged, waiting = self._state
            number = acknowledged + len(waiting) + 1
            if isinstance(update, messages.Update):
                rider = messages.Rider(self._channel, number, None, update)
            else:
                rider = messages.Rider(self._channel, number, update)
            # Encoded once, though several requests carry it.
            waiting += (Raw(encode(rider)),)
            self._state = acknowledged, waiting
        return len(waiting) >= _MAX_WAITING or sum(map(len, waiting)) > self._most_bytes

    def unacknowledged(self) -> tuple[Any, int]:
        """The `riders` of the next request, and the number of the last, or 0 without any."""
        acknowledged, waiting = self._state
        riders = waiting[:MAX_RIDERS]
        return riders, acknowledged + len(riders) if riders else 0

    def acknowledge(self, through: int) -> None:
        with self._lock:
            acknowledged, waiting = self._state
            if through > acknowledged:
                self._state = through, waiting[through - acknowledged :]

    def drop_all(self) -> None:
        with self._lock:
            self.acknowledge(self._state[0] + len(self))

    def note_error(self, error: ReplayHubError, last_update: int) -> bool:
        """Returns whether to raise it, since another request may have brought this refusal.

        The updates before a refused one were applied. Those after it are sent again.
        """
        if error._rider is None:
            if not (last_update and is_too_large(error)):
                return True
            # Without them, the sample may fit.
            self.flush()
            return False
        heard_before = error._rider <= self._state[0]
        self.acknowledge(error._rider)
        return not heard_before

    def note_reply(self, rows: messages.Rows) -> None:
        if rows.unsaved is not None:
            self._unsaved = f"updates were dropped: {rows.unsaved}"
            self._context.warn_once(self._unsaved)

    def flush(self, retry_timeout: float | None = None) -> None:
        refusal = None
        while True:
            updates, last = self.unacknowledged()
            if not updates:
                break
            sizes = list(accumulate(map(len, updates)))
            count = max(bisect_right(sizes, self._most_bytes), 1)
            last -= len(updates) - count
            request = self._endpoint.request(commands.APPLY_UPDATES, messages.Ride(updates[:count]))
            try:
                reply = self._endpoint.transport.call(request, retry_timeout)
            except unless_interrupt(ReplayHubError) as error:
                if error._rider is not None:
                    self.acknowledge(error._rider)
                    refusal = refusal or error
                elif not is_too_large(error):
                    raise
                elif count > 1:
                    self._most_bytes = sizes[count - 1] // 2
                else:
                    self.acknowledge(last)
                    refusal = refusal or InvalidRequestError(f"an update was dropped: {error}")
            else:
                self.acknowledge(last)
                for problem in reply.problems:
                    self._context.warn_of(self._endpoint.name, problem)
        unsaved, self._unsaved = self._unsaved, None
        if refusal is not None or unsaved is not None:
            raise refusal or StorageError(unsaved)
