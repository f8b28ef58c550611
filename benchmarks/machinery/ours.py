"""ReplayHub as a contender, with the defaults that users get."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import replayhub
from machinery.loops import Learner, Writer
from machinery.work import Columns


def filled(
    client: replayhub.Client, name: str, capacity: int, chunks: Iterable[Columns], **options: Any
) -> replayhub.Buffer:
    buffer = client.create_buffer(name, kind="prioritized", capacity=capacity, **options)
    for columns in chunks:
        buffer.extend(columns)
    if len(buffer) != capacity:
        raise AssertionError("the buffer is not full")
    return buffer


def _updates(buffer: replayhub.Buffer, evicting: bool = False) -> int:
    """Only beside writers may an update come too late. Those are cheaper."""
    info = buffer.info()
    return info.priority_updates + evicting * info.stale_updates


@contextlib.contextmanager
def through_batches(buffer: replayhub.Buffer, n: int, evicting: bool = False) -> Iterator[Learner]:
    with buffer.batches(n) as batches:

        def take() -> tuple[Any, Any]:
            batch = next(batches)
            return batch, batch.ids

        yield Learner(
            take, batches.update_priorities, batches.flush, lambda: _updates(buffer, evicting)
        )


@contextlib.contextmanager
def through_plain_calls(buffer: replayhub.Buffer, n: int) -> Iterator[Learner]:
    def take() -> tuple[Any, Any]:
        batch = buffer.sample(n)
        return batch, batch.ids

    yield Learner(take, buffer.update_priorities, updates=lambda: _updates(buffer))


@contextlib.contextmanager
def writing(buffer: replayhub.Buffer, method: str) -> Iterator[Writer]:
    before = buffer.info().inserted

    def confirm(count: int, last: float) -> None:
        newest = buffer.get(buffer.ids()[-1:])["reward"][0]
        if buffer.info().inserted - before != count or newest != last:
            raise AssertionError("not every item arrived")

    with buffer.writer() as writer:
        yield Writer(getattr(writer, method), writer.flush, confirm)
