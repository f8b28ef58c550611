"""Sends one writer's stores to the shards."""

import math

from ...protocol import messages
from ...protocol.errors import BufferNotFoundError, InvalidRequestError, ServerUnavailableError
from .opened import Opened, Shared
from .placement import Placement
from .rows import count_of
from .storing import Storing


class ShardedDispatcher:
    """A piece whose fate is unknown waits for its shard, while later rows go to the others."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._state: tuple[Opened, Placement] | None = None
        self._message: messages.Store | None = None
        self._current: Storing | None = None
        self._aside: list[Storing] = []
        self._aborted = False

    def start(self, message: messages.Store) -> None:
        self._message, self._current = message, None

    def finish(self) -> messages.Stored:
        try:
            return self._finish()
        except BufferNotFoundError:  # The name may belong to a new buffer by now.
            return self._finish()

    def _finish(self) -> messages.Stored:
        assert self._message is not None
        self.resume()
        opened = self._shared.opened()
        if self._state is None or self._state[0] is not opened:
            self._state, self._current = (opened, Placement(opened.layout)), None
        if self._current is None:
            count = count_of(self._message)
            opened.adopt_schema(self._message, count)
            self._current = Storing(*self._state, self._message, count)
        while (stored := self._run(self._current)) is None:
            self._aside = [*self._aside, self._current.set_aside()]
        return stored

    def _run(self, storing: Storing) -> messages.Stored | None:
        return storing.run(math.inf, patient=False, check=self._check_wanted)

    def _check_wanted(self) -> None:
        if self._aborted:
            raise ServerUnavailableError("the request was given up")

    def resume(self) -> None:
        for storing in self._aside:
            if storing.piece and storing.piece.shard.member.lost:
                continue
            others = [other for other in self._aside if other is not storing]
            try:
                if self._run(storing) is not None:
                    self._aside = others
            except (InvalidRequestError, BufferNotFoundError) as error:
                self._aside = others
                # Not its own class, or the parcel that is under way would be dropped for it.
                raise ServerUnavailableError(
                    f"{error}; the writer dropped {storing.held} items that had waited for it"
                ) from None

    def set_aside(self) -> tuple[int, str]:
        if not (aside := self._aside):
            return 0, ""
        reason = f"they were on their way to a shard when it was lost: {aside[0].reason}"
        # One that only ends an episode has no rows, and is waited for all the same.
        return sum(max(storing.held, 1) for storing in aside), reason

    def explain(self) -> str:
        return self._current.reason if self._current else "no shard has answered yet"

    def abort(self) -> None:
        self._aborted = True

    def release(self) -> None:
        for storing in (*self._aside, self._current):
            if storing is not None:
                storing.release()
