"""The timed loops, the same for every contender. Needs only NumPy, as Reverb's side uses it too."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from machinery import work

SECONDS = 0.4
# Untimed steps, which open connections and bring prefetching to its steady state.
LEAD_IN = 10
AUDITED = 4
COMPUTE = 0.002
_MOST_STEPS = 1 << 18
_DISTINCT_STEPS = 1000
# Takes a batch, its size, and optionally `thorough`.
Check = Callable[..., None]


class Learner(NamedTuple):
    # Returns a batch and its ids.
    take: Callable[[], tuple[Any, Any]]
    # Takes ids and their new priorities. A learner that samples uniformly has none.
    give: Callable[[Any, Any], object] | None
    # Takes every id and priority that was given, in order, and raises unless they were applied.
    confirm: Callable[[Any, Any], None] | None
    # Waits until every priority is applied.
    flush: Callable[[], object] = lambda: None


class Writer(NamedTuple):
    put: Callable[[Any], object]
    # Waits until every item is stored.
    flush: Callable[[], object]
    # Raises unless this many items came, where the last has this number.
    confirm: Callable[[int, float], None]


# Each round opens its own, so that nothing prefetches during another contender's turn.
OpenLearner = Callable[[int], AbstractContextManager[Learner]]
OpenWriter = Callable[[], AbstractContextManager[Writer]]


@functools.cache
def _priorities(n: int) -> Any:
    return np.random.default_rng(0).random((_DISTINCT_STEPS, n)) + 0.01


@functools.cache
def _id_log(n: int) -> Any:
    """Reused, and filled with copies, so that no batch outlives its step and no page is new."""
    return np.zeros((_MOST_STEPS, n), np.int64)


def spin(seconds: float) -> None:
    """Computes, because a learner that slept would lend its core to the server."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _steps(
    learner: Learner, n: int, check: Check, compute: Callable[[], object] | None
) -> Iterator[float]:
    """Takes a step for each value: the seconds that it spent in the contender's calls.

    The first few batches must be right in full, and all different.
    """
    clock, log, seen = time.perf_counter, _id_log(n), set()
    take, give = learner.take, learner.give
    for step, priorities in enumerate(itertools.cycle(_priorities(n))):
        asked = clock()
        batch, ids = take()
        received = clock()
        if step < AUDITED:
            check(batch, n, thorough=True)
            seen.add(batch["action"].tobytes())
            if len(seen) <= step:
                raise AssertionError("the same batch came twice")
        else:
            check(batch, n)
        if give:
            log[step] = ids
        if compute:
            compute()
        computed = clock()
        if give:
            give(ids, priorities)
        yield received - asked + clock() - computed


def learn(
    opener: OpenLearner,
    n: int,
    check: Check,
    seconds: float,
    compute: Callable[[], object] | None = None,
    meter: Callable[[], Any] = time.perf_counter,
) -> tuple[list[float], Any]:
    """Returns each step's seconds in calls, and how far `meter` went during those steps."""
    with opener(n) as learner:
        steps, waits = _steps(learner, n, check, compute), []
        for _ in range(AUDITED + LEAD_IN):
            next(steps)
        before, started = meter(), time.perf_counter()
        while (stopped := time.perf_counter()) < started + seconds:
            waits.append(next(steps))
        learner.flush()
        waits[-1] += time.perf_counter() - stopped
        used = meter() - before
        if learner.give:
            ids = _id_log(n)[: AUDITED + LEAD_IN + len(waits)].ravel()
            learner.confirm(ids, np.resize(_priorities(n), len(ids)))
    return waits, used


def latest(ids: Any, priorities: Any) -> tuple[Any, Any]:
    """The distinct ids in ascending order, and the last priority that each was given."""
    distinct, places = np.unique(ids[::-1], return_index=True)
    return distinct, priorities[::-1][places]


def step_rate(
    opener: OpenLearner, n: int = 256, check: Check = work.check, seconds: float = SECONDS
) -> float:
    waits, took = learn(opener, n, check, seconds)
    return len(waits) / took


def microseconds_in_calls(opener: OpenLearner) -> float:
    """The mean for a step, of a learner that computes between sampling and updating."""
    waits, _ = learn(opener, 256, work.check, SECONDS, functools.partial(spin, COMPUTE))
    return 1e6 * sum(waits) / len(waits)


def item_rate(opener: OpenWriter, calls: Sequence[work.Columns]) -> float:
    """Repeats the calls for a round, and stops the clock once everything is stored."""
    numbers = np.concatenate([np.ravel(call["reward"]) for call in calls])
    with opener() as writer:
        put, count = writer.put, 0
        started = time.perf_counter()
        while time.perf_counter() < started + SECONDS:
            for call in calls:
                put(call)
            count += len(numbers)
        writer.flush()
        took = time.perf_counter() - started
        writer.confirm(count, numbers[-1])
    return count / took
