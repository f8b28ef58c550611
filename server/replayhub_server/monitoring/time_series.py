"""Rows of numbers over time, in bounded memory."""

import struct
from collections import deque

import numpy as np

from ..core.kernels import Floats
from .reports import Span

POINTS = 600


class TimeSeries:
    """The latest rows, and evenly spaced rows of the whole run. They are packed, to stay small."""

    def __init__(self, columns: int) -> None:
        self._format = struct.Struct(f"{columns}d")
        self._columns = columns
        self._recent: deque[bytes] = deque(maxlen=POINTS)
        self._run: list[bytes] = []
        self._count, self._stride = 0, 1

    def append(self, *row: float) -> None:
        self._recent.append(self._format.pack(*row))
        if self._count % self._stride == 0:
            self._run.append(self._recent[-1])
            if len(self._run) > POINTS:
                self._run, self._stride = self._run[::2], 2 * self._stride
        self._count += 1

    def last(self) -> tuple[float, ...]:
        return self._format.unpack(self._recent[-1])

    def columns(self, span: Span) -> Floats:
        rows = list(self._recent if span == "recent" else self._run)
        if rows and rows[-1] is not self._recent[-1]:
            rows.append(self._recent[-1])
        return np.frombuffer(b"".join(rows), np.float64).reshape(-1, self._columns).T
