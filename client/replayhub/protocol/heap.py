"""Keeps one batch's memory for the next.

glibc gives free memory back to the system once it is twice the largest block that the process has
freed, of those under 32 MiB. A batch is several blocks, so each batch would fault its pages in
anew, which halves the rate. Freeing one larger block ends that, and as it is never written, it
costs nothing. Unlike mallopt, this leaves a user's own settings in force.
"""

import functools

import numpy as np

from .interrupts import unless_interrupt

_MOST_BYTES = 31 << 20


def expect_churn(size: int) -> None:
    """Blocks of this size are going to come and go."""
    _free_once(min(4 << size.bit_length(), _MOST_BYTES))


@functools.cache
def _free_once(size: int) -> None:
    try:
        np.empty(size, np.uint8)
    except unless_interrupt(MemoryError):
        return
