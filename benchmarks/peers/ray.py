"""cpprb in a Ray actor, with calls in flight as `batches()` has."""

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from machinery.loops import Learner, OpenLearner, step_rate
from peers import cpprb, starting
from peers.ray_cluster import cluster


class Replay:
    def __init__(self, capacity: int) -> None:
        self._buffer = cpprb.filled(capacity)
        self._updates = 0

    def step(self, n: int, indexes: Any = None, priorities: Any = None) -> dict[str, Any]:
        """An update and a sample in one call, since Ray's cost is by the call."""
        if indexes is not None:
            # Ray hands over read-only arrays.
            self._buffer.update_priorities(indexes.copy(), priorities.copy())
            self._updates += len(indexes)
        return self._buffer.sample(n, beta=0.4)

    def start_count(self) -> None:
        self._updates = 0

    def confirm(self, indexes: Any, priorities: Any) -> None:
        if self._updates != len(indexes):
            raise AssertionError(f"{self._updates:,} of {len(indexes):,} priority updates arrived")
        cpprb.confirm_priorities(self._buffer, indexes, priorities)


@contextlib.contextmanager
def actor(capacity: int) -> Iterator[Any]:
    with cluster():
        import ray

        handle = ray.remote(enable_task_events=False)(Replay).remote(capacity)
        ray.get(handle.start_count.remote())
        yield handle


@contextlib.contextmanager
def _learning(handle: Any, in_flight: int, n: int) -> Iterator[Learner]:
    import ray

    ray.get(handle.start_count.remote())
    flights = deque(handle.step.remote(n) for _ in range(in_flight))

    def take() -> tuple[Any, Any]:
        batch = ray.get(flights.popleft())
        return batch, batch["indexes"]

    yield Learner(
        take,
        lambda ids, priorities: flights.append(handle.step.remote(n, ids, priorities)),
        lambda ids, priorities: ray.get(handle.confirm.remote(ids, priorities)),
        lambda: ray.get(flights[-1]),
    )


def learner(handle: Any) -> OpenLearner:
    depths = {f"{depth} in flight": partial(_learning, handle, depth) for depth in (2, 4, 8)}
    return starting.best("Ray", step_rate, depths)
