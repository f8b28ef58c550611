"""Where each group stands: open, unscored, ready, held, or about to be dropped."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.messages import DropReason

from ..change import Change, Lease, Step
from ..config import Config
from ..index.population import in_chunks
from ..index.slots import Slots
from ..index.subset import BYTES_PER_SLOT as SUBSET_BYTES
from ..index.subset import Subset
from ..kernels import Ints, Mask, distinct, kernel, pieces
from ..storage.columns import Columns
from . import clock, groups
from .groups import Groups, Singles
from .holds import Holds
from .keys import comparable, stored_keys

# A group's state, which is kept in the slot of its first member.
NONE, OPEN, UNSCORED, READY, LEASED, IN_STEP, STALE, EQUAL, UNDELIVERABLE = range(9)
DROP_REASONS: dict[int, DropReason] = {
    STALE: "stale",
    EQUAL: "equal",
    UNDELIVERABLE: "undeliverable",
}
# An id, a probability and a weight, in each lease or step that may hold an item at once.
_HELD_BYTES = 20
_NO_SLOTS = np.empty(0, np.int64)
_OPEN_OR_READY = np.array([OPEN, READY], np.int64)


@kernel("b1(u1[::1], i8[::1], u1[::1], i8[::1], i8[::1], b1[::1])")
def _record(
    states: NDArrayAny, counts: Ints, held: NDArrayAny, firsts: Ints, judged: Ints, ready: Mask
) -> bool:
    """A hold overrules `judged`, also in that array. Returns whether any group must be dropped."""
    for i in range(len(firsts)):
        if held[firsts[i]]:
            judged[i] = held[firsts[i]]
        counts[states[firsts[i]]] -= 1
        counts[judged[i]] += 1
        states[firsts[i]], ready[i] = judged[i], judged[i] == READY
    return bool(counts[STALE] + counts[EQUAL] + counts[UNDELIVERABLE] > 0)


def tracker_bytes(config: Config, late_fields: int, slots: int) -> int:
    """An upper bound, for so many slots."""
    each = 10 + SUBSET_BYTES + 10 * late_fields + _HELD_BYTES * (1 + late_fields)
    if config.max_deliveries:
        each += 4 * (1 + late_fields)
    if config.group_size is None:
        return slots * each
    # Where stores wait for room, each open group has all its slots.
    most_groups = slots // config.group_size if config.delivery().traits.blocks else slots
    each += groups.BYTES_PER_SLOT + SUBSET_BYTES
    return slots * each + most_groups * groups.BYTES_PER_GROUP


class Tracker:
    """Only a buffer with groups, late fields, `min_version`, a lease or a step has one.

    Apart from `missing` and `returns`, it follows from the items and the holds. A group that must
    be dropped is hidden at once, and a Change of its own then removes it.
    """

    def __init__(self, slots: Slots, columns: Columns, config: Config) -> None:
        self.slots, self.columns, self._config = slots, columns, config
        self.fields = fields = columns.layout.rollout_fields
        capacity, late = config.capacity, len(fields.late)
        self.groups = Groups(capacity, config.group_size) if config.group_size else Singles()
        # A bit for each late field: that the item lacks it, and that a lease is to fill it.
        self.missing, self._claimed = np.zeros((2, capacity), np.min_scalar_type((1 << late) - 1))
        # How often each item came back from a plain lease, and from one for each late field.
        self.returns = np.zeros((capacity, 1 + late if config.max_deliveries else 0), np.int32)
        self.states, self._held = np.zeros((2, capacity), np.uint8)
        # How many groups are in each state, and how many items lack each late field.
        self.counts, self.lacking = np.zeros(UNDELIVERABLE + 1, np.int64), [0] * late
        self.ready = Subset(slots)
        # Whether a group's first member reserves slots for the others.
        self.reserves_slots = bool(config.group_size) and config.delivery().traits.blocks
        # What an eviction rule chooses among, if that is not single items.
        self.firsts = Subset(slots) if config.group_size and not self.reserves_slots else None
        # For each late field, the items that lack it and are not leased for it.
        self.unfilled = [Subset(slots) for _ in fields.late]
        self._drawn_from = [subset for subset in (self.ready, self.firsts) if subset]
        # When each group that is not ready began, oldest first.
        self._unready: OrderedDict[int, float] = OrderedDict()
        self._oldest_unready = math.inf
        self.must_drop = False
        self._to_drop: list[Ints] = []

    def scan(self, holds: Holds) -> None:
        """Take in the items that the buffer has already, once `missing` and `returns` are set."""
        slots, key = self.slots, self.fields.key
        if isinstance(self.groups, Groups) and key is not None:
            by_age = slots.find(slots.live_ids())
            for piece in pieces(len(by_age)):
                self.groups.add(by_age[piece], stored_keys(self.columns, key, by_age[piece]))
        self._count_missing(self.missing[: slots.high_water], 1)
        for hold in holds.all():
            self._hold(hold)
        for chunk in in_chunks(slots.high_water):
            self._refresh(chunk[slots.ids[chunk] != 0])

    def configure(self, config: Config) -> None:
        before, self._config = self._config, config
        if config.mass_rule != before.mass_rule:
            self.ready.set_mass_rule(config.mass_rule)
        if config.min_version != before.min_version:
            for chunk in in_chunks(self.slots.high_water):
                self._refresh(chunk[self._may_change(chunk)])

    def _may_change(self, slots: Ints) -> Mask:
        """Under a new `min_version`. A trainer sets one at every step."""
        stale = self.is_stale(slots) & (self.slots.ids[slots] != 0)
        return np.asarray(stale | (self.states[slots] == STALE))

    def apply(self, change: Change, ended: Sequence[Lease | Step]) -> None:
        """After the slots and the columns have applied it. It has `ended` those holds."""
        rollouts, slots, changed = change.rollouts, change.slots, []
        # A store may take the slots of some of a group's members, and remove the others.
        gone = _NO_SLOTS if change.ids is None else slots
        self._forget(gone if change.removed is None else np.concatenate([change.removed, gone]))
        if change.ids is not None:
            changed.append(slots)
            if isinstance(self.groups, Groups) and (key := self.fields.key):
                self.groups.add(slots, stored_keys(self.columns, key, slots))
        elif change.rows is not None:
            changed.append(slots)
        if rollouts is not None:
            if rollouts.missing is not None:
                self._set_missing(slots, rollouts.missing)
            changed += [self._free(hold, returned=rollouts.returned) for hold in ended]
            changed += map(self._hold, rollouts.new_holds)
        if changed:
            live = changed[0] if len(changed) == 1 else np.concatenate(changed)
            if change.removed is not None:
                live = live[self.slots.ids[live] != 0]
            for piece in pieces(len(live)):
                self._refresh(live[piece])
        if change.ids is None:
            for subset in self._drawn_from:
                subset.follow(change)

    def _forget(self, slots: Ints) -> None:
        """Whole groups. Empty slots may be among them."""
        if not np.count_nonzero(states := self.states[slots]):
            return
        self.groups.remove(slots)
        self._held[slots] = NONE
        if self.returns.size:
            self.returns[slots] = 0
        if self.unfilled:
            self._set_missing(slots, np.zeros(len(slots), self.missing.dtype))
            self._claimed[slots] = 0
            self._refresh_unfilled(slots)
        firsts = slots[states != NONE]
        for piece in pieces(len(firsts)):
            self._set_states(firsts[piece], np.zeros_like(firsts[piece]))

    def _set_missing(self, slots: Ints, missing: NDArrayAny) -> None:
        self._count_missing(self.missing[slots], -1)
        self._count_missing(missing, 1)
        self.missing[slots] = missing

    def _count_missing(self, missing: NDArrayAny, sign: int) -> None:
        for late in range(len(self.lacking)):
            self.lacking[late] += sign * int(np.count_nonzero(missing & 1 << late))

    def live_slots(self, hold: Lease | Step) -> Ints:
        slots = self.slots.find(hold.rows.ids)
        return slots[slots >= 0]

    def _hold(self, hold: Lease | Step) -> Ints:
        slots = self.live_slots(hold)
        if isinstance(hold, Lease) and hold.late is not None:
            self._claimed[slots] |= 1 << hold.late
        else:
            self._held[slots] = LEASED if isinstance(hold, Lease) else IN_STEP
        return slots

    def _free(self, hold: Lease | Step, *, returned: bool) -> Ints:
        slots = back = self.live_slots(hold)
        late = hold.late if isinstance(hold, Lease) else None
        if late is None:
            self._held[slots] = NONE
        else:
            self._claimed[slots] &= ~self._claimed.dtype.type(1 << late)
            back = slots[self.missing[slots] & 1 << late != 0]
        if returned and self.returns.size:
            self.returns[back, 0 if late is None else 1 + late] += 1
        return slots

    def _refresh(self, slots: Ints) -> None:
        """After a change of these live items. They may repeat."""
        if len(firsts := self.groups.firsts(slots)):
            self._set_states(firsts, self._judge(firsts))
            if self.unfilled:
                self._refresh_unfilled(slots)

    def _refresh_unfilled(self, slots: Ints) -> None:
        wanted = self.missing[slots] & ~self._claimed[slots]
        for late, subset in enumerate(self.unfilled):
            subset.assign(slots, wanted & 1 << late != 0)

    def _set_states(self, firsts: Ints, states: Ints) -> None:
        ready = np.empty(len(firsts), np.bool_)
        self.must_drop = _record(self.states, self.counts, self._held, firsts, states, ready)
        self.ready.assign(firsts, ready)
        if self.firsts is not None:
            self.firsts.assign(firsts, states != NONE)
        if isinstance(self.groups, Groups):
            self._time(firsts, states)
        if self.must_drop:
            self._to_drop.append(firsts[states >= STALE])
        else:
            self._to_drop.clear()

    def _judge(self, firsts: Ints) -> Ints:
        """The states that these groups have unless they are held."""
        config, fields, counts = self._config, self.fields, self.groups.counts(firsts)
        full = counts == self.groups.size
        states: Ints = _OPEN_OR_READY.take(full)
        if (
            not (fields.late or fields.equal or config.max_deliveries)
            and config.min_version is None
        ):
            return states
        members, starts = self.groups.members(firsts), counts.cumsum() - counts

        def any_member(holds_for: ArrayLike) -> Mask:
            return np.asarray(np.logical_or.reduceat(holds_for, starts))

        if self.fields.late:
            states[full & any_member(self.missing[members])] = UNSCORED
        if self.fields.equal is not None and (ready := states == READY).any():
            values = comparable(self.columns, self.fields.equal, members[ready.repeat(counts)])
            values = values.reshape(np.count_nonzero(ready), self.groups.size, -1)
            states[ready] = np.where((values == values[:, :1]).all(axis=(1, 2)), EQUAL, READY)
        if config.max_deliveries:
            spent = (self.returns[members] >= config.max_deliveries).any(axis=1)
            states[any_member(spent)] = UNDELIVERABLE
        if config.min_version is not None:
            being_filled = any_member(self.missing[members] & self._claimed[members])
            states[full & any_member(self.is_stale(members)) & ~being_filled] = STALE
        return states

    def is_stale(self, slots: Ints) -> Mask:
        path, least = self.fields.version, self._config.min_version
        if path is None or least is None:
            return np.zeros(len(slots), np.bool_)
        known = self.missing[slots] & self.fields.bit(path) == 0
        return np.asarray(is_below(self.columns.take(path, slots), least) & known)

    def _time(self, firsts: Ints, states: NDArrayAny) -> None:
        unready, now = self._unready, clock.now()
        for first, state in zip(firsts.tolist(), states.tolist(), strict=True):
            if NONE < state < READY:
                unready.setdefault(first, now)
            else:
                unready.pop(first, None)
        self._oldest_unready = next(iter(unready.values()), math.inf)

    @property
    def next_timeout(self) -> float:
        return self._oldest_unready + self._config.group_timeout

    def restart_clocks(self) -> None:
        self._unready = OrderedDict.fromkeys(self._unready, clock.now())
        self._time(_NO_SLOTS, _NO_SLOTS)

    def clocks(self) -> OrderedDict[int, float]:
        """When each group that is not ready began, by the slot of its first member."""
        return self._unready

    def resume_clocks(self, clocks: OrderedDict[int, float], old_slots: Ints) -> None:
        """Those of an earlier tracker. Each item has moved from its place in `old_slots`."""
        firsts = old_slots.searchsorted(np.fromiter(clocks, np.int64, len(clocks)))
        self._unready = OrderedDict(zip(firsts.tolist(), clocks.values(), strict=True))
        self._time(_NO_SLOTS, _NO_SLOTS)

    def timed_out(self) -> Ints:
        """The first members of the groups whose time is up."""
        firsts, now = [], clock.now()
        for first, began in self._unready.items():
            if began + self._config.group_timeout > now:
                break
            firsts.append(first)
        return np.array(firsts, np.int64)

    def to_drop(self) -> Ints:
        """The first members of the groups whose state is among DROP_REASONS."""
        firsts = distinct(np.concatenate([_NO_SLOTS, *self._to_drop]))
        self._to_drop = [firsts[self.states[firsts] >= STALE]]
        return self._to_drop[0]

    def whole_groups(self, slots: Ints) -> Ints:
        """These items, and the other members of their groups."""
        return self.groups.members(distinct(self.groups.first_of(slots)))


def is_below(versions: NDArrayAny, least: int) -> Mask:
    """Exact for every dtype, also where it cannot hold `least`."""
    versions = versions.ravel()
    if versions.dtype.kind not in "iu":
        return np.asarray(versions.astype(np.float64) < least)
    bounds = np.iinfo(versions.dtype)
    if not bounds.min < least <= bounds.max:
        return np.full(len(versions), least > bounds.max)
    return np.asarray(versions < versions.dtype.type(least))
