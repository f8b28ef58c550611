"""What the dashboard is told about a buffer's items.

In JSON, a number that is not finite is null. Ids are strings, since JavaScript would round them.
"""

from typing import Literal

from msgspec import Struct

Order = Literal["newest", "random", "priority"]


class Picture(Struct):
    """`count` images, one after another, in rows of pixels of 1 (grey) or 3 (RGB) bytes."""

    count: int
    height: int
    width: int
    channels: int
    data: bytes


class FieldPreview(Struct):
    """One field of one item: a picture, or else text. `note` says what was scaled or left out."""

    name: str
    dtype: str
    shape: list[int | None]
    text: str | None = None
    picture: Picture | None = None
    note: str | None = None
    # A late field that is not filled yet has neither picture nor text.
    missing: bool = False


class EpisodePosition(Struct):
    """Where a step stands among those of its episode that can be reached without a gap."""

    index: int
    length: int
    whole: bool
    # The episode may be too long to follow to its ends. The above are then of the steps nearby.
    clipped: bool
    # Counted from 1 at the episode's true start, if that is known.
    number: int | None


class Item(Struct):
    id: str
    priority: float
    times_sampled: int
    # In seconds. Null if it was stored before this server started.
    age: float | None
    # Null for an item that stands alone.
    place: EpisodePosition | None
    fields: list[FieldPreview]


class Items(Struct):
    items: list[Item]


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
