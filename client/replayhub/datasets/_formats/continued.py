"""A source that runs through many episodes, as a column for each of them."""

from collections.abc import Callable, Iterator

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from .._columns import Take

# Gives the rows from this one on, in pieces of any length.
Pieces = Callable[[int], Iterator[NDArrayAny]]


class Continued:
    """An episode's reader goes on where the last one stopped, so that nothing is decoded twice."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._idle: _Reader | None = None

    def open(self, start: int, stop: int) -> Take:
        reader: _Reader | None = None

        def take(count: int) -> NDArrayAny:
            nonlocal reader
            if reader is None:
                reader, self._idle = self._idle, None
                if reader is None or reader.row != start:
                    reader = _Reader(self._pieces(start), start)
            rows = reader.take(count)
            if reader.row == stop and count:
                self._idle = reader
            return rows

        return take

    def close(self) -> None:
        self._idle = None


class _Reader:
    def __init__(self, pieces: Iterator[NDArrayAny], row: int) -> None:
        self._pieces, self.row = pieces, row
        self._rest = self._next()

    def _next(self) -> NDArrayAny:
        if (piece := next(self._pieces, None)) is None:
            raise EOFError("its rows end early")
        return piece

    def take(self, count: int) -> NDArrayAny:
        self.row += count
        parts = [self._rest[:count]]
        while count > len(self._rest):
            count -= len(self._rest)
            self._rest = self._next()
            parts.append(self._rest[:count])
        self._rest = self._rest[count:]
        return np.concatenate(parts)
