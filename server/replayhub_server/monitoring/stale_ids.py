"""Tells ids that were never right from ids whose items have been removed."""

from replayhub.protocol.data.values import NO_ID
from replayhub.protocol.errors import counted
from replayhub.protocol.problems import Problem

from ..core.change import Counters
from ..core.contents import Contents
from ..core.kernels import Ints

# Serials start at the microseconds since 2025, which passed this in the first two hours.
_LEAST_ID = 1 << 32
# How many stale calls make a run. Once items have gone, it must outlast the deepest prefetch.
_RUN_IN_NEW_BUFFER, _RUN = 10, 40


def narrowing(contents: Contents, ids: Ints, stale: int) -> Problem | None:
    ids = ids[ids != NO_ID]
    small = ids[ids < _LEAST_ID]
    # A server whose clock is years behind does give small ids.
    if len(small) and (contents.slots.find(small[:1024]) < 0).all():
        how = f"such as {small[0]}: they were narrowed to int32, or are positions and not ids"
    elif len(ids) and (stale or len(ids) > 1) and not len(small) and _fit_float32(ids):
        how = f"such as {ids[0]}: they were rounded to float32, and name no item or a wrong one"
    else:
        return None
    return Problem(
        "narrowed-ids",
        f"buffer {contents.name!r} got ids that it did not give, {how}. Casting back to int64 "
        "does not restore the lost bits; keep batch.ids as a NumPy int64 array, out of JAX "
        "(which narrows them unless jax_enable_x64 is set) and out of casts of the whole batch",
    )


def _fit_float32(ids: Ints) -> bool:
    """Fewer than one real id in a million does."""
    # Divided by its lowest set bit, a number is its significant bits.
    return bool((ids // (ids & -ids) < 1 << 24).all())


class StaleRun:
    """Consecutive updates that are nearly all stale, while too little is removed to explain it."""

    def __init__(self, *, new: bool) -> None:
        self.problem: Problem | None = None
        self._new = new
        # The counters before the run.
        self._before = Counters()
        self._calls = self._live = self._stale = 0
        self._excused = 0

    def check(self, contents: Contents, live: int, stale: int) -> Problem | None:
        counters = contents.counters
        if not (live or stale):
            return None
        if stale and self._excused + stale <= _unfilled_at_most(contents):
            self._excused += stale
        elif stale >= 9 * live:
            if not self._calls:
                self._live = self._stale = 0
            self._calls += 1
            self._live += live
            self._stale += stale
            if self.problem is not None:
                return self.problem
            removed = _removed(counters) - _removed(self._before)
            if 10 * removed < contents.slots.size and 2 * removed < self._stale:
                untouched = self._new and not _removed(counters)
                if self._calls >= (_RUN_IN_NEW_BUFFER if untouched else _RUN):
                    self.problem = self._describe(contents.name, removed)
                return self.problem
        self._before, self._calls, self.problem = counters, 0, None
        return None

    def _describe(self, buffer: str, removed: int) -> Problem:
        gone = counted(removed, "item was", "items were")
        return Problem(
            "stale-updates",
            f"buffer {buffer!r} found {self._stale:,} of {self._stale + self._live:,} ids stale in "
            f"{self._calls} updates in a row, while only {gone} evicted or "
            "removed, so these updates change almost nothing. The ids may be another buffer's, "
            "be left from long ago, or have been narrowed or changed on the way; pass the "
            "batch.ids of a recent sample, as int64",
        )


def _unfilled_at_most(contents: Contents) -> int:
    """Each late field of a removed item may still be sent, however long after the removal."""
    counters = contents.counters
    late = sum(field.late for field in contents.schema.fields.values()) if contents.schema else 0
    return late * (counters.evicted + counters.deleted + counters.dropped_items)


def _removed(counters: Counters) -> int:
    return counters.evicted + counters.deleted + counters.consumed + counters.dropped_items
