"""Keeps a crowd of writers from holding up every other client.

One turn of the event loop serves every connection that is ready. With a thousand writers, each of
a learner's requests would wait for a thousand stores.
"""

import asyncio
from collections import deque

# About a millisecond of small stores.
_PER_TURN = 4


class StoreTurns:
    """Lets a few stores pass in each turn of the event loop, in the order in which they came."""

    def __init__(self) -> None:
        self._left = _PER_TURN
        self._waiting: deque[asyncio.Future[None]] = deque()

    def take(self) -> asyncio.Future[None] | None:
        """None if the store may run now, and otherwise what it must await first."""
        if not self._left:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            return turn
        self._left -= 1
        if not self._left:
            asyncio.get_running_loop().call_soon(self._next_turn)
        return None

    def _next_turn(self) -> None:
        self._left = _PER_TURN
        while self._left and self._waiting:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self.take()
