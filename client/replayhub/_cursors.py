"""Where each stream of steps stands, which a client carries from one store to the next.

The server keeps nothing about a stream. A store sends the cursors, and its reply has the new ones.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .protocol import messages
from .protocol.data.arrays import Array, pack
from .protocol.limits import SERIAL_BITS

_Ints = NDArray[np.int64]
_Mask = NDArray[np.bool_]
# Stream numbers, a slice or a mask.
_Selection = Any


class StreamCursors:
    """One cursor for each stream. It never changes: the methods return new ones.

    It holds the wire form, so that a reply's cursors go into the next request untouched.
    """

    __slots__ = ("message",)

    def __init__(self, message: messages.Cursors) -> None:
        self.message = message

    @classmethod
    def new(cls, count: int) -> "StreamCursors":
        """Each stream's next step starts an episode."""
        return _packed(np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count))

    def __len__(self) -> int:
        return self.message.steps.shape[0]

    @property
    def steps(self) -> _Ints:
        """How many steps each stream's episode has so far. Negative after a cut."""
        return np.frombuffer(self.message.steps.data, np.int64)

    @property
    def in_episode(self) -> _Mask:
        """The streams whose next step does not start an episode."""
        return np.not_equal(self.steps, 0)

    @property
    def is_cut(self) -> _Mask:
        """The streams whose episode has lost steps."""
        return self.steps < 0

    @property
    def id_prefixes(self) -> _Ints:
        """What tells the shard of each stream's newest step, or -1 if it has none."""
        previous = np.frombuffer(self.message.previous.data, np.int64)
        return np.where(previous > 0, previous >> SERIAL_BITS, -1)

    def cut(self, streams: _Selection) -> "StreamCursors":
        """These streams' next steps are not linked to their last, and start no episode."""
        return self._unlinked(streams, messages.CUT_STEPS)

    def restart(self, streams: _Selection) -> "StreamCursors":
        """These streams' next steps are not linked to their last, and start an episode."""
        return self._unlinked(streams, 0)

    def _unlinked(self, streams: _Selection, count: int) -> "StreamCursors":
        previous, steps, returns = (column.copy() for column in self._columns())
        previous[streams], steps[streams], returns[streams] = 0, count, 0
        return _packed(previous, steps, returns)

    def take(self, streams: _Selection) -> "StreamCursors":
        return _packed(*(column[streams] for column in self._columns()))

    def put(self, streams: _Selection, cursors: "StreamCursors") -> "StreamCursors":
        """With these streams at `cursors`, which has one for each of them."""
        columns = [column.copy() for column in self._columns()]
        for column, values in zip(columns, cursors._columns(), strict=True):
            column[streams] = values
        return _packed(*columns)

    def followed_by(self, more: "StreamCursors") -> "StreamCursors":
        return _packed(*map(np.concatenate, zip(self._columns(), more._columns(), strict=True)))

    def _columns(self) -> Iterator[NDArray[Any]]:
        columns: tuple[Array, ...] = self.message.previous, self.message.steps, self.message.returns
        return (np.frombuffer(column.data, column.dtype) for column in columns)


def _packed(*columns: NDArray[Any]) -> StreamCursors:
    return StreamCursors(messages.Cursors(*map(pack, columns)))
