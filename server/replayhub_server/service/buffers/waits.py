"""Who waits at a buffer, why and for how long."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from replayhub.protocol.errors import counted, with_subject

from ...monitoring.activity import clock
from ...monitoring.words import duration
from ..attempts import BEHIND_JOB, IN_JOB, IN_LINE, NEEDS_JOB
from ..waiting import Waiter, WaitQueue
from .buffer_service import BufferService

# A shorter wait is told of only if such waits take most of the time. It is also how long the next
# request of a wait that takes several may be on its way.
_MOMENT_SECONDS = 0.25
# Of names, and of reasons.
_MOST_LISTED = 3
_BEING_SERVED = (None, IN_JOB, IN_LINE, NEEDS_JOB)


class _Kind(NamedTuple):
    queue: WaitQueue
    role: str
    goal: str
    # What the reasons mean by "it".
    subject: str


class _Wait(NamedTuple):
    since: float
    reason: str
    # The caller itself may be busy with something else.
    prefetching: bool = False


def who_waits(service: BufferService) -> list[str]:
    """One lower-case clause for each kind of waiter. A process counts once in each."""
    is_shard = service.loaded is not None and service.loaded.config.shard is not None
    own, whole = ("this shard", "the whole buffer") if is_shard else ("the buffer", "the buffer")
    kinds = (
        _Kind(service.samples, "learner", "for a batch", own),
        _Kind(service.shard_waits, "learner", "for a batch", whole),
        _Kind(service.steps, "learner", "for a step", own),
        _Kind(service.late, "worker", "for items to fill in", whole),
        _Kind(service.stores, "writer", "to store", own),
        _Kind(service.shard_stores, "writer", "to store", whole),
    )
    now = clock()
    clauses = ("; ".join(_long_waits(kind, now)) or _short_waits(kind, now) for kind in kinds)
    return [clause for clause in clauses if clause]


def _by_sender(queue: WaitQueue, now: float) -> dict[str, _Wait]:
    """Each process's longest wait, or else what it prefetches. They keep their order in line."""
    waits: dict[str, _Wait] = {}
    for waiter in queue.waiters:
        if (reason := _holds_up(queue, waiter)) is not None:
            wait = _Wait(_since(waiter), reason, waiter.waiting_since is None)
            known = waits.get(waiter.sender, wait)
            waits[waiter.sender] = min(known, wait, key=lambda one: (one.prefetching, one.since))
    for sender, ended in queue.ended.unserved.items():
        if now - ended.ended_at < _MOMENT_SECONDS:
            waits.setdefault(sender, _Wait(ended.since, ended.reason))
    return {sender: wait for sender, wait in waits.items() if now - wait.since >= _MOMENT_SECONDS}


def _since(waiter: Waiter) -> float:
    return waiter.since if waiter.waiting_since is None else waiter.waiting_since


def _holds_up(queue: WaitQueue, waiter: Waiter) -> str | None:
    """None if the server is at work on the request, or about to be."""
    leader = queue.leader(waiter)
    if leader.blocked is IN_JOB and leader is not waiter:
        return BEHIND_JOB.reason
    return (
        None if leader.blocked is None or leader.blocked in _BEING_SERVED else leader.blocked.reason
    )


def _long_waits(kind: _Kind, now: float) -> Iterator[str]:
    alike: defaultdict[tuple[bool, str], dict[str, float]] = defaultdict(dict)
    for sender, wait in _by_sender(kind.queue, now).items():
        alike[wait.prefetching, wait.reason][sender] = now - wait.since
    groups = sorted(alike.items(), key=lambda group: group[0][0])
    for (prefetching, reason), seconds in groups[:_MOST_LISTED]:
        several, reason = len(seconds) > 1, with_subject(reason, kind.subject)
        names, longest = _names(seconds), "up to " * several + duration(max(seconds.values()))
        who = f"the {kind.role} at {names} has"
        if several:
            who = f"{counted(len(seconds), kind.role)} ({names}) have"
        if prefetching:
            yield f"{who} been trying for {longest} to prefetch a batch, but {reason}"
        elif several and kind.queue.ordered():
            yield f"{who} waited {longest} {kind.goal}, and the first in line waits as {reason}"
        else:
            yield f"{who} waited {longest} {kind.goal}, as {reason}"
    if rest := sum(len(seconds) for _, seconds in groups[_MOST_LISTED:]):
        yield f"{counted(rest, f'more {kind.role} has', f'more {kind.role}s have')} other reasons"


def _short_waits(kind: _Kind, now: float) -> str | None:
    last, share = kind.queue.ended.last_short, kind.queue.ended.short_share
    if last is None or now - last.ended_at > 2 * _MOMENT_SECONDS or share < 0.5:
        return None
    return (
        f"most of the time a {kind.role} is waiting briefly {kind.goal}, last the one at "
        f"{last.sender}, as {with_subject(last.reason, kind.subject)}"
    )


def _names(senders: Iterable[str]) -> str:
    *names, last = distinct = list(dict.fromkeys(senders))
    if len(distinct) > _MOST_LISTED:
        names, last = names[:_MOST_LISTED], f"{len(distinct) - _MOST_LISTED:,} more"
    return f"{', '.join(names)} and {last}" if names else last


def waiting_requests(service: BufferService) -> list[str]:
    """For `info()`: a sentence for each queue, which counts every request that is unanswered."""
    return [_requests_in(queue) for queue in service.queues.in_use()]


def _requests_in(queue: WaitQueue) -> str:
    waiters = queue.waiters
    count, senders = counted(len(waiters), "request"), _names(w.sender for w in waiters)
    longest = "up to " * (len(waiters) > 1) + duration(clock() - min(map(_since, waiters)))
    reasons = Counter(queue.reason(waiter) for waiter in queue.eligible())
    if len(reasons) > 1:
        listed = list(reasons.items())[:_MOST_LISTED]
        why = "; ".join(f"for {n:,} of them, {reason}" for reason, n in listed)
    else:
        why = "for the first in line, " * (reasons.total() < len(waiters)) + next(iter(reasons))
    return f"{queue.lacking} for {count} (of {senders}) after {longest}: {why}"
