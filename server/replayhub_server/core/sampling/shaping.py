"""From drawn slots to a reply: single steps, n-step returns, windows, goals or whole episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import NO_ID
from replayhub.protocol.limits import MAX_REPLY_BYTES

from ..episodes.links import Links
from ..episodes.roles import Roles
from ..index.slots import Slots
from ..kernels import Floats, Ints, kernel
from ..policies.samplers import Draw
from ..storage.columns import Columns
from ..storage.row_views import MAX_VIEWED_BYTES, RowView
from ..system_columns import TIMES_SAMPLED
from .leaves import decoded, export
from .queries import GOAL_FIELDS, Query

_Taken = TypeVar("_Taken")


@kernel("Tuple((f8[::1], i8[::1], f8[::1]))(i8[:, ::1], f8[:, ::1], f8)")
def _discount(steps: Ints, rewards: Floats, gamma: float) -> tuple[Floats, Ints, Floats]:
    """For each row of steps: its discounted reward, its last step, and gamma ** its length."""
    sums = np.zeros(len(steps), np.float64)
    last = np.full(len(steps), -1, np.int64)
    factors = np.ones(len(steps), np.float64)
    for row in range(len(steps)):
        for column in range(steps.shape[1]):
            if steps[row, column] < 0:
                break
            sums[row] += factors[row] * rewards[row, column]
            factors[row] *= gamma
            last[row] = steps[row, column]
    return sums, last, factors


@dataclass(slots=True)
class Shaper:
    """A slot of -1 is padding. Reading it reads the last slot, so its values are zeroed after."""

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
        items: Mapping[Path, NDArrayAny | RowView],
    ) -> messages.Rows:
        rows = messages.Rows(
            items=export(self.columns, items, self.reply_limit, coded=self.coded_frames),
            ids=pack(self.slots.ids.take(draw.slots)),
            weights=pack(draw.weights),
            probabilities=pack(draw.probabilities),
            priorities=pack(self.slots.priorities.take(draw.slots)),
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
        items: Mapping[Path, NDArrayAny | RowView]
        if mask is None or mask.all():
            small = steps.size * self.columns.layout.plain_bytes <= MAX_VIEWED_BYTES
            take = self.columns.view if row_views and small else self.columns.take
            items, discounts = self._read(query, steps, take)
        else:
            items, discounts = self._read(query, steps, self.columns.take)
            padded = [column for path, column in items.items() if path not in query.first_only]
            for column in padded if discounts is None else [*padded, discounts]:
                column[~mask] = 0
        rows = self.rows(draw, system, items)
        rows.discounts = None if discounts is None else pack(discounts)
        if mask is None:
            return rows, len(steps)
        rows.mask = pack(mask)
        rows.step_ids = pack(np.where(mask, self.slots.ids[steps], NO_ID))
        rows.is_first = pack(self.links.is_first(steps) & mask)
        return rows, int(np.count_nonzero(mask))

    def _read(
        self, query: Query, steps: Ints, take: Callable[[Path, Ints], _Taken]
    ) -> tuple[dict[Path, _Taken | NDArrayAny], NDArray[np.float32] | None]:
        roles, request = self.roles, query.request
        if request.gamma is None and not query.first_only:
            return {path: take(path, steps) for path in query.paths}, None
        last, factors, summed = steps, np.full(steps.shape, request.gamma or 0), None
        if (request.n_step or 1) > 1:
            summed, last, factors = self._n_step(steps, request.n_step or 1, request.gamma or 0)
        items: dict[Path, _Taken | NDArrayAny] = {}
        for path in query.paths:
            part = np.s_[:, 0] if path in query.first_only else np.s_[...]
            if summed is not None and path == roles.reward:
                items[path] = summed[part]
            else:
                source = last if path in roles.next or path in roles.flags else steps
                items[path] = take(path, source[part])
        if request.gamma is None:
            return items, None
        if roles.terminated is not None:
            factors[self.columns.take(roles.terminated, last).reshape(last.shape) != 0] = 0
        return items, factors.astype(np.float32)

    def _n_step(self, steps: Ints, n_step: int, gamma: float) -> tuple[NDArrayAny, Ints, Floats]:
        assert self.roles.reward is not None, "the query was checked"
        ahead = self.links.walk(steps.reshape(-1), n_step)
        stored = self.columns.take(self.roles.reward, ahead)
        with np.errstate(invalid="ignore", over="ignore"):
            rewards = stored.reshape(ahead.shape).astype(np.float64)
            sums, last, factors = _discount(ahead, rewards, gamma)
            # A sum fits neither an integer nor, closely enough, a 16-bit float.
            summed = sums if stored.dtype == np.float64 else sums.astype(np.float32)
        shape = steps.shape
        return summed.reshape(shape + stored.shape[2:]), last.reshape(shape), factors.reshape(shape)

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
