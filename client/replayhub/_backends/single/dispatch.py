"""Sends a writer's stores, one at a time, each until it is answered."""

import math
from typing import TYPE_CHECKING, Protocol

from ..._transport.transport import decode
from ...protocol import messages

if TYPE_CHECKING:
    from .remote import Remote


class Dispatcher(Protocol):
    """One thread sends. Any may ask, or abort."""

    def start(self, message: messages.Store) -> None: ...

    def finish(self) -> messages.Stored:
        """After an error it may be called again, and no row is stored twice."""

    def set_aside(self) -> tuple[int, str]:
        """How many rows that `finish` counted are still unacknowledged, and why."""

    def resume(self) -> None:
        """Try again for the rows that were set aside."""

    def explain(self) -> str:
        """Why the store is unanswered."""

    def abort(self) -> None: ...

    def release(self) -> None: ...


class DirectDispatcher:
    def __init__(self, remote: "Remote") -> None:
        self._remote, self._channel = remote, remote.transport.acquire()
        self.explain, self.abort = self._channel.explain, self._channel.abort

    def start(self, message: messages.Store) -> None:
        self._channel.start(self._remote.request("store", message, math.inf, owned=True))

    def finish(self) -> messages.Stored:
        return decode(self._channel.finish(), messages.Stored)

    def set_aside(self) -> tuple[int, str]:
        return 0, ""

    def resume(self) -> None:
        """With one server there is nowhere else to go on, so nothing is set aside."""

    def release(self) -> None:
        self._remote.transport.release(self._channel)
