"""Random numbers whose whole state is a position, so that saving it is saving an integer."""

import numpy as np

from ..kernels import Floats, Ints, kernel

SAMPLING, EVICTION, EPOCHS, EVICTION_BY_SIZE = range(4)


class RandomSequence:
    """One of a seed's independent, endless sequences of numbers in [0, 1)."""

    def __init__(self, seed: int, purpose: int) -> None:
        self._seed = np.random.SeedSequence([purpose, seed])
        self._seek(0)

    def read(self, position: int, count: int) -> Floats:
        if position != self._position:
            self._seek(position)
        self._position += count
        return self._generator.random(count)

    def _seek(self, position: int) -> None:
        bits = np.random.PCG64(self._seed)
        bits.advance(position)
        self._generator = np.random.Generator(bits)
        self._position = position


@kernel("void(i8[::1], f8[::1])")
def shuffle(values: Ints, fractions: Floats) -> None:
    for i in range(len(values) - 1, 0, -1):
        other = int(fractions[i] * (i + 1))
        values[i], values[other] = values[other], values[i]
