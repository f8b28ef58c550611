"""ReplayHub as a contender, with the defaults that users get."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import replayhub
from machinery.loops import Learner, Writer, latest
from machinery.work import Columns

# Few, since a large reply would add to the memory that some benchmarks measure.
_READ_BACK = 1024


def filled(
    client: replayhub.Client, name: str, capacity: int, chunks: Iterable[Columns], **options: Any
) -> replayhub.Buffer:
    buffer = client.create_buffer(name, kind="prioritized", capacity=capacity, **options)
    for columns in chunks:
        buffer.extend(columns)
    if len(buffer) != capacity:
        raise AssertionError("the buffer is not full")
    return buffer


def _confirming(buffer: replayhub.Buffer, evicting: bool = False) -> Callable[[Any, Any], None]:
    """Counts the updates from now on, and reads the last of them back."""

    def count() -> int:
        # Only beside writers may an update come too late. Those are cheaper.
        info = buffer.info()
        return info.priority_updates + evicting * info.stale_updates

    def confirm(ids: Any, priorities: Any) -> None:
        if (applied := count() - before) != len(ids):
            raise AssertionError(f"{applied:,} of {len(ids):,} priority updates arrived")
        ids, priorities = latest(ids[-_READ_BACK:], priorities[-_READ_BACK:])
        held = buffer.get(ids, fields=["reward"])
        if not np.array_equal(held.priorities, priorities[np.searchsorted(ids, held.ids)]):
            raise AssertionError("an item does not have the last priority that it was given")

    before = count()
    return confirm


@contextlib.contextmanager
def through_batches(
    buffer: replayhub.Buffer, n: int, evicting: bool = False, **options: Any
) -> Iterator[Learner]:
    confirm = _confirming(buffer, evicting)
    with buffer.batches(n, **options) as batches:

        def take() -> tuple[Any, Any]:
            batch = next(batches)
            return batch, batch.ids

        yield Learner(take, batches.update_priorities, confirm, batches.flush)


@contextlib.contextmanager
def through_plain_calls(buffer: replayhub.Buffer, n: int) -> Iterator[Learner]:
    def take() -> tuple[Any, Any]:
        batch = buffer.sample(n)
        return batch, batch.ids

    yield Learner(take, buffer.update_priorities, _confirming(buffer))


@contextlib.contextmanager
def writing(buffer: replayhub.Buffer, method: str) -> Iterator[Writer]:
    before = buffer.info().inserted

    def confirm(count: int, last: float) -> None:
        newest = buffer.get(buffer.ids()[-1:])["reward"][0]
        if buffer.info().inserted - before != count or newest != last:
            raise AssertionError("not every item arrived")

    with buffer.writer() as writer:
        yield Writer(getattr(writer, method), writer.flush, confirm)
