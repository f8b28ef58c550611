"""Lists a buffer in pages, one unbroken stretch of an episode after another, oldest first."""

import bisect

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.limits import check_count
from replayhub.protocol.marks import ALONE, END, RESUME, START, Marks

from ..change import ENDED
from ..contents import Contents
from ..episodes.index import Listing
from ..episodes.links import Links
from ..kernels import Ints, Mask

_MAX_ID = 2**63 - 1


def walk_page(contents: Contents, request: messages.Walk) -> messages.Walked:
    slots, links = contents.slots, contents.episodes.links
    limit = check_count(request.limit, "limit")
    after = check_count(request.last, "last", 0, _MAX_ID)
    listing = _listing(contents, request.newest)
    ids, newest = slots.ids, listing.newest

    resumed, heads = _rest(contents, listing, after)
    # Long episodes fill a page with few heads, and the others need not be measured.
    count = 16
    while True:
        starts = np.concatenate([resumed, heads[:count]])
        totals = np.minimum(links.remaining(starts).cumsum(), limit)
        if count >= len(heads) or totals[-1] == limit:
            break
        count = min(4 * count, limit)
    page = links.chains(starts, np.diff(totals, prepend=0))
    page = page[ids[page] <= newest]
    if len(page):
        resumed, heads = _rest(contents, listing, int(ids[page[-1]]))
    if not len(resumed) + len(heads):
        contents.episodes.listing = None
    return messages.Walked(pack(ids[page]), pack(marks_of(links, page)), newest, listing.size)


def in_episode_order(contents: Contents) -> Ints:
    """The slots of all items, in the order of the pages."""
    links, ids = contents.episodes.links, contents.slots.ids[: contents.slots.high_water]
    heads = np.flatnonzero((ids != 0) & _opens(links, slice(len(ids))))
    heads = heads[np.argsort(ids[heads], kind="stable")]
    return links.chains(heads, links.remaining(heads)) if links.in_streams else heads


def _rest(contents: Contents, listing: Listing, after: int) -> tuple[Ints, NDArray[np.int32]]:
    """The step that follows the id `after`, if any, and the heads that are still to come."""
    slots, links, resumed = contents.slots, contents.episodes.links, np.empty(0, np.int64)
    if after and (last := slots.find(np.array([after])))[0] >= 0:
        after = int(slots.ids[links.earliest(last)[0]])
        following = links.walk(last, 2)[:, 1]
        resumed = following[(following >= 0) & (slots.ids[following] <= listing.newest)]
    return resumed, listing.heads[bisect.bisect_right(listing.heads, after, key=slots.ids.item) :]


def _listing(contents: Contents, newest: int | None) -> Listing:
    """It takes a pass over all slots, so it is kept until the last page."""
    slots, episodes = contents.slots, contents.episodes
    removed, kept = contents.counters.inserted - slots.size, episodes.listing
    if kept is not None and (kept.newest, kept.removed) == (newest, removed):
        return kept
    ids, highest = slots.ids[: slots.high_water], slots.newest_id()
    newest = highest if newest is None else check_count(newest, "newest", 0, _MAX_ID)
    wanted = (ids != 0) & (ids <= newest)
    heads = np.flatnonzero(wanted & _opens(episodes.links, slice(slots.high_water)))
    by_age = heads.astype(np.int32)[np.argsort(ids[heads], kind="stable")]
    listing = Listing(newest, removed, int(np.count_nonzero(wanted)), by_age)
    # Under a higher bound, later items would belong to it.
    episodes.listing = listing if newest <= highest else None
    return listing


def _opens(links: Links, slots: Ints | slice) -> Mask:
    before = links.before[slots]
    return np.asarray((before == 0) | (links.flags[before - 1] & ENDED != 0))


def marks_of(links: Links, slots: Ints) -> Marks:
    flags = links.flags[slots]
    opening = np.where(flags == 0, ALONE, np.where(links.is_first(slots), START, RESUME))
    return np.asarray(opening * _opens(links, slots) | END * (flags & ENDED != 0), np.uint8)
