"""The learner's iterator."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from .._backends.prefetcher import PrefetchOptions
from .._batch.batch import Batch
from .._collection import when_collected
from .._lifecycle import closing_timeout, finish_quietly
from ..protocol import messages
from ..protocol.data.arrays import pack
from ..protocol.data.schema import Schema, item_values
from ..protocol.data.tree import Path
from ..protocol.data.values import Column, Value, check_priorities, to_ids
from ..protocol.errors import SchemaError
from ..protocol.interrupts import is_interrupt, unless_interrupt
from .options import Sampling, check_beta
from .priorities import pair_priorities, priority_update


class Batches:
    """An endless iterator of `Batch` objects for a learner. Get one from `Buffer.batches`.

    Updates that you give to the iterator are sent with its next request for a batch, and the server
    applies them in order. If the server refuses one, a later call on the iterator raises the error,
    and the other updates are still applied. Getting the next batch can also raise any error of
    `Buffer.sample`, such as `WaitTimeoutError`.

    The last updates are sent by `flush` or `close`, at the end of a `with` block, or when the
    iterator is garbage-collected. A `break` out of the loop does not send them. The iterator cannot
    be pickled: pass its `Buffer` to the other process, and call `batches` there.
    """

    def __init__(
        self,
        sampling: Sampling,
        schedule: Callable[[int], float] | None,
        prefetch: int | None,
        timeout: float,
    ) -> None:
        self._sampling, self._backend = sampling, sampling.backend
        checked = None if schedule is None else lambda step: check_beta(schedule(step))
        options = PrefetchOptions(checked, prefetch, timeout)
        self._prefetcher = self._backend.prefetcher(sampling.request, options)
        self._schema: Schema | None = None
        # For a loop that is left without `with`.
        finish = functools.partial(finish_quietly, self._prefetcher)
        when_collected(self, self._backend.context.waiting.finalizer(finish))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        sampling, prefetcher = self._sampling, self._prefetcher
        if prefetcher.consumes is None:
            prefetcher.open()
        if not prefetcher.consumes:
            return sampling.batch(prefetcher.next())
        try:
            if self._backend.unfinished.stores:
                self._backend.unfinished.forget_store()
            return self._backend.unfinished.sample(
                sampling.request, prefetcher.next, sampling.batch
            )
        except BaseException as error:
            prefetcher.interrupted |= is_interrupt(error)
            raise

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Check and copy new priorities now, and send them with the next request.

        Ids whose items are gone are skipped. If an id is listed twice, its last value wins.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.
            priorities: One new priority for each id, as a list, array or tensor with the shape of
                `ids`. It may have an extra last axis of size 1.

        Raises:
            InvalidRequestError: A priority is negative or not finite, the shapes differ, `ids` has
                a narrower dtype than int64, or the iterator is closed.
            ReplayHubError: The server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        wanted, values = pair_priorities(ids, priorities)
        check_priorities(values)
        self._prefetcher.queue_update(priority_update(wanted, values))

    def update(self, ids: Any, fields: Mapping[str, Any]) -> None:
        """Check and copy new values of some fields now, and send them with the next request.

        For example, `batches.update(batch.step_ids, {"h": states})` writes back the recurrent
        states of windows. Ids whose items are gone are skipped. An update of a late field is sent
        at once, since a batch may be waiting for it.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.
            fields: The new values of the fields to change, nested as in an item. Each has the shape
                of `ids` as its leading axes. The other fields stay as they are.

        Raises:
            SchemaError: A field does not fit the buffer's schema.
            InvalidRequestError: The iterator is closed.
            ReplayHubError: The server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        wanted = to_ids(ids)
        if self._schema is None:
            self._learn_schema()
        try:
            rows = self._conform(fields, wanted.shape)
        except unless_interrupt(SchemaError):
            # The buffer may have gained a field.
            self._learn_schema()
            rows = self._conform(fields, wanted.shape)
        if self._schema is None:
            return  # A buffer without a schema has no items.
        leaves = self._backend.pack(
            {p: Value(column, "array") for p, column in rows.items()}, wanted.ndim
        )
        self._prefetcher.queue_update(messages.Update(pack(wanted), leaves))
        if not rows.keys().isdisjoint(self._schema.late):
            # A request that is out already may wait for these items, and then no other follows.
            self._prefetcher.flush()

    def _learn_schema(self) -> None:
        if (specs := self._backend.usable_info().schema) is not None:
            self._schema = Schema.from_specs(specs)

    def _conform(self, fields: Mapping[str, Any], lead: tuple[int, ...]) -> dict[Path, Column]:
        values = item_values(fields, self._schema, len(lead))
        return self._schema.conform_some(values, lead, self._backend.name) if self._schema else {}

    def flush(self) -> None:
        """Wait until the server has every update that you have given so far.

        Raises:
            ReplayHubError: The server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        self._prefetcher.flush()

    def close(self) -> None:
        """Send the remaining updates, drop the batches that were fetched ahead, and stop.

        Raises:
            ReplayHubError: The server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        self._prefetcher.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._prefetcher.interrupted |= is_interrupt(error)
            finish_quietly(self._prefetcher, closing_timeout(error))

    def __reduce__(self) -> Any:
        raise TypeError("Batches cannot be pickled: pass its Buffer, and call batches() there")
