"""cpprb in a Ray actor, with calls in flight as `batches()` has."""

import contextlib
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import isolation
import peer_cpprb
from loops import Learner

IN_FLIGHT = 4


class Replay:
    def __init__(self, capacity: int) -> None:
        self._buffer = peer_cpprb.filled(capacity)
        self._updates = 0

    def update(self, indexes: Any, priorities: Any) -> None:
        # cpprb refuses the read-only arrays that Ray hands over.
        self._buffer.update_priorities(indexes.copy(), priorities.copy())
        self._updates += len(indexes)

    def step(self, n: int, *update: Any) -> dict[str, Any]:
        if update:
            self.update(*update)
        return self._buffer.sample(n, beta=0.4)

    def updates(self) -> int:
        return self._updates


@contextlib.contextmanager
def actor(capacity: int) -> Iterator[Any]:
    isolation.require()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's workers inherit it, and import this module by its name.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    import ray

    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        # "local" never joins a cluster that is running already.
        ray.init(
            "local",
            include_dashboard=False,
            logging_level="error",
            log_to_driver=False,
            object_store_memory=256 << 20,
            _temp_dir=folder,
        )
        try:
            handle = ray.remote(enable_task_events=False)(Replay).remote(capacity)
            ray.get(handle.updates.remote())
            yield handle
        finally:
            ray.shutdown()


@contextlib.contextmanager
def learning(handle: Any, n: int) -> Iterator[Learner]:
    import ray

    flights = deque(handle.step.remote(n) for _ in range(IN_FLIGHT))

    def take() -> tuple[Any, Any]:
        batch = ray.get(flights.popleft())
        return batch, batch["indexes"]

    yield Learner(
        take,
        lambda ids, priorities: flights.append(handle.step.remote(n, ids, priorities)),
        lambda: ray.get(flights[-1]),
        lambda: ray.get(handle.updates.remote()),
    )
