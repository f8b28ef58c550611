"""Refuses what would make one group larger than `max_bytes`.

Such a group could never be completed in a buffer that blocks, and in one that evicts it would push
out every other, and then itself. Frames are not counted, since they may compress to very little.
"""

import numpy as np

from replayhub.protocol.errors import InvalidRequestError

from ..change import Blobs
from ..contents import Contents
from ..kernels import Ints
from ..rollouts.groups import Groups
from ..storage.layout import FieldArrays
from .new_items import NewItems


def check_new_members(contents: Contents, new: NewItems) -> None:
    assert contents.tracker is not None
    groups, layout, keys = contents.tracker.groups, new.layout, new.keys or []
    assert isinstance(groups, Groups)
    # The members and the bytes of each key's latest group.
    latest = {}
    for key in groups.open.keys() & keys:
        members = groups.members(np.array([groups.open[key].first]))
        latest[key] = len(members), int(_stored_sizes(contents, members).sum())
    sizes = layout.plain_bytes + layout.variable_bytes(new.rows, new.blobs, new.count)
    for key, size in zip(keys, sizes.tolist(), strict=True):
        count, total = latest.pop(key, (0, 0))
        _check(contents, total + size)
        if count + 1 < groups.size:
            latest[key] = count + 1, total + size


def check_updated_members(contents: Contents, slots: Ints, rows: FieldArrays, blobs: Blobs) -> None:
    """`slots` are distinct."""
    tracker, columns = contents.tracker, contents.columns
    assert tracker is not None
    if not (paths := [path for path in columns.layout.unshared if path in rows]):
        return
    growth = columns.layout.variable_bytes(rows, blobs, len(slots))
    growth = growth - columns.arena.sizes(columns.handles(slots, paths)).sum(axis=1)
    members = tracker.whole_groups(slots)
    _, group_of = np.unique(tracker.groups.first_of(np.append(members, slots)), return_inverse=True)
    totals = np.bincount(group_of, np.append(_stored_sizes(contents, members), growth))
    _check(contents, int(totals.max()))


def _stored_sizes(contents: Contents, slots: Ints) -> Ints:
    columns = contents.columns
    sizes = columns.arena.sizes(columns.handles(slots, columns.layout.unshared)).sum(axis=1)
    return np.asarray(sizes + columns.layout.plain_bytes)


def _check(contents: Contents, size: int) -> None:
    if (most := contents.config.max_bytes) and size > most:
        raise InvalidRequestError(
            f"a group of {size:,} bytes or more can never fit buffer {contents.name!r}, "
            f"whose max_bytes is {most:,}"
        )
