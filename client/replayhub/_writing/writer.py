"""The background writer."""

import enum
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from .._backends.base import BufferBackend
from .._backends.write_steps import NO_SAFE_PRIORITY, adopt_schema, check_masses
from .._collection import when_collected
from .._lifecycle import closing_timeout, finish_quietly, on_fork
from ..protocol import messages
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Shape
from ..protocol.data.ragged import Ragged
from ..protocol.data.schema import Schema, count_items, item_values
from ..protocol.data.tree import Path, label
from ..protocol.data.values import Column, Value, to_array, to_priorities
from ..protocol.errors import InvalidRequestError, ReplayHubError, SchemaError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_STREAMS, check_count, check_seconds
from .backlog import closed_error
from .codec import NO_PRIORITY, RowCodec, pack_priority
from .send_queue import SendQueue
from .write_batch import BatchLimits


def _pick(column: Any, lead: Shape, rows: Any) -> Column:
    """Some rows, counted along all of the leading axes."""
    if isinstance(column, Ragged):
        return column.rows(len(lead), rows)
    return np.asarray(column.reshape(math.prod(lead), *column.shape[len(lead) :])[rows])


class _Default(enum.Enum):
    WRITERS = "the writer's timeout"


class _Pipeline:
    """What a writer builds on first use, and builds again in a forked child."""

    def __init__(self, streams: int) -> None:
        self._streams = streams
        self.ready: tuple[RowCodec, SendQueue] | None = None
        # Streams that are cut before there is a queue to tell.
        self.cuts: set[int] = set()
        on_fork(self)

    def after_fork(self) -> None:
        # The items that were held belong to the parent, and its episodes may be under way.
        if self.ready is not None:
            self.ready, self.cuts = None, set(range(self._streams))

    def close_when_sent(self) -> None:
        if self.ready is not None:
            self.ready[1].close_when_sent()


class Writer:
    """Collects an actor's steps and sends them in the background. Get one from `Buffer.writer`.

    A writer checks and copies each step when you add it, so you can reuse your arrays at once. The
    steps of one environment form a *stream*, in which each step is linked to the one before. An
    episode ends at a step whose `terminated`, `truncated` or `done` is true, or when you call
    `end_episode`. If the flags have an axis of agents, every agent must have a true one.

    Each step may leave out late fields. In a blocking buffer with groups, steps that complete an
    open group are sent even while earlier ones wait for room. Steps with one key keep their order.

    A step may also leave out the fields from `Buffer.add_field`. The first step that has one which
    was added after the writer started waits until the earlier steps are sent.

    If a send fails, the next `add`, `extend` or `flush` raises its error, which can be any error of
    `Buffer.extend`. The writer keeps its unsent items and tries again, unless no retry could
    succeed. The message says how many items were kept or dropped.

    A writer flushes when it is closed, at the end of its `with` block, when it is garbage-collected
    and when the process exits, but not when a signal kills the process. A signal handler may call
    `flush` or `close`. A writer cannot be pickled: pass its `Buffer` to the other process, and make
    a writer there.
    """

    def __init__(
        self,
        backend: BufferBackend,
        num_envs: int | None,
        batch_size: int,
        flush_interval: float,
        timeout: float | None,
        max_backlog: int | None = None,
    ) -> None:
        self._backend = backend
        self._envs = None if num_envs is None else check_count(num_envs, "num_envs", 1, MAX_STREAMS)
        self._batch_size = check_count(batch_size, "batch_size")
        self._interval = check_seconds(flush_interval, "flush_interval")
        self._timeout = backend.context.resolve_timeout(timeout)
        self._max_backlog = (
            None if max_backlog is None else check_count(max_backlog, "max_backlog", 1, sys.maxsize)
        )
        self._pipeline = _Pipeline(self._envs or 1)
        self._closed = False
        # No priority from 0 to this one needs checking.
        self._safe_priority = NO_SAFE_PRIORITY
        when_collected(self, self._pipeline.close_when_sent)

    def add(self, item: Mapping[str, Any], priority: Any = None, *, mask: Any = None) -> None:
        """Take one step, or with `num_envs` one step of each environment.

        If this raises an error, also one from a signal handler, the writer has not taken the step.
        Add it again or call `end_episode`, because the next step would otherwise be linked to the
        one before it.

        Args:
            item: A dict of the step's fields. With `num_envs`, each field has a leading axis of
                that size.
            priority: The step's priority, or with `num_envs` one for each environment. By default,
                the buffer's `initial_priority`.
            mask: With `num_envs`, one bool for each environment. The writer skips the rows where it
                is false. By default, it takes every row.

        Raises:
            SchemaError: The fields, shapes or dtypes do not fit the buffer's schema.
            InvalidRequestError: A priority is negative or not finite, `mask` is wrong, or the
                writer is closed.
            WaitTimeoutError: Too many items were still waiting to be sent after the writer's
                `timeout`.
            ReplayHubError: The server could not be asked for the buffer's schema, or an earlier
                send failed, as `Writer` explains.
        """
        if self._envs is not None or mask is not None:
            self._with_values(item, 1, lambda values: self._add_vector(values, priority, mask, ()))
            return
        if priority is None:
            last = NO_PRIORITY
        elif type(priority) is float and 0 <= priority <= self._safe_priority:
            last = pack_priority(priority)
        else:
            last = self._checked(to_priorities(priority, ())).tobytes()
        codec, queue = self._pipeline.ready or self._start(partial(item_values, item, None, 0), ())
        try:
            cells = codec.encode(item)
        except unless_interrupt(SchemaError):
            if (wider := self._follow_added_fields(item)) is None:
                raise
            codec, queue = wider
            cells = codec.encode(item)
        cells.append(last)
        queue.backlog.put(cells, codec.item_bytes or codec.size_of(cells))

    def extend(self, items: Mapping[str, Any], priorities: Any = None, *, mask: Any = None) -> None:
        """Take several consecutive steps: either all of them, or none if this raises an error.

        Args:
            items: A dict of the steps' fields. For T steps, each field has the leading axis `(T,)`,
                or with `num_envs` the leading axes `(T, num_envs)`.
            priorities: One priority for each step, in the shape of those axes. By default, the
                buffer's `initial_priority`.
            mask: With `num_envs`, bools of shape `(T, num_envs)`. The writer skips the rows where
                it is false. By default, it takes every row.

        Raises:
            SchemaError: The fields, shapes or dtypes do not fit the buffer's schema.
            InvalidRequestError: A priority is negative or not finite, `mask` is wrong, or the
                writer is closed.
            WaitTimeoutError: Too many items were still waiting to be sent after the writer's
                `timeout`.
            ReplayHubError: The server could not be asked for the buffer's schema, or an earlier
                send failed, as `Writer` explains.
        """
        ready = self._pipeline.ready
        if ready and self._envs is None and mask is None and (columns := ready[0].match(items)):
            (codec, queue), count = ready, len(columns[0])
            given = None if priorities is None else to_priorities(priorities, (count,))
            queue.backlog.put_many(codec.encode_matched(columns, self._priority_cell(given, count)))
            return
        axes = 1 if self._envs is None else 2
        self._with_values(items, axes, lambda values: self._extend(values, priorities, mask))

    def _extend(self, values: dict[Path, Value], priorities: Any, mask: Any) -> None:
        lead = (count_items(values),)
        if self._envs is not None or mask is not None:
            self._add_vector(values, priorities, mask, lead)
        else:
            self._put(
                values, lead[0], None if priorities is None else to_priorities(priorities, lead)
            )

    def end_episode(self, env: Any = None) -> None:
        """End the episode at the last step that you added, unless it has ended already.

        If that step has a `truncated` field, the field is set to true. With an axis of agents, it
        is set for those that have not ended.

        Args:
            env: With `num_envs`, the number of the environment whose episode ends, or a list of
                such numbers. By default, every environment.

        Raises:
            InvalidRequestError: `env` is not the number of one of the writer's environments.
        """
        count = self._envs or 1
        chosen = range(count) if env is None else np.atleast_1d(env).tolist()
        streams = [check_count(stream, "env", 0, count - 1) for stream in chosen]
        if self._pipeline.ready is None:
            self._pipeline.cuts.difference_update(streams)
        else:
            self._pipeline.ready[1].backlog.end(streams)

    def _cut(self, streams: list[int]) -> None:
        """For integrations: these streams may have lost a step."""
        if self._pipeline.ready is None:
            self._pipeline.cuts.update(streams)
        else:
            self._pipeline.ready[1].backlog.cut(streams)

    def _add_vector(
        self, values: dict[Path, Value], priorities: Any, mask: Any, time: Shape
    ) -> None:
        if self._envs is None:
            raise InvalidRequestError("mask needs a writer of several streams: writer(num_envs=k)")
        lead = (*time, self._envs)
        for path, (column, _) in values.items():
            if column.shape[: len(lead)] != lead:
                raise SchemaError(
                    f"{label(path)} has shape {column.shape}, but with num_envs={self._envs} "
                    f"its leading axes must be {lead}"
                )
        count = math.prod(lead)
        rows: Any = slice(None)
        if mask is not None:
            chosen = to_array(mask, "mask")
            if chosen.shape != lead or chosen.dtype != np.bool_:
                raise InvalidRequestError(
                    f"mask is {chosen.dtype} of shape {chosen.shape}, "
                    f"but must be bool of shape {lead}"
                )
            rows = chosen.reshape(-1)
        # Skipped rows may hold anything, so they go before any value is checked.
        kept = {
            path: Value(_pick(column, lead, rows), origin)
            for path, (column, origin) in values.items()
        }
        streams = (np.arange(count, dtype=np.int64) % self._envs)[rows]
        given = None if priorities is None else to_priorities(priorities, lead)[rows]
        self._put(kept, len(streams), given, streams.tobytes())

    def _put(
        self,
        values: dict[Path, Value],
        count: int,
        priorities: NDArrayAny | None,
        *more: bytes,
    ) -> None:
        last = self._priority_cell(priorities, count)
        if not count and self._pipeline.ready is None:
            return
        codec, queue = self._pipeline.ready or self._start(lambda: values, (count,))
        run = codec.encode_many(values, count, last, *more)
        if count:
            queue.backlog.put_many(run)

    def flush(self, timeout: float | _Default | None = _Default.WRITERS) -> None:
        """Wait until the server has every item that the writer has taken so far.

        Args:
            timeout: How many seconds to wait. By default, the writer's `timeout`. `None` means the
                client's timeout.

        Raises:
            WaitTimeoutError: Some items were still unsent after the timeout. The writer keeps them.
            ReplayHubError: A send failed, as `Writer` explains.
        """
        wait = self._wait(timeout)
        if self._pipeline.ready is not None:
            self._pipeline.ready[1].flush(wait)

    def close(self, timeout: float | _Default | None = _Default.WRITERS) -> None:
        """Send the remaining items, and stop the writer. This does not end an episode.

        If Ctrl-C or another signal interrupts this, the writer goes on sending, and you can call
        it again.

        Args:
            timeout: How many seconds to wait. By default, the writer's `timeout`. `None` means the
                client's timeout.

        Raises:
            WaitTimeoutError: Some items were still unsent after the timeout. The writer gives them
                up, and the message says how many.
            ReplayHubError: A send failed. The writer gives up its unsent items here too.
        """
        wait = self._wait(timeout)
        self._closed = True
        if self._pipeline.ready is not None:
            self._pipeline.ready[1].close(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._close_quietly(closing_timeout(error))
            return
        try:
            self.close()
        except BaseException:
            # After an interrupt too, the writer must not outlive its block.
            self._close_quietly(None)
            raise

    def _close_quietly(self, timeout: float | None) -> None:
        """The error that is on its way out matters more than one of ours."""
        self._closed = True
        if self._pipeline.ready is not None:
            finish_quietly(self._pipeline.ready[1], timeout)

    def __reduce__(self) -> Any:
        raise TypeError("a Writer cannot be pickled: pass its Buffer, and call writer() there")

    def _wait(self, timeout: float | _Default | None) -> float:
        if isinstance(timeout, _Default):
            return self._timeout
        return self._backend.context.resolve_timeout(timeout)

    def _priority_cell(self, priorities: NDArrayAny | None, count: int) -> bytes:
        return NO_PRIORITY * count if priorities is None else self._checked(priorities).tobytes()

    def _checked(self, priorities: NDArrayAny) -> NDArrayAny:
        self._safe_priority = check_masses(
            priorities, self._safe_priority, self._backend.usable_info
        )
        return priorities

    def _with_values(
        self, items: Mapping[str, Any], batch_axes: int, take: Callable[[dict[Path, Value]], None]
    ) -> None:
        try:
            take(self._values(items, batch_axes))
        except unless_interrupt(SchemaError):
            if self._follow_added_fields(items) is None:
                raise
            take(self._values(items, batch_axes))

    def _follow_added_fields(self, items: object) -> tuple[RowCodec, SendQueue] | None:
        """If refused items have a field that the buffer has gained, go on with the new schema."""
        if (ready := self._pipeline.ready) is None or ready[0].knows_fields(items):
            return None
        try:
            info = self._info()
        except unless_interrupt(ReplayHubError):
            return None
        if all(path in ready[0].schema.fields for path in info.added_fields):
            return None
        # The items that it holds have the cells of the old schema.
        ready[1].flush(self._timeout)
        return self._open(info, Schema.from_specs(info.schema or []), ready)

    def _values(self, items: Mapping[str, Any], batch_axes: int) -> dict[Path, Value]:
        """Only the schema tells JSON from nested fields, and a buffer without one has no JSON."""
        ready = self._pipeline.ready
        if ready is None and (info := self._info()).schema is not None:
            ready = self._open(info, Schema.from_specs(info.schema))
        return item_values(items, ready[0].schema if ready else None, batch_axes)

    def _info(self) -> messages.Info:
        if self._closed:
            raise closed_error(self._backend.name)
        return self._backend.usable_info()

    def _start(
        self, first_values: Callable[[], dict[Path, Value]], lead: Shape
    ) -> tuple[RowCodec, SendQueue]:
        """Learn the buffer's schema, or give it one from the first values."""
        info = self._info()
        values = first_values() if info.schema is None else {}
        return self._open(info, adopt_schema(info, values, lead, self._backend.propose_schema))

    def _open(
        self, info: messages.Info, schema: Schema, earlier: tuple[RowCodec, SendQueue] | None = None
    ) -> tuple[RowCodec, SendQueue]:
        backend, pipeline = self._backend, self._pipeline
        config = {**info.config, "max_bytes": backend.largest_item(info.config["max_bytes"])}
        vector = self._envs is not None
        codec = RowCodec(schema, config, backend.name, vector=vector, added=info.added_fields)
        limits = BatchLimits.of(
            codec, info, self._batch_size, self._interval, self._timeout, self._max_backlog
        )
        queue = SendQueue(backend, codec, self._envs or 1, limits)
        made = codec, queue
        try:
            if earlier is None:
                queue.backlog.cut(pipeline.cuts)
            else:
                queue.continue_streams(earlier[1])
            # Another thread or a signal handler may have started or closed the writer meanwhile.
            if pipeline.ready is earlier and not self._closed:
                pipeline.ready = made
        finally:
            if pipeline.ready is not made:
                queue.close_when_sent()
            elif earlier is not None:
                earlier[1].close_when_sent()
        if pipeline.ready is None:
            raise closed_error(backend.name)
        return pipeline.ready
