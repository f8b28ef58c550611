"""cpprb, in the caller's process."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from cpprb import PrioritizedReplayBuffer

from machinery.loops import Learner, Writer
from machinery.work import chunks, items

ALPHA, EPSILON = 0.6, 1e-6
_READ_BACK = 50_000


def filled(capacity: int) -> PrioritizedReplayBuffer:
    fields = {
        name: {"shape": column.shape[1:] or 1, "dtype": column.dtype}
        for name, column in items(0, 1).items()
    }
    # The plain class won: check_for_update and MPPrioritizedReplayBuffer are both slower, and
    # float32 priorities gain nothing.
    buffer = PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, eps=EPSILON)
    for columns in chunks(capacity):
        buffer.add(**columns)
    return buffer


def confirm_priorities(buffer: PrioritizedReplayBuffer, indexes: Any, priorities: Any) -> None:
    """cpprb has no counter, and shows priorities only through the weights of a sample."""
    last = np.zeros(buffer.get_buffer_size())
    last[indexes] = priorities
    batch = buffer.sample(_READ_BACK, beta=1.0)
    given = last[batch["indexes"]]
    # With that beta, weight times mass is the same for every item.
    products = (batch["weights"] * (given + EPSILON) ** ALPHA)[given > 0]
    if not np.allclose(products, products[0], rtol=1e-4, atol=0):
        raise AssertionError("an item does not have the last priority that it was given")


@contextlib.contextmanager
def learning(buffer: PrioritizedReplayBuffer, n: int) -> Iterator[Learner]:
    def take() -> tuple[Any, Any]:
        batch = buffer.sample(n, beta=0.4)
        return batch, batch["indexes"]

    yield Learner(take, buffer.update_priorities, partial(confirm_priorities, buffer))


@contextlib.contextmanager
def writing(buffer: PrioritizedReplayBuffer) -> Iterator[Writer]:
    before, capacity = buffer.get_next_index(), buffer.get_buffer_size()

    def confirm(count: int, last: float) -> None:
        end = buffer.get_next_index()
        newest = buffer.get_all_transitions()["reward"][end - 1, 0]
        if end != (before + count) % capacity or newest != last:
            raise AssertionError("not every item arrived")

    yield Writer(lambda columns: buffer.add(**columns), lambda: None, confirm)
