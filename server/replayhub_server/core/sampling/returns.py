"""N-step returns, and the discounts that go with them."""

from collections.abc import Iterable

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.agents import agents_ended, by_agent
from replayhub.protocol.data.arrays import Leaf, pack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.data.tree import Path

from ..change import ENDED
from ..episodes.links import Links
from ..episodes.roles import Roles
from ..kernels import Floats, Ints, Mask, kernel
from ..storage.columns import Columns
from .queries import Query


@kernel("void(i8[:, ::1], f8[:, ::1], f8, f8[::1], i8[::1], f8[::1])")
def _discount(
    steps: Ints, rewards: Floats, gamma: float, sums: Floats, last: Ints, factors: Floats
) -> None:
    """For each row of steps: its discounted reward, its last step, and gamma ** its length."""
    for row in range(len(steps)):
        total, factor, last[row] = 0.0, 1.0, -1
        for column in range(steps.shape[1]):
            if steps[row, column] < 0:
                break
            total += factor * rewards[row, column]
            factor *= gamma
            last[row] = steps[row, column]
        sums[row], factors[row] = total, factor if last[row] >= 0 else 0.0


class Returns:
    """For steps of the shape `lead`. `fill` writes the values of `reward` and `discounts`."""

    def __init__(self, query: Query, columns: Columns, links: Links, lead: Shape) -> None:
        assert query.request.gamma is not None
        self._gamma, self._n_step = query.request.gamma, query.request.n_step or 1
        self._columns, self._links, self._roles = columns, links, columns.layout.roles
        self._discounts = np.empty(lead, np.float32)
        # With the sums, the last steps and the reward, it holds at most this much.
        self.discounts, self.nbytes = pack(self._discounts), 36 * self._discounts.size
        self._factors = np.empty(self._discounts.size)
        # None where the stored reward is the return.
        self.reward: Leaf | None = None
        if self._n_step == 1:
            return
        path = self._roles.reward
        assert path is not None, "the query was checked"
        self._sums, self._last = np.empty(len(self._factors)), np.empty(lead, np.int64)
        sums = self._sums.reshape(lead)
        self._sent_sums = sums[:, 0] if path in query.first_only else sums
        field = columns.layout.columns[path]
        # A sum fits neither an integer nor, closely enough, a 16-bit float.
        self._summed = np.empty(self._sent_sums.shape, "f8" if field.dtype == "float64" else "f4")
        self.reward = pack_leaf(path, self._summed.reshape(self._summed.shape + field.shape))

    def fill(self, steps: Ints) -> Ints:
        """Returns the last step of each return."""
        if self.reward is None:
            last = steps
            np.multiply(steps.reshape(-1) >= 0, self._gamma, out=self._factors)
        else:
            last = self._sum(steps, self.reward)
        if self._roles.terminated is not None:
            self._factors[self._columns.take(self._roles.terminated, last).astype(bool).ravel()] = 0
        self._discounts.ravel()[:] = self._factors
        return last

    @np.errstate(invalid="ignore", over="ignore")
    def _sum(self, steps: Ints, reward: Leaf) -> Ints:
        ahead = self._links.walk(steps.ravel(), self._n_step)
        rewards = self._columns.take(reward.path, ahead).astype(np.float64).reshape(ahead.shape)
        _discount(ahead, rewards, self._gamma, self._sums, self._last.ravel(), self._factors)
        self._summed[...] = self._sent_sums
        return self._last


class AgentReturns:
    """Like `Returns`, where the reward or an end flag has an axis of agents.

    A row has one next state for all agents. So it stops where an agent that has its own reward is
    truncated: that agent must bootstrap there, and the others can bootstrap anywhere.
    """

    def __init__(self, query: Query, columns: Columns, links: Links, lead: Shape) -> None:
        assert query.request.gamma is not None
        self._gamma, self._n_step = query.request.gamma, query.request.n_step or 1
        self._columns, self._links, self._lead = columns, links, lead
        self._roles = roles = columns.layout.roles
        # Agents that share their reward have one return, which goes on while any of them does.
        self._apart = bool(roles.agent_flags and (roles.reward_axis or roles.reward is None))
        self._discounts = np.empty((*lead, roles.agents) if self._apart else lead, np.float32)
        self.discounts, self.nbytes = pack(self._discounts), self._discounts.nbytes
        self.reward: Leaf | None = None
        if self._n_step == 1:
            return
        path = roles.reward
        assert path is not None, "the query was checked"
        field, self._first_only = columns.layout.columns[path], path in query.first_only
        shape = (lead[:1] if self._first_only else lead) + field.shape
        self._summed = np.empty(shape, "f8" if field.dtype == "float64" else "f4")
        self.reward = pack_leaf(path, self._summed)
        self.nbytes += self._summed.nbytes

    @np.errstate(invalid="ignore", over="ignore")
    def fill(self, steps: Ints) -> Ints:
        """Returns the last step of each return."""
        # The axes below are the row, the step of its return, and the agent.
        starts, roles = steps.ravel(), self._roles
        ahead = self._links.walk(starts, self._n_step)
        ended, terminated = self._any(roles.flags, ahead), self._any([roles.terminated], ahead)
        gone = (ended[:, 0] & self._ended_before(starts))[:, None]
        # Whether the step is not past the agent's own end.
        counts = np.ones_like(ended)
        counts[:, 1:] = ~np.logical_or.accumulate(ended[:, :-1], axis=1)
        counts &= (ahead >= 0)[..., None]
        if self._apart:
            truncation = np.asarray((counts & ended & ~terminated & ~gone).any(axis=2))
            counts[:, 1:] &= ~np.logical_or.accumulate(truncation[:, :-1], axis=1)[..., None]
        read = np.asarray(counts.any(axis=2))
        lengths, rows = read.sum(axis=1), np.arange(len(starts))
        final = np.maximum(lengths - 1, 0)
        bootstraps = counts[rows, final] & ~terminated[rows, final] & ~gone[:, 0]
        if not self._apart:
            counts, bootstraps = read[..., None], bootstraps.any(axis=1, keepdims=True)
        discounts = bootstraps * (self._gamma**lengths)[:, None]
        self._discounts[...] = discounts.reshape(self._discounts.shape)
        if self.reward is not None:
            rewards = by_agent(self._columns.take(self.reward.path, ahead), 2).astype(np.float64)
            powers = self._gamma ** np.arange(self._n_step)
            sums = np.einsum("rsa,s->ra", np.where(counts, rewards, 0), powers)
            sums = sums.reshape(*self._lead, sums.shape[1])
            sent = sums[:, 0] if self._first_only else sums
            self._summed[...] = sent.reshape(self._summed.shape)
        last: Ints = ahead[rows, final].reshape(steps.shape)
        return last

    def _any(self, flags: Iterable[Path | None], slots: Ints) -> Mask:
        """For each slot and agent, whether one of these flags is true."""
        values = [self._columns.take(path, slots) for path in flags if path is not None]
        return agents_ended(
            [np.zeros((*slots.shape, self._roles.agents), np.bool_), *values], slots.ndim
        )

    def _ended_before(self, slots: Ints) -> Mask:
        """Which agents had ended at the step before. None had, if that step is gone."""
        before = self._links.before[slots].astype(np.int64) - 1
        before[(slots < 0) | (self._links.flags[before] & ENDED != 0)] = -1
        return self._any(self._roles.flags, before)


def returns_for(
    query: Query, columns: Columns, links: Links, lead: Shape
) -> Returns | AgentReturns:
    roles = columns.layout.roles
    has_agents = roles.agent_flags or (roles.reward_axis and (query.request.n_step or 1) > 1)
    return (AgentReturns if has_agents else Returns)(query, columns, links, lead)


def episode_rows(lengths: Ints, roles: Roles) -> messages.EpisodeRows:
    """With the fields that `Batch.returns` reads."""
    if roles.reward is not None and roles.reward_axis:
        return messages.EpisodeRows(pack(lengths), None, (roles.reward, *roles.agent_flags))
    return messages.EpisodeRows(pack(lengths), roles.reward)
