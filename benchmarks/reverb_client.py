"""Reverb's learner and actor, in Reverb's environment. Each line of input asks for one turn."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import reverb
import tensorflow as tf

import atari
import isolation
import loops
import work
from work import Columns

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


class Turns:
    def connect(self, port: int) -> None:
        self._address = f"127.0.0.1:{port}"
        self._client = reverb.Client(self._address)
        self._tf_client = reverb.TFClient(self._address)

    def fill(self, table: str, count: int) -> None:
        started = time.monotonic()
        with self._writing(table) as writer:
            for done, item in enumerate(LAYOUTS[table].items(count), 1):
                writer.put(item)
                if done % 250_000 == 0 or done == count:
                    took = time.monotonic() - started
                    _reply(f"filling Reverb, {table}: {done:,} items in {took:.0f} s")
            writer.flush()
            writer.confirm(count, 0)

    def step_rate(self, table: str, n: int) -> float:
        check = atari.benchmark_play().check if table == "atari" else work.check
        return loops.step_rate(functools.partial(self._learning, table), n, check)

    def item_rate(self, table: str) -> float:
        calls = work.rows(work.items(0, 1000))
        return loops.item_rate(functools.partial(self._writing, table), calls)

    def _inserted(self, table: str) -> int:
        return self._client.server_info()[table].rate_limiter_info.insert_stats.completed

    @contextlib.contextmanager
    def _writing(self, table: str) -> Iterator[loops.Writer]:
        before, pack = self._inserted(table), LAYOUTS[table].pack

        def put(item: Columns) -> None:
            writer.append(pack(item))
            writer.create_item(table, 1, 1.0)

        def confirm(count: int, _: float) -> None:
            # An item cannot be read by its position, so the server's count must do.
            if self._inserted(table) - before != count:
                raise AssertionError("not every item arrived")

        # WRITER
        chunk = 1 if table == "atari" else 16
        with self._client.writer(chunk, chunk_length=chunk, max_in_flight_items=1024) as writer:
            yield loops.Writer(put, writer.flush, confirm)

    @functools.cache  # noqa: B019 (there is one instance, for the life of the process)
    def _dataset(self, table: str, n: int) -> Any:
        layout = LAYOUTS[table]
        example = layout.pack(next(iter(layout.items(1))))
        # DATASET
        dataset = reverb.TimestepDataset(
            self._address,
            table,
            {name: tf.as_dtype(value.dtype) for name, value in example.items()},
            {name: tf.TensorShape(value.shape) for name, value in example.items()},
            max_in_flight_samples_per_worker=3 * n,
        )
        batches = dataset.batch(n, drop_remainder=True)
        return batches.map(lambda s: (s.info.key, s.info.probability, s.data)).prefetch(2)

    @contextlib.contextmanager
    def _learning(self, table: str, n: int) -> Iterator[loops.Learner]:
        batches, unpack = iter(self._dataset(table, n)), LAYOUTS[table].unpack

        def take() -> tuple[Any, Any]:
            keys, _, columns = next(batches)
            # Not .numpy(), which would copy.
            return unpack({name: np.asarray(memoryview(t)) for name, t in columns.items()}), keys

        # The update returns once it is applied, so there is nothing to flush.
        yield loops.Learner(take, functools.partial(self._tf_client.update_priorities, table))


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
