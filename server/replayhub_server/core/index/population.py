"""A set of slots that a sampler can draw from."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.mass import MAX_MASS, MassRule

from ..kernels import PIECE, Floats, Ints, at, by_address, kernel, pieces
from .order_tree import OrderTree
from .sum_tree import SumTree

_Tree = TypeVar("_Tree", SumTree, OrderTree)


@kernel(*(f"void(f8[::1], {kind}[::1], f8, f8, f8, i8[::1], f8[::1])" for kind in ("b1", "i8")))
def _masses(
    priorities: Floats,
    members: NDArrayAny,
    alpha: float,
    epsilon: float,
    cap: float,
    slots: Ints,
    masses: Floats,
) -> None:
    last, mass = -1.0, 0.0
    for i in range(len(slots)):
        if not members[at(slots[i])]:
            continue
        priority = priorities[at(slots[i])]
        # A store's items mostly share one priority.
        if priority != last:
            # What arrives is checked. The bound is for old snapshots read under a newer alpha.
            mass = min((min(priority, cap) + epsilon) ** alpha, MAX_MASS)
            last = priority
        masses[i] = mass


class Population:
    """The slots where `members` is not zero.

    Each tree is built when it is first asked for and kept current from then on. It depends only
    on the columns, so a buffer loaded from disk behaves exactly like one that never stopped.
    No tree refers to self: a cycle would keep a dropped buffer's memory until the next GC.
    """

    def __init__(self, members: NDArrayAny, ids: Ints, priorities: Floats, rule: MassRule) -> None:
        self.members, self.ids, self.priorities, self.rule = members, ids, priorities, rule
        self.capacity = len(ids)
        self.size = 0
        # No slot from here on has been used.
        self.high_water = 0
        self._trees: list[SumTree | OrderTree] = []
        self._priority_trees: list[SumTree | OrderTree] = []

    def refresh(self, slots: Ints) -> None:
        if len(slots) > PIECE:
            _refresh_many(self._trees, slots)
            return
        for tree in self._trees:
            tree.refresh(slots)

    def refresh_priorities(self, slots: Ints, *, same_items: bool) -> None:
        """Like `refresh`, where the same slots are members as before."""
        if len(slots) > PIECE:
            _refresh_many(self._priority_trees, slots)
            return
        for tree in self._priority_trees:
            if same_items and isinstance(tree, OrderTree):
                tree.refresh(slots, same_items=True)
            else:
                tree.refresh(slots)

    def set_mass_rule(self, rule: MassRule) -> None:
        """Give every item the mass that a new rule assigns to its priority."""
        self.rule = rule
        if self.has_tree("masses"):
            self.masses.mass_of = self._mass_by_slot()
        for tree in self._priority_trees:
            self._fill(tree)

    def has_tree(self, name: Literal["occupancy", "masses", "lightest"]) -> bool:
        """Whether it is built, so that asking for it takes no time."""
        return name in vars(self)

    @cached_property
    def occupancy(self) -> SumTree:
        members = self.members
        return self._keep_current(SumTree(self.capacity, lambda slots: (members[slots] != 0) * 1.0))

    @cached_property
    def masses(self) -> SumTree:
        return self._keep_current(SumTree(self.capacity, self._mass_by_slot()), by_priority=True)

    @cached_property
    def lightest(self) -> OrderTree:
        return self._keep_current(
            OrderTree(self.ids, self.masses.masses, 1, floor=0), by_priority=True
        )

    def _mass_by_slot(self) -> Callable[[Ints], Floats]:
        rule, priorities, members = self.rule, self.priorities, self.members
        cap = np.inf if rule.max_priority is None else rule.max_priority
        arguments = priorities, members, rule.alpha, rule.epsilon, cap

        def mass_of(slots: Ints) -> Floats:
            masses = np.zeros(len(slots))
            _masses(*arguments, slots, masses)
            return masses

        return mass_of

    def _keep_current(self, tree: _Tree, *, by_priority: bool = False) -> _Tree:
        self._fill(tree)
        self._trees.append(tree)
        if by_priority:
            self._priority_trees.append(tree)
        return tree

    def _fill(self, tree: SumTree | OrderTree) -> None:
        for slots in in_chunks(self.high_water):
            tree.refresh(slots)


def _refresh_many(trees: list[SumTree | OrderTree], slots: Ints) -> None:
    slots = by_address(slots) if trees else slots
    for piece in pieces(len(slots)):
        for tree in trees:
            tree.refresh(slots[piece])


def in_chunks(count: int) -> Iterator[Ints]:
    """The first `count` slots, the last chunk first. A rebuild then needs no copy of a column."""
    for stop in range(count, 0, -PIECE):
        yield np.arange(max(stop - PIECE, 0), stop, dtype=np.int64)
