"""Finds agents whose end flags turn false again within an episode."""

import numpy as np

from replayhub.protocol.data.agents import agents_ended
from replayhub.protocol.problems import Problem

from ..core.change import ENDED
from ..core.contents import Contents
from ..core.kernels import Ints

# One check reads about this many values of each flag, on each side of the links.
_MOST_VALUES = 4096


class AgentFlagCheck:
    """Each check looks at the next few slots, until it has seen all since the last store."""

    def __init__(self) -> None:
        self._next, self._unseen, self._inserted = 0, 0, -1
        self._problem: Problem | None = None
        self._example = np.zeros(2, np.int64)

    def current(self, contents: Contents) -> Problem | None:
        """A problem ends when its example is gone. A later check finds any that are left."""
        if self._problem and (contents.slots.find(self._example) < 0).any():
            self._problem, self._inserted = None, -1
        return self._problem

    def check(self, contents: Contents) -> Problem | None:
        if not contents.roles.agent_flags or self.current(contents):
            return self._problem
        used = contents.slots.high_water
        if contents.counters.inserted != self._inserted:
            self._inserted, self._unseen = contents.counters.inserted, used
        if count := min(self._unseen, used, _MOST_VALUES // contents.roles.agents + 1):
            self._search(contents, (self._next + np.arange(count)) % used)
            self._next, self._unseen = (self._next + count) % used, self._unseen - count
        return self._problem

    def _search(self, contents: Contents, slots: Ints) -> None:
        links = contents.episodes.links
        slots = slots[(links.after[slots] != 0) & (links.flags[slots] & ENDED == 0)]
        if not len(slots):
            return
        pairs = np.stack([slots, links.after[slots] - 1], axis=1)
        flags = (contents.columns.take(path, pairs) for path in contents.roles.agent_flags)
        ended = agents_ended(flags, 2)
        if len(found := np.argwhere(ended[:, 0] & ~ended[:, 1])):
            link, agent = found[0]
            self._example = contents.slots.ids[pairs[link]]
            self._problem = Problem(
                "agent-flags",
                f"buffer {contents.name!r} has an agent whose end flag turns false again within "
                f"an episode (see agent {agent} at the ids {self._example[0]} and "
                f"{self._example[1]}). An episode ends only at a step that has a true flag for "
                "every agent, so episodes may run together; keep an agent's flag true from its "
                "last step on, or give each agent its own stream with writer(num_envs=...)",
            )
