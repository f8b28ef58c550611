"""Reverb's learner and actor, in Reverb's environment. Each line of input asks for one turn."""

import collections
import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer

from machinery import atari, isolation, loops, work
from machinery.work import Columns

PutAndFlush = tuple[Callable[[Columns], None], Callable[[], None]]
ITEM = np.dtype([(name, rows.dtype, rows.shape[1:]) for name, rows in work.items(0, 1).items()])


class Layout(NamedTuple):
    """How an item becomes Reverb's columns, and how a batch of them becomes fields again."""

    items: Callable[[int], Iterable[Columns]]
    pack: Callable[[Columns], Columns]
    unpack: Callable[[Columns], Any]


def _small(count: int) -> Iterator[Columns]:
    for columns in work.chunks(count):
        yield from work.rows(columns)


def _pack(item: Columns) -> Columns:
    return {"item": np.frombuffer(b"".join([field.tobytes() for field in item.values()]), np.uint8)}


def _stack(item: Columns) -> Columns:
    rest = {name: value for name, value in item.items() if name not in ("obs", "next_obs")}
    return {"frames": np.concatenate([item["obs"], item["next_obs"][-1:]]), **rest}


def _unstack(batch: Columns) -> Columns:
    return {"obs": batch["frames"][:, :4], "next_obs": batch["frames"][:, 1:], **batch}


LAYOUTS = {
    "fields": Layout(_small, lambda item: item, lambda batch: batch),
    "packed": Layout(_small, _pack, lambda batch: batch["item"].view(ITEM)[:, 0]),
    # One array of five frames, with obs and next_obs as views of it, beat two stacks of four. It
    # also beat a step for each frame, which items share: that takes less memory, but more time.
    "atari": Layout(lambda count: atari.benchmark_play().items(0, count), _stack, _unstack),
}


@functools.cache
def _example(table: str) -> Columns:
    return LAYOUTS[table].pack(next(iter(LAYOUTS[table].items(1))))


@contextlib.contextmanager
def _plain_writer(client: reverb.Client, table: str) -> Iterator[PutAndFlush]:
    # For small items, chunks of 16 are written faster than chunks of 1, and are read as fast.
    chunk = 1 if table == "atari" else 16
    with client.writer(chunk, chunk_length=chunk, max_in_flight_items=1024) as writer:

        def put(columns: Columns) -> None:
            writer.append(columns)
            writer.create_item(table, 1, 1.0)

        def flush() -> None:
            # With an unfinished chunk, the first only sends it. The second waits for the server.
            writer.flush()
            writer.flush()

        yield put, flush


@contextlib.contextmanager
def _structured_writer(client: reverb.Client, table: str) -> Iterator[PutAndFlush]:
    step = structured_writer.create_reference_step(_example(table))
    pattern = {name: column[-1] for name, column in step.items()}
    writer = client.structured_writer([structured_writer.create_config(pattern, table)])
    counter = itertools.count(1)

    def put(columns: Columns) -> None:
        writer.append(columns)
        # It slows down badly as pending items pile up.
        if next(counter) % 256 == 0:
            writer.flush(block_until_num_items=256)

    yield put, writer.flush


@functools.cache
def _dataset(address: str, table: str, n: int, copies: int) -> Any:
    """Writer's items through TimestepDataset beat the newer writers' through TrajectoryDataset."""

    def batches(_: Any = None) -> Any:
        return reverb.TimestepDataset(
            address,
            table,
            {name: tf.as_dtype(value.dtype) for name, value in _example(table).items()},
            {name: tf.TensorShape(value.shape) for name, value in _example(table).items()},
            # Reverb's documentation advises two or three batches.
            max_in_flight_samples_per_worker=3 * n,
        ).batch(n, drop_remainder=True)

    dataset = batches()
    if copies > 1:
        dataset = tf.data.Dataset.range(copies).interleave(
            batches, cycle_length=copies, num_parallel_calls=copies, deterministic=False
        )
    return dataset.map(lambda s: (s.info.key, s.info.probability, s.data)).prefetch(2)


class Turns:
    def connect(self, port: int) -> None:
        self._address = f"127.0.0.1:{port}"
        self._client = reverb.Client(self._address)
        self._tf_client = reverb.TFClient(self._address)
        # By table and key, the priorities that learners have given. All others are 1.
        self._given: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def fill(self, table: str, count: int) -> None:
        started = time.monotonic()
        with self._writing(table, "Writer") as writer:
            for done, item in enumerate(LAYOUTS[table].items(count), 1):
                writer.put(item)
                if done % 250_000 == 0 or done == count:
                    took = time.monotonic() - started
                    _reply(f"filling Reverb, {table}: {done:,} items in {took:.0f} s")
            writer.flush()
            writer.confirm(count, 0)

    def checkpoint(self) -> list[str]:
        return [self._client.checkpoint()]

    def sizes(self) -> dict[str, int]:
        return {name: info.current_size for name, info in self._client.server_info().items()}

    def step_rate(self, table: str, n: int, datasets: int, update: str) -> float:
        check = atari.benchmark_play().check if table == "atari" else work.check
        return loops.step_rate(functools.partial(self._learning, table, datasets, update), n, check)

    def item_rate(self, table: str, kind: str) -> float:
        calls = work.rows(work.items(0, 250))
        return loops.item_rate(functools.partial(self._writing, table, kind), calls)

    def _inserted(self, table: str) -> int:
        return self._client.server_info()[table].rate_limiter_info.insert_stats.completed

    @contextlib.contextmanager
    def _writing(self, table: str, kind: str) -> Iterator[loops.Writer]:
        before, pack = self._inserted(table), LAYOUTS[table].pack
        opener = _plain_writer if kind == "Writer" else _structured_writer

        def confirm(count: int, _: float) -> None:
            # An item cannot be read by its position, so the server's count must do.
            if self._inserted(table) - before != count:
                raise AssertionError("not every item arrived")

        with opener(self._client, table) as (put, flush):
            yield loops.Writer(lambda item: put(pack(item)), flush, confirm)

    @contextlib.contextmanager
    def _learning(self, table: str, datasets: int, update: str, n: int) -> Iterator[loops.Learner]:
        batches, unpack = iter(_dataset(self._address, table, n, datasets)), LAYOUTS[table].unpack

        def take() -> tuple[Any, Any]:
            keys, _, columns = next(batches)
            # Not .numpy(), which would copy.
            return unpack({name: np.asarray(memoryview(t)) for name, t in columns.items()}), keys

        def give(keys: Any, priorities: Any) -> None:
            if update == "TFClient":
                self._tf_client.update_priorities(table, keys, priorities)
            else:
                pairs = zip(keys.numpy().tolist(), priorities.tolist(), strict=True)
                self._client.mutate_priorities(table, dict(pairs))

        # An update returns once it is applied, so there is nothing to flush.
        yield loops.Learner(take, give, functools.partial(self._confirm_priorities, table))

    def _confirm_priorities(self, table: str, keys: Any, priorities: Any) -> None:
        """Reverb has no counter, but one draw tells the total mass, which every update moves."""
        given, info = self._given[table], self._client.server_info()[table]
        given.update(zip(keys.tolist(), priorities.tolist(), strict=True))
        alpha = info.sampler_options.prioritized.priority_exponent
        expected = info.current_size + (np.fromiter(given.values(), float) ** alpha - 1).sum()
        drawn = next(self._client.sample(table))[0].info
        if abs((total := drawn.priority**alpha / drawn.probability) - expected) > 0.001:
            raise AssertionError(f"the priorities add up to {total:,.3f}, not to {expected:,.3f}")


def _reply(value: object) -> None:
    print(json.dumps(value), flush=True)


def main() -> None:
    isolation.require()
    turns = Turns()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        _reply(getattr(turns, name)(*arguments))


if __name__ == "__main__":
    main()
