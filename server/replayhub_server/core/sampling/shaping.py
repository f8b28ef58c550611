"""From drawn slots to a reply: single steps, n-step returns, windows, goals or whole episodes."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, Leaf, pack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import NO_ID
from replayhub.protocol.limits import MAX_REPLY_BYTES

from ..episodes.links import Links
from ..episodes.roles import Roles
from ..index.slots import Slots
from ..kernels import Floats, Ints, kernel
from ..policies.samplers import Draw
from ..storage.columns import Columns
from ..storage.row_views import MAX_VIEWED_BYTES
from ..system_columns import TIMES_SAMPLED
from .leaves import decoded, export
from .queries import GOAL_FIELDS, FieldGroup, Query


@kernel("void(i8[:, ::1], f8[:, ::1], f8, f8[::1], i8[::1], f8[::1])")
def _discount(
    steps: Ints, rewards: Floats, gamma: float, sums: Floats, last: Ints, factors: Floats
) -> None:
    """For each row of steps: its discounted reward, its last step, and gamma ** its length."""
    for row in range(len(steps)):
        sums[row], last[row], factors[row] = 0.0, -1, 1.0
        for column in range(steps.shape[1]):
            if steps[row, column] < 0:
                break
            sums[row] += factors[row] * rewards[row, column]
            factors[row] *= gamma
            last[row] = steps[row, column]


class Shaper(Struct):
    """A slot of -1 is padding, whose values are zeros."""

    slots: Slots
    columns: Columns
    links: Links
    roles: Roles
    coded_frames: messages.FrameCoding
    reply_limit: int = MAX_REPLY_BYTES

    def rows(
        self,
        draw: Draw,
        system: Mapping[str, NDArrayAny],
        items: list[Leaf],
    ) -> messages.Rows:
        both, shape = self.slots.ids_and_priorities(draw.slots).data, draw.slots.shape
        rows = messages.Rows(
            items=items,
            ids=Array("int64", shape, both[: 8 * shape[0]]),
            weights=pack(draw.weights),
            probabilities=pack(draw.probabilities),
            priorities=Array("float64", shape, both[8 * shape[0] :]),
            times_sampled=pack(system[TIMES_SAMPLED]),
            stale=0,
        )
        for name in self.slots.in_replies:
            if name != TIMES_SAMPLED:
                rows.set_array(name, pack(system[name]))
        return rows

    def shape(
        self, query: Query, draw: Draw, system: Mapping[str, NDArrayAny], *, row_views: bool
    ) -> tuple[messages.Rows, int]:
        """The reply, and how many steps it counts as."""
        request = query.request
        steps, mask = draw.slots, None
        if request.sequence_length is not None:
            cross = request.cross_episodes
            steps = self.links.walk(steps, request.sequence_length, cross_episodes=cross)
            mask = steps >= 0
            row_views = row_views and bool(mask.all())
        row_views &= steps.size * self.columns.layout.plain_bytes <= MAX_VIEWED_BYTES
        last, factors, reward = steps, None, None
        if request.gamma is not None and (n_step := request.n_step or 1) > 1:
            reward, last, factors = self._n_step(query, steps, n_step, request.gamma)
        elif request.gamma is not None:
            factors = np.full(steps.shape, request.gamma)
        items = self.leaves(query.paths, query.groups, steps, last, reward, row_views=row_views)
        rows = self.rows(draw, system, items)
        if factors is not None:
            if self.roles.terminated is not None:
                terminated = self.columns.take(self.roles.terminated, last)
                factors[terminated.reshape(last.shape) != 0] = 0
            rows.discounts = pack((factors if mask is None else factors * mask).astype(np.float32))
        if mask is None:
            return rows, len(steps)
        rows.mask = pack(mask)
        rows.step_ids = pack(np.where(mask, self.slots.ids[steps], NO_ID))
        rows.is_first = pack(self.links.is_first(steps) & mask)
        return rows, int(np.count_nonzero(mask))

    def leaves(
        self,
        paths: list[Path],
        groups: list[FieldGroup],
        steps: Ints,
        last: Ints,
        reward: Leaf | None = None,
        *,
        row_views: bool = False,
    ) -> list[Leaf]:
        """A leaf for each of `paths`, which are those of `groups` and perhaps of `reward`."""
        leaves, handles = [], {}
        for plain, indirect, from_last, first_only in groups:
            source = last if from_last else steps
            source = source[:, 0] if first_only else source
            leaves += self.columns.leaves(plain, source, row_views=row_views)
            for path in indirect:
                handles[path] = self.columns.take(path, source)
        if len(groups) == 1 and not handles and reward is None:
            return leaves
        if handles:
            # In the reply's order, since the first leaf with frames has the table for all.
            handles = {path: handles[path] for path in paths if path in handles}
            leaves += export(self.columns, handles, self.reply_limit, coded=self.coded_frames)
        by_path = {leaf.path: leaf for leaf in (leaves if reward is None else [*leaves, reward])}
        return [by_path[path] for path in paths]

    def _n_step(
        self, query: Query, steps: Ints, n_step: int, gamma: float
    ) -> tuple[Leaf, Ints, Floats]:
        """The discounted rewards, the last steps, and gamma to the power of each one's length."""
        path, shape = self.roles.reward, steps.shape
        assert path is not None, "the query was checked"
        ahead = self.links.walk(steps.reshape(-1), n_step)
        stored = self.columns.take(path, ahead)
        count = len(ahead)
        sums, last, factors = np.empty(count), np.empty(count, np.int64), np.empty(count)
        with np.errstate(invalid="ignore", over="ignore"):
            rewards = stored.reshape(ahead.shape).astype(np.float64)
            _discount(ahead, rewards, gamma, sums, last, factors)
            # A sum fits neither an integer nor, closely enough, a 16-bit float.
            summed: NDArrayAny = sums if stored.dtype == np.float64 else sums.astype(np.float32)
        summed = summed.reshape(shape + stored.shape[2:])
        reward = pack_leaf(path, summed[:, 0] if path in query.first_only else summed)
        return reward, last.reshape(shape), factors.reshape(shape)

    def goals(
        self, wanted: messages.HindsightOptions, starts: Ints, noise: Floats
    ) -> messages.Goals:
        """New goals for some of the rows, using two numbers in [0, 1) for each."""
        chosen = np.flatnonzero(noise[: len(starts)] < wanted.ratio)
        slots, fractions = starts[chosen], noise[len(starts) :][chosen]
        if wanted.strategy == "episode":
            slots = self.links.earliest(slots)
        slots = self.links.later(slots, None if wanted.strategy == "final" else fractions)
        roles = self.roles
        assert roles.reward is not None, "the query was checked"
        achieved = decoded(self.columns, GOAL_FIELDS[-1], self.columns.take(GOAL_FIELDS[-1], slots))
        others = [path for path in roles.flags if path not in (roles.terminated, roles.truncated)]
        return messages.Goals(
            pack(chosen),
            pack(achieved),
            roles.reward,
            roles.terminated,
            roles.truncated,
            next(iter(others), None),
        )

    def episodes(self, draw: Draw, lengths: Ints) -> Draw:
        """Every step of the episodes that start at these slots, each with its episode's weight."""
        return Draw(
            self.links.chains(draw.slots, lengths),
            np.repeat(draw.probabilities, lengths),
            np.repeat(draw.weights, lengths),
        )
