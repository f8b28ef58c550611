"""cpprb, in the caller's process."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cpprb import PrioritizedReplayBuffer

from machinery.loops import Learner, Writer
from machinery.work import chunks, items


def filled(capacity: int) -> PrioritizedReplayBuffer:
    fields = {
        name: {"shape": column.shape[1:] or 1, "dtype": column.dtype}
        for name, column in items(0, 1).items()
    }
    # The plain class won: check_for_update and MPPrioritizedReplayBuffer are both slower, and
    # float32 priorities gain nothing.
    buffer = PrioritizedReplayBuffer(capacity, fields, alpha=0.6, eps=1e-6)
    for columns in chunks(capacity):
        buffer.add(**columns)
    return buffer


@contextlib.contextmanager
def learning(buffer: PrioritizedReplayBuffer, n: int) -> Iterator[Learner]:
    def take() -> tuple[Any, Any]:
        batch = buffer.sample(n, beta=0.4)
        return batch, batch["indexes"]

    yield Learner(take, buffer.update_priorities)


@contextlib.contextmanager
def writing(buffer: PrioritizedReplayBuffer) -> Iterator[Writer]:
    before, capacity = buffer.get_next_index(), buffer.get_buffer_size()

    def confirm(count: int, last: float) -> None:
        end = buffer.get_next_index()
        newest = buffer.get_all_transitions()["reward"][end - 1, 0]
        if end != (before + count) % capacity or newest != last:
            raise AssertionError("not every item arrived")

    yield Writer(lambda columns: buffer.add(**columns), lambda: None, confirm)
