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
# Takes a batch, its size, and optionally `thorough`.
Check = Callable[..., None]


class Learner(NamedTuple):
    # Returns a batch and its ids.
    take: Callable[[], tuple[Any, Any]]
    # Takes ids and their new priorities.
    give: Callable[[Any, Any], object]
    # Waits until every priority is applied.
    flush: Callable[[], object] = lambda: None
    # Where a contender counts them, the priorities that it has applied.
    updates: Callable[[], int] | None = None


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
def _priorities(n: int) -> list[Any]:
    return list(np.random.default_rng(0).random((1000, n)) + 0.01)


def _steps(learner: Learner, n: int, check: Check, compute: float) -> Iterator[float]:
    """Takes a step for each value: the seconds that it spent in the contender's calls."""
    clock = time.perf_counter
    for priorities in itertools.cycle(_priorities(n)):
        asked = clock()
        batch, ids = learner.take()
        received = clock()
        check(batch, n)
        # Spins, because a learner that slept would lend its core to the server.
        while (computed := clock()) < received + compute:
            pass
        learner.give(ids, priorities)
        yield received - asked + clock() - computed


def _audit(learner: Learner, n: int, check: Check, steps: int) -> None:
    """Untimed steps, whose batches must be right in full, and all different."""
    seen = set()

    def audit(batch: Any, n: int) -> None:
        check(batch, n, thorough=True)
        seen.add(batch["action"].tobytes())

    list(itertools.islice(_steps(learner, n, audit, 0), steps))
    if len(seen) != steps:
        raise AssertionError("the same batch came twice")


def learn(
    opener: OpenLearner, n: int, check: Check, seconds: float, compute: float = 0
) -> tuple[list[float], float]:
    """Returns each step's seconds in calls, and the seconds that all of it took."""
    with opener(n) as learner:
        before = learner.updates() if learner.updates else 0
        _audit(learner, n, check, AUDITED)
        steps, waits = _steps(learner, n, check, compute), []
        for _ in range(LEAD_IN):
            next(steps)
        started = time.perf_counter()
        while (stopped := time.perf_counter()) < started + seconds:
            waits.append(next(steps))
        learner.flush()
        ended = time.perf_counter()
        waits[-1] += ended - stopped
        if learner.updates and learner.updates() - before != (AUDITED + LEAD_IN + len(waits)) * n:
            raise AssertionError("not every priority update arrived")
    return waits, ended - started


def step_rate(
    opener: OpenLearner, n: int = 256, check: Check = work.check, seconds: float = SECONDS
) -> float:
    waits, took = learn(opener, n, check, seconds)
    return len(waits) / took


def microseconds_in_calls(opener: OpenLearner) -> float:
    """The mean for a step, of a learner that computes between sampling and updating."""
    waits, _ = learn(opener, 256, work.check, SECONDS, COMPUTE)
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
