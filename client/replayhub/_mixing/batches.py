"""The learner's iterator over a mixture."""

import functools
from collections.abc import Sequence
from typing import Any, Self

from .._backends.prefetcher import Prefetcher
from .._batch.batch import Batch
from .._collection import when_collected
from .._lifecycle import closing_timeout, finish_quietly, run_each
from .._sampling.priorities import priority_update
from ..protocol.errors import InvalidRequestError
from .drawing import Drawer


class MixedBatches:
    """An endless iterator of mixed `Batch` objects. Get one from `Mixture.batches`.

    It works as `Batches` does. Updates that you give to it are sent with its next request to their
    buffer. The last ones are sent by `flush` or `close`, at the end of a `with` block, or when the
    iterator is garbage-collected. Getting the next batch can raise any error of `Mixture.sample`,
    and the step then stays where it was. The iterator cannot be pickled, but its `Mixture` can.
    """

    def __init__(self, drawer: Drawer, timeout: float) -> None:
        self._drawer, self._timeout = drawer, timeout
        # For a loop that is left without `with`.
        when_collected(self, functools.partial(_finish_quietly, drawer.prefetchers))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._drawer.draw(self._timeout)

    def update_priorities(self, ids: Any, priorities: Any, source: Any) -> None:
        """Check and copy new priorities now, and send each with the next request to its buffer.

        Args:
            ids: The items' ids, as for `Buffer.update_priorities`.
            priorities: One new priority for each id, as for `Buffer.update_priorities`.
            source: The place of each row's buffer, which is `batch.source`, or one place for all.

        Raises:
            InvalidRequestError: A priority is negative or not finite, the shapes differ, `ids` has
                a narrower dtype than int64, there is no such source, or the iterator is closed.
            ReplayHubError: A server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        if self._drawer.closed:
            raise InvalidRequestError("these batches are closed: update the mixture itself")
        for place, wanted, values in self._drawer.sources.route(ids, priorities, source):
            self._drawer.prefetchers[place].queue_update(priority_update(wanted, values))

    def flush(self) -> None:
        """Wait until the servers have every update that you have given so far.

        Raises:
            ReplayHubError: A server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        run_each([prefetcher.flush for prefetcher in self._drawer.prefetchers])

    def close(self) -> None:
        """Send the remaining updates, drop the batches that were fetched ahead, and stop.

        Raises:
            ReplayHubError: A server refused an earlier update, or a request met one of the errors
                that `Buffer` lists.
        """
        self._drawer.closed = True
        run_each([prefetcher.finish for prefetcher in self._drawer.prefetchers])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._drawer.closed = True
            _finish_quietly(self._drawer.prefetchers, closing_timeout(error))

    def __reduce__(self) -> Any:
        raise TypeError(
            "MixedBatches cannot be pickled: pass its Mixture, and call batches() there"
        )


def _finish_quietly(prefetchers: Sequence[Prefetcher], timeout: float | None = None) -> None:
    run_each([functools.partial(finish_quietly, each, timeout) for each in prefetchers])
