"""What an instant notes of each item at its start, as records of a fixed size."""

from collections.abc import Sequence

import numpy as np

from replayhub.protocol import copying
from replayhub.protocol.data.arrays import Array, pack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.data.tree import Path
from replayhub.protocol.limits import SERIAL_MASK
from replayhub.protocol.marks import ALONE, OPENS

from ..contents import Contents
from ..kernels import Ints
from ..sampling.walk import marks_of
from ..system_columns import SYSTEM_COLUMNS

ENTRY = np.dtype(
    [
        ("ids", "int64"),
        ("priorities", "float64"),
        ("previous", "int64"),
        ("numbers", "int32"),
        ("lengths", "int32"),
        ("missing", "uint32"),
        ("flags", "uint8"),
        ("marks", "uint8"),
        ("continued", "bool"),
        ("system", [(name, column.dtype) for name, column in SYSTEM_COLUMNS.items()]),
    ]
)


def read_entries(contents: Contents, at: Ints) -> NDArrayAny:
    slots, links, entries = contents.slots, contents.episodes.links, np.zeros(len(at), ENTRY)
    entries["ids"], entries["priorities"] = slots.ids[at] & SERIAL_MASK, slots.priorities[at]
    for name, column in slots.system.items():
        entries["system"][name] = column[at]
    if contents.tracker:
        entries["missing"] = contents.tracker.missing[at]
    if (positions := links.positions(at)) is None:
        entries["marks"], entries["lengths"] = ALONE, 1
    else:
        entries["marks"] = marks = marks_of(links, at)
        opens = marks & OPENS != 0
        entries["lengths"][opens] = links.remaining(at[opens])
        entries["previous"] = (positions.previous_ids & SERIAL_MASK) * (links.before[at] != 0)
        entries["numbers"], entries["flags"] = positions.numbers, positions.flags
        entries["continued"] = links.after[at] != 0
    return entries


def page_of(entries: NDArrayAny, late: Sequence[Path], parts: list[copying.Part]) -> copying.Page:
    def packed(*names: str) -> list[Array]:
        return [pack(entries[name].copy()) for name in names]

    ids, priorities, previous, numbers, flags = packed(
        "ids", "priorities", "previous", "numbers", "flags"
    )
    system = {name: pack(entries["system"][name].copy()) for name in SYSTEM_COLUMNS}
    missing = pack_tree({path: entries["missing"] & 1 << n != 0 for n, path in enumerate(late)})
    own = copying.Entries(ids, priorities, previous, numbers, flags, system, missing)
    marks, continued, lengths = packed("marks", "continued", "lengths")
    return copying.Page(own, marks, continued, lengths, parts)
