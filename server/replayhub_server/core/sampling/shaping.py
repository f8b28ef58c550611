"""From drawn slots to a reply: single steps, n-step returns, windows, goals or whole episodes."""

import math

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf, pack
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import NO_ID

from ..contents import Contents
from ..episodes.links import Links
from ..kernels import Floats, Ints
from ..policies.samplers import Draw
from ..storage.row_views import MAX_VIEWED_BYTES
from .leaves import decoded, export
from .queries import GOAL_FIELDS, FieldGroup, Query
from .replies import FieldBlock, RowArrays
from .returns import Returns


class Shaper:
    """Makes the replies to one query that have `count` rows. A slot of -1 is padding.

    Each reply points to the same arrays, so it must be encoded before the next is made. With
    `row_views`, a reply may hold `RowView`s.
    """

    def __init__(self, contents: Contents, query: Query, count: int, *, row_views: bool) -> None:
        # Not `contents` or `query`, which hold this object.
        self._ids, self._links = contents.slots.ids, contents.episodes.links
        self._columns = columns = contents.columns
        request, self._paths, self._limit = query.request, query.paths, query.reply_limit
        self._length, self._crosses = request.sequence_length, request.cross_episodes
        self._coded = request.coded_frames
        self._late = columns.layout.rollout_fields.late
        self._missing = contents.tracker.missing if contents.tracker and self._late else None
        # From a reply until `release`.
        self.in_use = False

        self._arrays = RowArrays(contents.slots, count)
        self.system, self.nbytes = self._arrays.system, self._arrays.nbytes
        lead = (count,) if self._length is None else (count, self._length)
        row_views &= not request.pad
        row_views &= math.prod(lead) * columns.layout.plain_bytes <= MAX_VIEWED_BYTES
        # The leaves that are filled in place, and the fields whose leaves are new in each reply.
        self._leaves: dict[Path, Leaf] = {}
        self._blocks: list[tuple[FieldGroup, FieldBlock]] = []
        self._viewed: dict[Path, FieldGroup] = {}
        in_arena: dict[Path, FieldGroup] = {}
        for group in query.groups:
            shape = lead[:1] if group.first_only else lead
            viewed = columns.worth_viewing(group.plain, math.prod(shape)) if row_views else set()
            self._viewed |= dict.fromkeys(viewed, group)
            in_arena |= dict.fromkeys(group.indirect, group)
            block = FieldBlock(columns, tuple(p for p in group.plain if p not in viewed), shape)
            self._blocks.append((group, block))
            self._leaves |= block.leaves
            self.nbytes += block.nbytes
        # In the reply's order, since the first leaf with frames has the table for all.
        self._in_arena = {path: in_arena[path] for path in query.paths if path in in_arena}

        self._rows, self._returns = self._arrays.rows, None
        if request.gamma is not None:
            self._returns = returns = Returns(query, columns, self._links, lead)
            self._rows.discounts = returns.discounts
            self.nbytes += returns.nbytes
            if returns.reward is not None:
                self._leaves[returns.reward.path] = returns.reward
        if not (self._viewed or self._in_arena):
            self._rows.items = [self._leaves[path] for path in query.paths]

    def shape(self, draw: Draw) -> tuple[messages.Rows, int]:
        """The reply, and how many steps it counts as. `system` then has the stored values."""
        self.in_use = True
        self._arrays.fill(draw)
        steps, rows = draw.slots, replace(self._rows)
        if self._missing is not None:
            bits = self._missing[steps]
            rows.missing = pack_tree({p: bits & 1 << n != 0 for n, p in enumerate(self._late)})
        if self._length is not None:
            steps = self._links.walk(steps, self._length, cross_episodes=self._crosses)
        last = steps if self._returns is None else self._returns.fill(steps)
        for group, block in self._blocks:
            block.fill(group.pick(steps, last))
        if self._viewed or self._in_arena:
            rows.items = self._with_new_leaves(steps, last)
        if self._length is None:
            return rows, len(steps)
        mask = steps >= 0
        rows.mask = pack(mask)
        rows.step_ids = pack(np.where(mask, self._ids[steps], NO_ID))
        rows.is_first = pack(self._links.is_first(steps) & mask)
        return rows, int(np.count_nonzero(mask))

    def release(self) -> None:
        """The last reply has been encoded."""
        self.in_use = False

    def _with_new_leaves(self, steps: Ints, last: Ints) -> list[Leaf]:
        columns, leaves = self._columns, dict(self._leaves)
        for path, group in self._viewed.items():
            leaves[path] = columns.view(path, group.pick(steps, last)).leaf(path)
        if self._in_arena:
            handles = {
                path: columns.take(path, group.pick(steps, last))
                for path, group in self._in_arena.items()
            }
            leaves |= export(columns, handles, self._limit, coded=self._coded)
        return [leaves[path] for path in self._paths]


def goals(
    contents: Contents, wanted: messages.HindsightOptions, starts: Ints, noise: Floats
) -> messages.Goals:
    """New goals for some of the rows, using two numbers in [0, 1) for each."""
    links, columns, roles = contents.episodes.links, contents.columns, contents.roles
    chosen = np.flatnonzero(noise[: len(starts)] < wanted.ratio)
    slots, fractions = starts[chosen], noise[len(starts) :][chosen]
    if wanted.strategy == "episode":
        slots = links.earliest(slots)
    slots = links.later(slots, None if wanted.strategy == "final" else fractions)
    assert roles.reward is not None, "the query was checked"
    achieved = decoded(columns, GOAL_FIELDS[-1], columns.take(GOAL_FIELDS[-1], slots))
    others = [path for path in roles.flags if path not in (roles.terminated, roles.truncated)]
    return messages.Goals(
        pack(chosen),
        pack(achieved),
        roles.reward,
        roles.terminated,
        roles.truncated,
        next(iter(others), None),
    )


def whole_episodes(links: Links, draw: Draw, lengths: Ints) -> Draw:
    """Every step of the episodes that start at these slots, each with its episode's weight."""
    slots = links.chains(draw.slots, lengths)
    # Not np.repeat, which holds the GIL.
    episodes = lengths.cumsum().searchsorted(np.arange(len(slots)), "right")
    return Draw(slots, draw.probabilities[episodes], draw.weights[episodes])
