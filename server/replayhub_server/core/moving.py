"""Copies a buffer's index into an empty one of another capacity.

The items in the rising `slots` go to the first slots, in that order.
"""

from collections.abc import Iterator

import numpy as np

from .change import Change, Counters
from .episodes.index import Episodes
from .episodes.links import Links
from .index.slots import Slots
from .kernels import Ints, pieces


def _moves(slots: Ints) -> Iterator[tuple[Ints, Ints]]:
    for piece in pieces(len(slots)):
        yield (old := slots[piece]), np.arange(piece.start, piece.start + len(old))


def copy_items(source: Slots, slots: Ints, target: Slots) -> None:
    for old, new in _moves(slots):
        system = {name: column[old] for name, column in source.system.items()}
        target.apply(Change(Counters(), new, source.ids[old], source.priorities[old], system))


def copy_links(source: Links, slots: Ints, items: Slots, target: Episodes) -> None:
    """Once the `items` of `target` are copied."""
    for old, new in _moves(slots):
        target.apply(Change(Counters(), new, items.ids[new], positions=source.positions(old)))
    target.finish_loading()
