"""The bodies of the calls that read one instant of a buffer, and that build a copy out of sight."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from .data.arrays import Array, FieldSpec, FieldSpecs, Tree
from .limits import MAX_LATE_FIELDS
from .messages import AddField, Request, Serial

# The server ends an instant or a draft that no call has named for this long.
IDLE_SECONDS = 300
PAGE_BYTES = 4 << 20

# The client makes it up, so that it can repeat a call whose reply was lost.
Key = Annotated[str, Meta(pattern=r"^[0-9a-f]{1,32}$", max_length=32)]


class Keyed(Request):
    """`key` names an instant or a draft."""

    key: Key


class OpenInstant(Keyed):
    """The items come oldest first, or with `by_episode` in the order of `walk`.

    A page has about `page_bytes` of values before compression, or fewer.
    """

    by_episode: bool = False
    page_bytes: Annotated[int, Meta(ge=1 << 10, le=PAGE_BYTES)] = PAGE_BYTES


class Instant(Struct):
    """`seen` counts the items that a reservoir has chosen among, and is `size` in other buffers."""

    size: int
    pages: int
    seen: int
    config: dict[str, Any]
    schema: list[FieldSpec] | None
    added: tuple[AddField, ...] = ()


class ReadInstant(Keyed):
    """Pages count from 0. Reading one gives up those before it."""

    page: Annotated[int, Meta(ge=0)]


class Entries(Request):
    """What a buffer has for each row, beside its fields.

    `ids` and `previous` (int64) are the row's serial, and that of the step before it or else 0.
    `numbers` (int32) counts from 1 within the episode, and is 0 where its start is unknown. `flags`
    (uint8) is 1 for a step, 3 for one that ends its episode, and 0 for an item that stands alone.
    `system` has columns such as `times_sampled`, and `missing` a bool for each late field.
    """

    ids: Array
    priorities: Array
    previous: Array
    numbers: Array
    flags: Array
    system: Annotated[dict[str, Array], Meta(max_length=64)]
    missing: Tree


class Part(Struct):
    """The fields of some of a page's rows, whose numbers are `rows` (int64)."""

    rows: Array
    items: Tree


class Page(Struct):
    """Each row is in one of the `parts`. Frames come as with `coded_frames="patches"`.

    `marks` (uint8) are those of `walk`. `continued` (bool) says whether a step follows. Where
    `marks` opens a stretch of an episode, `lengths` (int32) has its length, and elsewhere 0.
    """

    entries: Entries
    marks: Array
    continued: Array
    lengths: Array
    parts: list[Part]


class OpenDraft(Keyed):
    """`options` is the JSON of a buffer's options. `size` counts the items of the whole copy.

    `added` has the defaults of the last fields of `schema`, which stores may then leave out.
    """

    options: Annotated[str, Meta(max_length=1 << 18)]
    size: Annotated[int, Meta(ge=0)]
    schema: FieldSpecs | None = None
    added: Annotated[tuple[AddField, ...], Meta(max_length=MAX_LATE_FIELDS)] = ()


class Draft(Struct):
    """Its items must have rising serials, from `first_serial` on. `capacity` is this shard's."""

    first_serial: int
    capacity: int


class FillDraft(Keyed):
    """`offset` is the number of rows that the draft was given before these."""

    offset: Annotated[int, Meta(ge=0)]
    items: Tree
    entries: Entries


class SealDraft(Keyed):
    """`rows` is the number that it was given, and `seen` that of the instant."""

    rows: Annotated[int, Meta(ge=0)]
    seen: Serial = 0
