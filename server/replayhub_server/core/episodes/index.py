"""A buffer's links, the views over them, and its record of recent episodes."""

from collections import deque

import numpy as np

from replayhub.protocol.limits import RECENT_EPISODES
from replayhub.protocol.mass import MassRule

from ..change import Change, Finished
from ..index.population import in_pieces
from ..index.slots import Slots
from ..kernels import Ints
from . import links, views
from .links import Links
from .views import WHOLE_EPISODES, View, Window

# Window shapes that are kept current. The one used longest ago makes way for another.
MAX_WINDOWS = 4
BYTES_PER_SLOT = links.BYTES_PER_SLOT + (MAX_WINDOWS + 1) * views.BYTES_PER_SLOT


def _outside(slots: Ints, others: Ints | slice) -> Ints:
    """Leaves out those that are among `others`, where that is quickly told."""
    if not isinstance(others, slice):
        return slots
    return slots.compress((slots < others.start) | (slots >= others.stop))


class Episodes:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.links = Links(slots.capacity)
        self.whole = View(WHOLE_EPISODES, slots, self.links)
        self._windows: dict[Window, View] = {}
        self.recent: deque[Finished] = deque(maxlen=RECENT_EPISODES)

    @property
    def bytes_per_slot(self) -> int:
        streams = links.BYTES_PER_SLOT + views.BYTES_PER_SLOT if self.links.in_streams else 0
        return streams + len(self._windows) * views.BYTES_PER_SLOT

    def view(self, window: Window) -> View:
        if window == WHOLE_EPISODES:
            return self.whole
        view = self._windows.pop(window, None)
        if view is None:
            if len(self._windows) == MAX_WINDOWS:
                del self._windows[next(iter(self._windows))]
            view = View(window, self._slots, self.links)
        self._windows[window] = view
        return view

    def apply(self, change: Change) -> None:
        """After the slots have applied it."""
        self.recent.extend(change.finished)
        in_streams = self.links.in_streams or change.places is not None
        if not (in_streams or self._windows):
            return
        dirty = self._relink(change)
        for view in (self.whole, *self._windows.values()) if in_streams else self._windows.values():
            if dirty is not None:
                view.mend(dirty, self._slots.reach)
            if change.priorities is not None:
                view.reweigh(change.slots, same_items=change.ids is None)

    def _relink(self, change: Change) -> Ints | None:
        dirty = []
        if change.ended is not None:
            self.links.end(change.ended)
            dirty.append(change.ended)
        if change.ids is not None:
            dirty.append(self.links.detach(change.slots))
            if change.places is not None:
                self.links.place(change.where, change.places)
                continued = self.links.attach(change.slots, self._slots.find)
                dirty.append(_outside(continued, change.where))
            dirty.append(change.slots)
        if change.removed is not None:
            dirty += [self.links.detach(change.removed), change.removed]
        return np.concatenate(dirty) if dirty else None

    def finish_loading(self) -> None:
        """A snapshot's blocks come in any order, so a step may have come before its previous."""
        if self.links.in_streams:
            for piece in in_pieces(self._slots.reach):
                unlinked = piece[self.links.before[piece] == 0]
                self.whole.mend(self.links.attach(unlinked, self._slots.find), self._slots.reach)

    def remeasure(self, rule: MassRule) -> None:
        for view in (self.whole, *self._windows.values()):
            view.remeasure(rule)
