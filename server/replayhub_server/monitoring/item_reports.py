"""What the dashboard is told about a buffer's items.

In JSON, a number that is not finite is null. Ids are strings, since JavaScript would round them.
"""

from typing import Literal

from msgspec import Struct

Order = Literal[
    "newest", "oldest", "priority", "lowest_priority", "most_sampled", "least_sampled", "random"
]


class Picture(Struct):
    """`count` images, one after another, in rows of pixels of 1 (grey) or 3 (RGB) bytes."""

    count: int
    height: int
    width: int
    channels: int
    data: bytes


class Cell(Struct):
    """One string or array. In a list of them, `index` says which."""

    index: list[int]
    text: str
    # Whether the text is only its start.
    cut: bool = False


class ItemValue(Struct):
    """One field of one item, written out."""

    # Such as "300 numbers".
    size: str
    cells: list[Cell]
    # Whether the cells hold all of it.
    whole: bool
    # A whole list as one text. Any other value is the text of its one cell.
    literal: str | None = None


class ItemField(Struct):
    """A picture, a value, or both. `note` says what was scaled or left out."""

    name: str
    path: list[str | int]
    dtype: str
    shape: list[int | None]
    value: ItemValue | None = None
    picture: Picture | None = None
    note: str | None = None
    # A late field that is not filled yet has neither.
    missing: bool = False


class EpisodePosition(Struct):
    """Where a step stands among those of its episode that can be reached without a gap."""

    index: int
    length: int
    # The id of the earliest of those, and whether the episode ends with the latest.
    first_id: str
    ended: bool
    # Counted from 1 at the episode's true start, if that is known.
    number: int | None


class Rollout(Struct):
    """`state` is that of the item's group, if it has one."""

    group: str | None
    version: str | None
    state: str


class ItemFacts(Struct):
    id: str
    priority: float
    times_sampled: int
    # In seconds. Null if it was stored before the buffer was loaded.
    age: float | None
    # Null for an item that stands alone.
    place: EpisodePosition | None
    # Null where `Info.rollouts` is.
    rollout: Rollout | None


class Item(ItemFacts):
    fields: list[ItemField]


class ListedItem(ItemFacts):
    # One field's name, and a small picture or the start of its value.
    field: str
    thumbnail: Picture | None = None
    preview: str | None = None


class ItemPage(Struct):
    items: list[ListedItem]
    # The first of them in full, if that was asked for. A queue may have lost it a moment later.
    first: Item | None
    # How many items come before these, and how many there are. The first is null at random.
    offset: int | None
    total: int
    # For `before` and `after`. Null where no items lie that way.
    previous: str | None
    next: str | None
    # As in `Info`, at the time of this page.
    inserted: int
    # Whether the buffer has more items on other servers.
    shard: bool


class FieldStats(Struct):
    """Over the finite values; for text, over its lengths in bytes. Null where there are none."""

    name: str
    dtype: str
    shape: list[int | None]
    # How many items were read, and how many values they hold.
    looked_at: int
    values: int = 0
    minimum: float | None = None
    mean: float | None = None
    maximum: float | None = None
    nan: int = 0
    infinite: int = 0


class FieldReport(Struct):
    fields: list[FieldStats]
    # How many items the buffer holds, and whether every value that they have was read.
    total: int
    complete: bool
