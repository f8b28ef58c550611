"""Lists a buffer in pages, one unbroken stretch of an episode after another, oldest first."""

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.limits import check_count
from replayhub.protocol.marks import ALONE, END, RESUME, START, Marks

from ..change import ENDED
from ..contents import Contents
from ..episodes.links import Links
from ..kernels import Ints, Mask

_MAX_ID = 2**63 - 1


def walk_page(contents: Contents, request: messages.Walk) -> messages.Walked:
    slots, links = contents.slots, contents.episodes.links
    limit = check_count(request.limit, "limit")
    after = check_count(request.last, "last", 0, _MAX_ID)
    newest = slots.newest_id() if request.newest is None else request.newest
    ids = slots.ids[: slots.high_water]
    wanted = (ids != 0) & (ids <= check_count(newest, "newest", 0, _MAX_ID))

    resumed = np.empty(0, np.int64)
    if after and (last := slots.find(np.array([after])))[0] >= 0:
        after = int(ids[links.earliest(last)[0]])
        following = links.walk(last, 2)[:, 1]
        resumed = following[following >= 0]
    heads = np.flatnonzero(wanted & (ids > after) & _opens(links, slice(slots.high_water)))
    heads = heads[np.argsort(ids[heads], kind="stable")[:limit]]
    starts = np.concatenate([resumed[wanted[resumed]], heads])
    totals = np.minimum(links.remaining(starts).cumsum(), limit)
    page = links.chains(starts, np.diff(totals, prepend=0))
    page = page[wanted[page]]
    size = int(np.count_nonzero(wanted))
    return messages.Walked(pack(ids[page]), pack(_marks(links, page)), newest, size)


def _opens(links: Links, slots: Ints | slice) -> Mask:
    before = links.before[slots]
    return np.asarray((before == 0) | (links.flags[before - 1] & ENDED != 0))


def _marks(links: Links, slots: Ints) -> Marks:
    flags = links.flags[slots]
    opening = np.where(flags == 0, ALONE, np.where(links.is_first(slots), START, RESUME))
    return np.asarray(opening * _opens(links, slots) | END * (flags & ENDED != 0), np.uint8)
