"""A buffer's links, the starts of its windows, and its recent episodes."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol.limits import RECENT_EPISODES
from replayhub.protocol.mass import MassRule

from ..change import Change, EpisodeSummary
from ..index.population import in_chunks
from ..index.slots import Slots
from ..kernels import Ints, by_address
from . import links, windows
from .links import Links
from .windows import WHOLE_EPISODES, Window, WindowStarts

# Window shapes that are kept current. A new one replaces the least recently used.
MAX_WINDOWS = 4
_STREAM_BYTES = links.BYTES_PER_SLOT + windows.WHOLE_BYTES_PER_SLOT
BYTES_PER_SLOT = _STREAM_BYTES + MAX_WINDOWS * windows.BYTES_PER_SLOT


class Listing(NamedTuple):
    """What the pages of one walk share. It holds until an item leaves the buffer."""

    newest: int
    # How many items had left the buffer.
    removed: int
    # How many items have an id up to `newest`.
    size: int
    # The slots of those that no step of their episode comes before, oldest first.
    heads: NDArray[np.int32]


class Episodes:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.links = Links(slots.capacity)
        self.whole = WindowStarts(WHOLE_EPISODES, slots, self.links)
        self._windows: dict[Window, WindowStarts] = {}
        self.recent: deque[EpisodeSummary] = deque(maxlen=RECENT_EPISODES)
        self.listing: Listing | None = None

    @property
    def bytes_per_slot(self) -> int:
        streams = _STREAM_BYTES if self.links.in_streams else 0
        return streams + len(self._windows) * windows.BYTES_PER_SLOT

    @property
    def window_steps(self) -> int:
        """How far a change of one step can spread, in all the window shapes together."""
        return sum(window.length for window in self._windows) if self._windows else 0

    def kept_starts(self, window: Window) -> WindowStarts | None:
        """None if `window_starts` would first have to look at every slot."""
        return self.whole if window == WHOLE_EPISODES else self._windows.get(window)

    def window_starts(self, window: Window) -> WindowStarts:
        if window == WHOLE_EPISODES:
            return self.whole
        starts = self._windows.pop(window, None)
        if starts is None:
            if len(self._windows) == MAX_WINDOWS:
                del self._windows[next(iter(self._windows))]
            starts = WindowStarts(window, self._slots, self.links)
        self._windows[window] = starts
        return starts

    def forget_windows(self) -> None:
        """Frees memory for a large change. They are worked out again when they are asked for."""
        self._windows = {}

    def apply(self, change: Change) -> None:
        """After the slots have applied it."""
        self.recent.extend(change.finished)
        in_streams = self.links.in_streams or change.positions is not None
        if not (in_streams or self._windows):
            return
        dirty = self._relink(change)
        current = (self.whole, *self._windows.values()) if in_streams else self._windows.values()
        for starts in current:
            if dirty is not None:
                starts.update(dirty, self._slots.high_water)
            if change.priorities is not None:
                starts.refresh_priorities(change.slots, same_items=change.ids is None)

    def _relink(self, change: Change) -> Ints | None:
        dirty = []
        if change.ended is not None:
            self.links.end(change.ended)
            dirty.append(change.ended)
        if change.ids is not None and change.positions is not None:
            dirty.append(self.links.replace(change.slots, change.positions, self._slots.find))
        elif change.ids is not None:
            dirty += [self.links.detach(change.slots), change.slots]
        if change.removed is not None:
            removed = by_address(change.removed)
            dirty += [self.links.detach(removed), removed]
        return np.concatenate(dirty) if dirty else None

    def finish_loading(self) -> None:
        """A snapshot's blocks come in any order, so a step may have come before its previous."""
        slots, links = self._slots, self.links
        slots.find_holes()
        if not links.in_streams:
            return
        chunks = in_chunks(slots.high_water)
        continued = np.concatenate(
            [links.attach(chunk[links.before[chunk] == 0], slots.find) for chunk in chunks]
        )
        if len(continued):
            links.complete_skips(slots.high_water)
            self.whole.update(links.earliest(continued), slots.high_water)

    def set_mass_rule(self, rule: MassRule) -> None:
        for starts in (self.whole, *self._windows.values()):
            starts.set_mass_rule(rule)
