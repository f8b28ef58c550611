"""The changes that no request asks for: dropping groups, and ending leases that have run out."""

from replayhub.protocol.limits import MAX_DROPS
from replayhub.protocol.messages import DropReason

from ..change import Change, RolloutChange
from ..contents import Contents
from ..kernels import Ints
from ..rollouts.drop_log import record_drops
from ..rollouts.keys import shown_keys
from ..rollouts.tracker import DROP_REASONS, Tracker


def plan_judged(contents: Contents) -> Change | None:
    """Drop the groups that the tracker has judged, for one of the reasons at a time."""
    if (tracker := contents.tracker) is None or not tracker.must_drop:
        return None
    firsts = tracker.to_drop()
    states = tracker.states[firsts]
    state = int(states.min())
    return _drop(contents, tracker, firsts[states == state], DROP_REASONS[state])


def plan_overdue(contents: Contents) -> Change | None:
    if (tracker := contents.tracker) is None:
        return None
    if expired := [lease.name for lease in contents.holds.expired()]:
        return Change(contents.counters, rollouts=RolloutChange(ended=expired, returned=True))
    firsts = tracker.timed_out()
    return _drop(contents, tracker, firsts, "timeout") if len(firsts) else None


def _drop(contents: Contents, tracker: Tracker, firsts: Ints, reason: DropReason) -> Change:
    ids, path = contents.slots.ids, tracker.fields.key
    logged = firsts[ids[firsts].argsort(kind="stable")[-MAX_DROPS:]]
    keys = ids[logged].tolist() if path is None else shown_keys(contents.columns, path, logged)
    members = tracker.groups.members(firsts)
    counters, drops = record_drops(
        contents.drop_log, contents.counters, reason, len(firsts), len(members), keys
    )
    return Change(counters, removed=members, rollouts=RolloutChange(drops=drops))
