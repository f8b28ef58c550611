"""Updates that wait for a ride on a sample request."""

import os
import threading
from collections import deque
from typing import TYPE_CHECKING

from ..protocol import messages
from ..protocol.errors import ReplayHubError, StorageError
from ..protocol.limits import MAX_RIDERS

if TYPE_CHECKING:
    from .single.remote import Remote

Update = messages.UpdatePriorities | messages.Update
# Past either, updates are sent on their own instead of waiting for a ride.
_MAX_WAITING = 64
_MAX_WAITING_BYTES = 32 << 20


class Riders:
    """Requests on different connections may overtake each other. So each carries every update
    that is not yet acknowledged, and the server skips those that it has seen: once, in order.
    """

    def __init__(self, remote: "Remote") -> None:
        self._remote, self._channel = remote, os.urandom(12).hex()
        self._waiting: deque[tuple[messages.Rider, int]] = deque()
        self._lock = threading.RLock()
        self._numbered = self._acknowledged = self._bytes = 0
        self._unsaved: str | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def crowded(self) -> bool:
        return len(self._waiting) >= _MAX_WAITING or self._bytes > _MAX_WAITING_BYTES

    def add(self, update: Update, size: int) -> None:
        with self._lock:
            self._numbered += 1
            rider = messages.Rider(self._channel, self._numbered)
            if isinstance(update, messages.Update):
                rider.update = update
            else:
                rider.update_priorities = update
            self._waiting.append((rider, size))
            self._bytes += size

    def boarding(self) -> tuple[tuple[messages.Rider, ...], int]:
        """Those for the next request, and the number of the last."""
        with self._lock:
            riders = tuple([rider for rider, _ in self._waiting][:MAX_RIDERS])
        return riders, riders[-1].sequence if riders else 0

    def acknowledge(self, through: int) -> None:
        with self._lock:
            self._acknowledged = max(self._acknowledged, through)
            while self._waiting and self._waiting[0][0].sequence <= through:
                self._bytes -= self._waiting.popleft()[1]

    def drop_all(self) -> None:
        self.acknowledge(self._numbered)

    def is_news(self, error: ReplayHubError) -> bool:
        """Note a failed request. False if it is a refusal that another request brought already.

        The updates before a refused one were applied. Those after it are sent again.
        """
        if error._rider is None:
            return True
        heard_before = error._rider <= self._acknowledged
        self.acknowledge(error._rider)
        return not heard_before

    def note(self, rows: messages.Rows) -> None:
        if rows.unsaved is not None:
            self._unsaved = f"updates were dropped: {rows.unsaved}"
            self._remote.transport.warn_once(self._unsaved)

    def flush(self, patience: float | None = None) -> None:
        refusal = None
        while (boarding := self.boarding())[0]:
            request = self._remote.request("ride", messages.Ride(boarding[0]))
            try:
                self._remote.transport.call(request, messages.Empty, patience)
            except ReplayHubError as error:
                if error._rider is None:
                    raise
                self.acknowledge(error._rider)
                refusal = refusal or error
            else:
                self.acknowledge(boarding[1])
        unsaved, self._unsaved = self._unsaved, None
        if refusal is not None or unsaved is not None:
            raise refusal or StorageError(unsaved)
