"""What the server knows of an item beside its fields: its episode, and its state as a rollout."""

import numpy as np

from ..core.change import ENDED
from ..core.contents import Contents
from ..core.episodes.links import Links
from ..core.episodes.skips import ALL_THE_WAY, BACK, FORWARD, travel_each
from ..core.kernels import Ints
from ..core.rollouts import tracker as states
from ..core.rollouts.keys import shown_keys
from . import values
from .field_reader import FieldReader
from .item_reports import EpisodePosition, Rollout

_GROUP_CHARACTERS = 120
_STATES = {
    states.OPEN: "its group lacks members",
    states.UNSCORED: "waits for a late field",
    states.READY: "ready",
    states.LEASED: "leased",
    states.IN_STEP: "held in a step",
    **dict.fromkeys(states.DROP_REASONS, "about to be dropped"),
}


def walk(links: Links, slot: Ints, move: int) -> tuple[Ints, int]:
    """The slot so many steps on or back in its episode, or the nearest, and how far that is."""
    reached, steps = slot.copy(), np.array([min(abs(move), ALL_THE_WAY)])
    pointers, direction = (links.after, FORWARD) if move > 0 else (links.before, BACK)
    travel_each(pointers, links.flags, links.skips, direction, reached, steps)
    return reached, int(steps[0])


def place(contents: Contents, slot: Ints) -> EpisodePosition | None:
    links = contents.episodes.links
    if not links.flags[slot[0]]:
        return None
    first, earlier = walk(links, slot, -ALL_THE_WAY)
    last, later = walk(links, slot, ALL_THE_WAY)
    return EpisodePosition(
        index=earlier,
        length=earlier + 1 + later,
        first_id=str(contents.slots.ids[first[0]]),
        ended=bool(links.flags[last[0]] & ENDED),
        number=int(links.numbers[slot[0]]) or None,
    )


def rollout(contents: Contents, reader: FieldReader, slot: Ints) -> Rollout | None:
    if (tracker := contents.tracker) is None:
        return None
    key, path, group, version = tracker.fields.key, tracker.fields.version, None, None
    if key is not None:
        group = str(shown_keys(contents.columns, key, slot)[0])
        group = group[:_GROUP_CHARACTERS] + ("…" if group[_GROUP_CHARACTERS:] else "")
    if path is not None and len(reader.filled(path, slot)):
        version = values.preview(reader.read(path, slot)).strip("[]")
    state = _STATES[tracker.states[tracker.groups.first_of(slot)[0]]]
    unleased = sum(bool(unfilled.members[slot[0]]) for unfilled in tracker.unfilled)
    if int(tracker.missing[slot[0]]).bit_count() > unleased:
        state = "leased, to fill a late field"
    return Rollout(group, version, state)
