"""From drawn slots to a reply: single steps, returns, windows, offsets, goals or episodes."""

import math

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf, pack
from replayhub.protocol.data.leaves import pack_leaf, pack_tree
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import NO_ID

from ..contents import Contents
from ..episodes.links import Links
from ..episodes.neighbours import Neighbours
from ..kernels import Floats, Ints
from ..policies.samplers import Draw
from ..storage.row_views import MAX_VIEWED_BYTES
from .leaves import decoded, export
from .queries import EARLIEST, GOAL_FIELDS, FieldGroup, Query
from .replies import FieldBlock, RowArrays
from .returns import returns_for


class _Around:
    """The arrays for the steps at some offsets from `count` others."""

    def __init__(self, neighbours: Neighbours, links: Links, count: int) -> None:
        self._neighbours, self._links = neighbours, links
        self._steps = np.empty((count, neighbours.count), np.int64)
        self.real = np.empty(self._steps.shape, np.bool_)
        self.nbytes = self._steps.nbytes + self.real.nbytes

    def find(self, starts: Ints) -> Ints:
        self._neighbours.find(self._links, starts, self._steps, self.real)
        return self._steps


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
        lead = (count,) if self._length is None else (count, query.span)
        # A view cannot give zeros.
        row_views &= not (request.pad or request.burn_in or request.pad_mode == "zero")
        row_views &= count * query.row_bytes <= MAX_VIEWED_BYTES
        # The leaves that are filled in place, and the fields whose leaves are new in each reply.
        self._leaves: dict[Path, Leaf] = {}
        self._blocks: list[tuple[FieldGroup, FieldBlock]] = []
        self._viewed: dict[Path, FieldGroup] = {}
        in_arena: dict[Path, FieldGroup] = {}
        for group in query.groups:
            shape = (count, *group.axes)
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
            self._returns = returns = returns_for(query, columns, self._links, lead)
            self._rows.discounts = returns.discounts
            self.nbytes += returns.nbytes
            if returns.reward is not None:
                self._leaves[returns.reward.path] = returns.reward
        self._first_only = bool(query.first_only)
        self._burn_in, self._earliest_returns = None, None
        if request.burn_in:
            neighbours = Neighbours(range(-request.burn_in, 0), repeats_edge=False)
            self._burn_in = _Around(neighbours, self._links, count)
            self.nbytes += self._burn_in.nbytes
            if (request.n_step or 1) > 1 and columns.layout.roles.reward in query.first_only:
                # The other returns would give the reward of column 0, which may be padding.
                returns = returns_for(query, columns, self._links, (count, 1))
                self._earliest_returns = returns
                assert returns.reward is not None
                self._leaves[returns.reward.path] = returns.reward
                self.nbytes += returns.nbytes
        self._offsets = [_Around(each.neighbours, self._links, count) for each in query.offsets]
        for each, around in zip(query.offsets, self._offsets, strict=True):
            masks = [pack_leaf(name, around.real) for name in each.names]
            self._rows.masks = [*(self._rows.masks or ()), *masks]
            self.nbytes += around.nbytes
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
        count = len(steps)
        if self._length is not None:
            steps = self._links.walk(steps, self._length, cross_episodes=self._crosses)
            mask = steps >= 0
            count = int(np.count_nonzero(mask))
            if self._burn_in is not None:
                steps = np.concatenate([self._burn_in.find(draw.slots), steps], axis=1)
                mask = steps >= 0
            rows.mask = pack(mask)
            rows.step_ids = pack(np.where(mask, self._ids[steps], NO_ID))
            rows.is_first = pack(self._links.is_first(steps) & mask)
        last = steps if self._returns is None else self._returns.fill(steps)
        # In the order of `FieldGroup.source`.
        sources = [steps, last, steps, last]
        if self._first_only:
            sources[EARLIEST:] = self._earliest(steps, last)
        for around in self._offsets:
            sources.append(around.find(steps))
        for group, block in self._blocks:
            block.fill(sources[group.source])
        if self._viewed or self._in_arena:
            rows.items = self._with_new_leaves(sources)
        return rows, count

    def _earliest(self, steps: Ints, last: Ints) -> tuple[Ints, Ints]:
        """Each window's earliest real step, and the last step of that one's return."""
        if self._burn_in is None:
            return steps[:, 0], last[:, 0]
        place = np.arange(len(steps)), (steps >= 0).argmax(axis=1)
        if self._earliest_returns is not None:
            self._earliest_returns.fill(steps[place].reshape(-1, 1))
        return steps[place], last[place]

    def release(self) -> None:
        """The last reply has been encoded."""
        self.in_use = False

    def _with_new_leaves(self, sources: list[Ints]) -> list[Leaf]:
        columns, leaves = self._columns, dict(self._leaves)
        for path, group in self._viewed.items():
            leaves[path] = columns.view(path, sources[group.source]).leaf(path)
        if self._in_arena:
            handles = {
                path: columns.take(path, sources[group.source])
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
