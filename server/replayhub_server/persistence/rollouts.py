"""Late fields, leases, steps and drops as they are stored, in snapshots and journals."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from replayhub.protocol.data.arrays import Array, WirePath, pack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.limits import MAX_LEASE_SECONDS
from replayhub.protocol.rollouts import Drop, LeaseName

from ..core.change import Change, Count, HeldRows, Lease, RolloutChange, Step
from ..core.contents import Contents
from ..core.kernels import is_last
from ..core.rollouts.saved import SavedRollouts
from ..core.rollouts.tracker import READY
from .checks import column, require


class _StoredRows(Struct, forbid_unknown_fields=True):
    ids: Array
    probabilities: Array
    weights: Array


class _StoredLease(Struct, forbid_unknown_fields=True):
    name: LeaseName
    seconds: Annotated[float, Meta(gt=0, le=MAX_LEASE_SECONDS)]
    late: Count | None
    rows: _StoredRows


class _StoredStep(Struct, forbid_unknown_fields=True):
    number: Count
    # Part of the format, but nothing depends on it.
    balance: WirePath | None
    rows: _StoredRows


class StoredRollouts(Struct, omit_defaults=True, forbid_unknown_fields=True):
    # In a Change, for its slots. In a snapshot's manifest, for the first slots of the buffer.
    missing: Array | None = None
    leases: tuple[_StoredLease, ...] = ()
    steps: tuple[_StoredStep, ...] = ()
    ended: tuple[str, ...] = ()
    returned: bool = False
    committed: Count | None = None
    drops: tuple[Drop, ...] = ()
    # Only in a manifest.
    returns: Array | None = None


def to_stored(change: RolloutChange) -> StoredRollouts:
    def rows(held: HeldRows) -> _StoredRows:
        return _StoredRows(*map(pack, held))

    return StoredRollouts(
        None if change.missing is None else pack(change.missing),
        tuple(_StoredLease(n.name, n.seconds, n.late, rows(n.rows)) for n in change.leases),
        tuple(_StoredStep(n.number, None, rows(n.rows)) for n in change.steps),
        tuple(change.ended),
        change.returned,
        change.committed,
        tuple(change.drops),
    )


def from_stored(stored: StoredRollouts, contents: Contents, within: Change) -> RolloutChange:
    change = _holds(stored, contents)
    if stored.missing is not None:
        require(within.rows is not None, "late fields without rows")
        change.missing = _missing(
            stored.missing, within.schema or contents.schema, len(within.slots)
        )
    require(not (change.leases or change.steps) or within.removed is None, "a hold on a removal")
    for hold in change.new_holds:
        found = contents.slots.find(hold.rows.ids)
        require(bool((found >= 0).all()), "a hold on an item that is not there")
        if (tracker := contents.tracker) and not (
            isinstance(hold, Lease) and hold.late is not None
        ):
            # A later `min_version` may have judged them meanwhile, so they need not be ready.
            full = (tracker.states[tracker.groups.first_of(found)] >= READY).all()
            whole = len(tracker.whole_groups(found)) == len(found)
            require(bool(full) and whole, "a hold on part of a group")
    return change


def check_groups_stay_whole(change: Change, contents: Contents) -> None:
    if (tracker := contents.tracker) is None or contents.config.group_by is None:
        return
    leaving = [change.slots[:0] if change.ids is None else change.slots]
    slots = np.concatenate(leaving if change.removed is None else [*leaving, change.removed])
    slots = slots[contents.slots.ids[slots] != 0]
    require(len(tracker.whole_groups(slots)) == len(slots), "the removal of part of a group")


def saved_to_stored(saved: SavedRollouts) -> StoredRollouts | None:
    stored = to_stored(saved.change)
    if saved.missing is not None and saved.returns is not None:
        stored.missing, stored.returns = pack(saved.missing), pack(saved.returns)
    return None if stored == StoredRollouts() else stored


def saved_from_stored(stored: StoredRollouts | None, contents: Contents) -> SavedRollouts:
    """Once the snapshot's items are loaded."""
    stored = stored or StoredRollouts()
    change = _holds(stored, contents)
    for step in change.steps:
        there = (contents.slots.find(step.rows.ids) >= 0).all()
        require(bool(there), "a step with an item that is not there")
    if stored.missing is None or stored.returns is None:
        return SavedRollouts(change)
    used = stored.missing.shape[0] if stored.missing.shape else -1
    require(0 <= used <= contents.config.capacity, "a column that is longer than the buffer")
    missing = _missing(stored.missing, contents.schema, used)
    require(not missing[contents.slots.ids[:used] == 0].any(), "a late field without an item")
    kinds = 1 + len(_late(contents)) if contents.config.max_deliveries else 0
    return SavedRollouts(change, missing, column(stored.returns, "int32", used, kinds))


def _holds(stored: StoredRollouts, contents: Contents) -> RolloutChange:
    holds, size = contents.holds, contents.config.group_size or 1
    leases = [Lease(n.name, n.seconds, n.late, _rows(n.rows)) for n in stored.leases]
    steps = [Step(n.number, _rows(n.rows)) for n in stored.steps]
    names, numbers, ended = {n.name for n in leases}, {n.number for n in steps}, set(stored.ended)
    require(len(names) == len(leases) and not names & holds.leases.keys(), "a lease twice")
    require(len(numbers) == len(steps) and not numbers & holds.steps.keys(), "a step twice")
    require(len(ended) == len(stored.ended) and ended <= holds.leases.keys(), "an unknown lease")
    require(
        all(n.late is None or n.late < len(_late(contents)) for n in leases), "an unknown field"
    )
    require(all(len(n.rows.ids) % size == 0 for n in steps), "a step with part of a group")
    return RolloutChange(
        None, leases, steps, stored.ended, stored.returned, stored.committed, stored.drops
    )


def _rows(stored: _StoredRows) -> HeldRows:
    ids = column(stored.ids, "int64", count := stored.ids.data.nbytes // 8)
    require(bool(is_last(ids).all()), "an item that is held twice")
    chances = column(stored.probabilities, "float64", count)
    return HeldRows(ids, chances, column(stored.weights, "float32", count))


def _late(contents: Contents) -> tuple[object, ...]:
    return contents.columns.layout.rollout_fields.late


def _missing(packed: Array, schema: Schema | None, count: int) -> NDArrayAny:
    every_bit = (1 << len(schema.late if schema else ())) - 1
    missing = column(packed, np.min_scalar_type(every_bit).name, count)
    require(int(missing.max(initial=0)) <= every_bit, "an unknown late field")
    return missing
