"""Pages of items in an order. A page begins at a cursor, so a deep one costs no more."""

from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.errors import InvalidRequestError, show

from ..core.index.slots import Slots
from ..core.kernels import Ints
from ..core.system_columns import TIMES_SAMPLED
from .item_reports import Order
from .selection import Cursor, at_random, in_order

# As `before`, it asks for the last page.
END = "end"
# Each order's column, and whether it descends. Ids only increase, so they stand for age.
_ORDERS: dict[Order, tuple[str | None, bool]] = {
    "newest": (None, True),
    "oldest": (None, False),
    "priority": ("priorities", True),
    "lowest_priority": ("priorities", False),
    "most_sampled": (TIMES_SAMPLED, True),
    "least_sampled": (TIMES_SAMPLED, False),
}


class PageRequest(NamedTuple):
    order: Order
    length: int
    after: str | None = None
    before: str | None = None


class Chosen(NamedTuple):
    """The last three are those of `item_reports.ItemPage`."""

    slots: Ints
    offset: int | None = None
    previous: str | None = None
    next: str | None = None


def choose(slots: Slots, request: PageRequest) -> Chosen:
    """If no items are left beyond the cursor, it gives the nearest page that there is."""
    order, count, after, before = request
    if after is not None and before is not None:
        raise InvalidRequestError("a page is after one place or before one, but both are given")
    if order == "random":
        # Numbers of its own, so that it changes no seeded draw.
        return Chosen(at_random(slots, count, np.random.default_rng()))
    name, descending = _ORDERS[order]
    column = slots.column(name) if name else slots.ids
    # Floats that are not negative have the order of their bits.
    keys, backwards = column.view(np.int64), before is not None
    place = before if backwards else after
    cursor = None if place is None or before == END else _parse(place, column)
    page, beyond = in_order(slots, keys, count, descending=descending != backwards, after=cursor)
    if not beyond:
        backwards = not backwards
        page, beyond = in_order(slots, keys, count, descending=descending != backwards, after=None)
    page, offset = (page[::-1], beyond - len(page)) if backwards else (page, slots.size - beyond)

    def place_of(slot: int) -> str:
        return f"{abs(column[slot].item())}_{slots.ids[slot]}" if name else str(slots.ids[slot])

    previous = place_of(page[0]) if offset else None
    following = place_of(page[-1]) if offset + len(page) < slots.size else None
    return Chosen(np.ascontiguousarray(page), offset, previous, following)


def _parse(place: str, column: NDArrayAny) -> Cursor:
    """A value of the column and an id, joined by `_`. By age, the id is both."""
    value, _, item_id = place.partition("_")
    try:
        key = column.dtype.type(value)
        cursor = Cursor(int(key.view(np.int64)), int(np.int64(item_id or value)))
        if min(cursor) >= 0 and np.isfinite(key):
            return cursor
    except (ValueError, OverflowError):
        pass
    raise InvalidRequestError(f"the page {show(place)} is no place in this order of the items")
