"""Updates that wait to be sent with a sample request. On the wire they are called riders."""

import os
import threading
from collections import deque

from ..protocol import commands, messages
from ..protocol.errors import ReplayHubError, StorageError
from ..protocol.limits import MAX_RIDERS
from .context import ClientContext
from .endpoint import BufferEndpoint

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
        self._waiting: deque[tuple[messages.Rider, int]] = deque()
        self._lock = threading.RLock()
        self._numbered = self._acknowledged = self._bytes = 0
        self._unsaved: str | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= _MAX_WAITING or self._bytes > _MAX_WAITING_BYTES

    def add(self, update: AnyUpdate, size: int) -> None:
        with self._lock:
            self._numbered += 1
            numbered = messages.Rider(self._channel, self._numbered)
            if isinstance(update, messages.Update):
                numbered.update = update
            else:
                numbered.update_priorities = update
            self._waiting.append((numbered, size))
            self._bytes += size

    def unacknowledged(self) -> tuple[tuple[messages.Rider, ...], int]:
        """Those for the next request, and the number of the last."""
        with self._lock:
            updates = tuple([update for update, _ in self._waiting][:MAX_RIDERS])
        return updates, updates[-1].sequence if updates else 0

    def acknowledge(self, through: int) -> None:
        with self._lock:
            self._acknowledged = max(self._acknowledged, through)
            while self._waiting and self._waiting[0][0].sequence <= through:
                self._bytes -= self._waiting.popleft()[1]

    def drop_all(self) -> None:
        self.acknowledge(self._numbered)

    def note_error(self, error: ReplayHubError) -> bool:
        """Returns whether to raise it, since another request may have brought this refusal.

        The updates before a refused one were applied. Those after it are sent again.
        """
        if error._rider is None:
            return True
        heard_before = error._rider <= self._acknowledged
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
            request = self._endpoint.request(commands.APPLY_UPDATES, messages.Ride(updates))
            try:
                self._endpoint.transport.call(request, retry_timeout)
            except ReplayHubError as error:
                if error._rider is None:
                    raise
                self.acknowledge(error._rider)
                refusal = refusal or error
            else:
                self.acknowledge(last)
        unsaved, self._unsaved = self._unsaved, None
        if refusal is not None or unsaved is not None:
            raise refusal or StorageError(unsaved)
