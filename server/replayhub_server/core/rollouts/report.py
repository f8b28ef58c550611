"""Says where a buffer's groups stand: in numbers for `info()`, and in words for those who wait."""

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import dotted
from replayhub.protocol.errors import counted
from replayhub.protocol.messages import RolloutInfo, Versions

from ..change import Counters
from ..kernels import pieces
from .groups import Groups
from .holds import Holds
from .tracker import IN_STEP, LEASED, OPEN, READY, UNSCORED, Tracker

# Items are counted by version only up to these numbers, since `info()` runs on the event loop.
_MOST_COUNTED, _MOST_VERSIONS = 1 << 18, 256


def rollout_info(tracker: Tracker, holds: Holds, versions: Versions | None) -> RolloutInfo:
    counts = tracker.counts.tolist()
    return RolloutInfo(
        open_groups=counts[OPEN],
        unscored_groups=counts[UNSCORED],
        ready_groups=counts[READY],
        missing=dict(zip(map(dotted, tracker.fields.late), tracker.lacking, strict=True)),
        reserved=tracker.groups.reserved if tracker.reserves_slots else 0,
        leases=len(holds.leases),
        leased_items=holds.leased_items,
        steps=len(holds.steps),
        step_items=holds.step_items,
        committed_step=holds.committed,
        versions=versions,
    )


def version_spread(tracker: Tracker) -> Versions | None:
    """Versions that are floats are rounded down, and those that are not finite left out."""
    if (path := tracker.fields.version) is None:
        return None
    slots, column = tracker.slots, tracker.columns.array(path).reshape(-1)
    used, bit = slots.high_water, tracker.fields.bit(path)
    parts = []
    for piece in pieces(used):
        known = slots.ids[piece] != 0
        if bit:
            known &= tracker.missing[piece] & bit == 0
        versions = column[piece][known]
        if versions.dtype.kind not in "iu":
            versions = np.floor(versions.astype(np.float64))
            versions = versions[np.abs(versions) < 2.0**63].astype(np.int64)
        if len(versions):
            parts.append(versions if used <= _MOST_COUNTED else _extremes(versions))
    if not parts:
        return None
    values, counts = np.unique(np.concatenate(parts), return_counts=True)
    spread = Versions(int(values[0]), int(values[-1]), [])
    if used <= _MOST_COUNTED and len(values) <= _MOST_VERSIONS:
        spread.counts = list(zip(values.tolist(), counts.tolist(), strict=True))
    return spread


def _extremes(values: NDArrayAny) -> NDArrayAny:
    return np.array([values.min(), values.max()])


def describe_the_rest(tracker: Tracker, holds: Holds, counters: Counters) -> str:
    """What the items that cannot be drawn wait for, as a clause to append."""
    counts, unit = tracker.counts.tolist(), unit_of(tracker)
    clauses = []
    if counts[OPEN]:
        lacking = counted(tracker.groups.reserved, "more member")
        clauses.append(f"{counted(counts[OPEN], 'group')} open, waiting for {lacking}")
    if counts[UNSCORED]:
        late = zip(tracker.fields.late, tracker.lacking, tracker.unfilled, strict=True)
        # The leases tell a slow worker from none.
        names = " or ".join(
            f"{dotted(path)!r} ({count - free.size:,} of {counted(count, 'item')} leased for it)"
            for path, count, free in late
            if count
        )
        clauses.append(f"{counted(counts[UNSCORED], unit)} unscored, waiting for {names}")
    if counts[LEASED]:
        clauses.append(f"{counted(counts[LEASED], unit)} leased, waiting for ack()")
    if counts[IN_STEP]:
        steps = counted(len(holds.steps), "step")
        clauses.append(f"{counted(counts[IN_STEP], unit)} in {steps}, waiting for commit_step()")
    if dropped := [f"{count:,} {reason}" for reason, count in counters.drops().items() if count]:
        clauses.append(f"dropped so far: {', '.join(dropped)}")
    return "".join(f"; {clause}" for clause in clauses)


def unit_of(tracker: Tracker) -> str:
    return "group" if isinstance(tracker.groups, Groups) else "item"
