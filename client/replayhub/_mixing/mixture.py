"""`mix`, and the object that it returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack

from .._backends.prefetcher import DEFAULT_PREFETCH, MAX_PREFETCH, PrefetchOptions
from .._batch.batch import Batch
from .._buffer import Buffer
from .._results import UpdateResult
from .._sampling.options import FieldNames, SampleOptions, check_beta
from ..protocol.errors import InvalidRequestError, show
from ..protocol.limits import check_count
from .batches import MixedBatches
from .drawing import Drawer, Position, Progress
from .shares import Schedule, Shares
from .sources import Sources


def mix(
    buffers: Sequence[Buffer],
    shares: Shares,
    *,
    on_empty: Literal["wait", "others"] = "wait",
    fields: FieldNames | None = None,
) -> "Mixture":
    """Combine buffers, so that each batch has a fixed share of rows from each of them.

    ```python
    batch = replayhub.mix([demos, online], [0.5, 0.5]).sample(256)
    ```

    Args:
        buffers: The *sources*, which may be on different servers. Their samples must not remove
            items, and if one has groups, all must have groups of that size.
        shares: One number for each buffer, none negative. They are divided by their sum. For shares
            that change, pass a function from the step to that list, or put functions of the step
            in the list, such as those of `linear`. The *step* is a batch's number, counted from 0.
        on_empty: What to do while a source cannot supply its rows, because it is empty, is below
            its `min_size` or has no window yet. Defaults to `"wait"`.

            - `"wait"`: wait for it.
            - `"others"`: divide its rows among the other sources, by their shares. A source that
              only its limiter holds back is still waited for.
        fields: The fields that batches have, unless a call names its own: one name, or a list of
            keys, dotted names or tuples of keys. Each must have the same dtype and shape in every
            source. By default, all of them.

    Returns:
        A `Mixture`, which has `sample`, `batches` and `update_priorities`.

    Raises:
        SchemaError: A field is missing from a source, or has another dtype or shape there, and
            `fields` does not leave it out. A source without a schema is checked once it gives rows.
        InvalidRequestError: An argument is not allowed, a buffer's samples remove items, or the
            buffers differ in their group size.
        ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
    """
    return Mixture(buffers, shares, on_empty, fields)


class Mixture:
    """Several buffers that are sampled as one. Get one from `mix`.

    A source's count of rows in a batch is its share, rounded down or up, and the remainders are
    carried on to the next batches. The rows are interleaved, so that each run of consecutive rows
    has the same shares, as nearly as it can. `batch.source` is the place of each row's buffer in
    the list. Each row has the weight and the probability that its own buffer gave it.

    A `Mixture` is thread-safe and keeps working after a fork. It can be pickled if its shares can,
    and the pickle holds the step of `sample`.
    """

    def __init__(
        self, buffers: Sequence[Buffer], shares: Shares, on_empty: str, fields: FieldNames | None
    ) -> None:
        if not isinstance(on_empty, str) or on_empty not in ("wait", "others"):
            raise InvalidRequestError(
                f"on_empty is {show(on_empty)}, but must be 'wait' or 'others'"
            )
        self._sources = Sources(buffers)
        self._schedule, self._on_empty = Schedule(shares, len(self._sources)), on_empty
        self._fields = self._sources.buffers[0]._field_names(fields)
        self._sources.check_fields(self._fields)
        self._progress = Progress(len(self._sources))

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(repr(buffer.name) for buffer in self._sources.buffers)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._sources.buffers, self._schedule.shares, self._on_empty, self._fields
        return Mixture, arguments, {"position": tuple(self._progress.position)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._progress.position = Position(*state["position"])

    def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Batch:
        """Draw one batch. Each call that returns a batch is one step of the shares.

        Args:
            n: How many rows the batch has. With `group_by`, how many groups.
            beta: The exponent of the importance weights. By default, each buffer's `beta`.
            timeout: How many seconds to wait for the sources. By default, the timeout of the first
                buffer's client.
            **options: Any other options of `Buffer.sample`, which apply to every source.

        Returns:
            A `Batch` with a `source`.

        Raises:
            WaitTimeoutError: A source could not supply its rows in time. The message names it.
            SchemaError: A field is missing from a source, or has another dtype or shape there, and
                `fields` does not leave it out.
            InvalidRequestError: An option or a step's shares are not allowed.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        drawer = self._drawer(n, beta, options, self._progress)
        return drawer.draw(self._sources.backends[0].context.resolve_timeout(timeout))

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = math.inf,
        **options: Unpack[SampleOptions],
    ) -> MixedBatches:
        """Iterate over batches without end, fetching them ahead while you compute.

        Each iterator counts its own steps from 0, for the shares and for `beta`.

        Args:
            n: How many rows each batch has. With `group_by`, how many groups.
            prefetch: How many batches to request ahead, from 0 to 32. By default 2.
            beta: The exponent of the importance weights, or a function that gives it for each step.
                By default, each buffer's `beta`.
            timeout: How many seconds to wait for each batch. `None` means the timeout of the first
                buffer's client. Defaults to `math.inf`.
            **options: Any other options of `Buffer.batches`, which apply to every source.

        Returns:
            A `MixedBatches` iterator, which also takes updates of priorities.

        Raises:
            SchemaError: A field is missing from a source, or has another dtype or shape there, and
                `fields` does not leave it out.
            InvalidRequestError: An option is unknown, or has a value that is not allowed.
        """
        progress = Progress(len(self._sources))
        drawer = self._drawer(n, None if callable(beta) else beta, options, progress)
        if callable(schedule := beta):
            drawer.beta = lambda step: check_beta(schedule(step))
        ahead = DEFAULT_PREFETCH if prefetch is None else prefetch
        drawer.ahead = check_count(ahead, "prefetch", 0, MAX_PREFETCH)
        wait = self._sources.backends[0].context.resolve_timeout(timeout)
        drawer.prefetchers = [
            sampling.backend.prefetcher(sampling.request, PrefetchOptions(None, drawer.ahead, wait))
            for sampling in drawer.samplings
        ]
        return MixedBatches(drawer, wait)

    def _drawer(
        self, n: int, beta: float | None, options: SampleOptions, progress: Progress
    ) -> Drawer:
        first, *others = self._sources.buffers
        if options.get("fields") is None:
            options["fields"] = self._fields
        # Options are read only once, since they may be generators.
        sampling = first._sampling(n, beta, options)
        samplings = [sampling, *(sampling.on(buffer._backend) for buffer in others)]
        self._sources.check_fields(sampling.request.fields)
        skips_empty = self._on_empty == "others"
        return Drawer(self._sources, self._schedule, skips_empty, samplings, progress)

    def update_priorities(self, ids: Any, priorities: Any, source: Any) -> UpdateResult:
        """Set the priorities of items, each in its own buffer.

        In a training loop, use `MixedBatches.update_priorities`, which adds no requests.

        Args:
            ids: The items' ids, as for `Buffer.update_priorities`.
            priorities: One new priority for each id, as for `Buffer.update_priorities`.
            source: The place of each row's buffer, which is `batch.source`, or one place for all.

        Returns:
            An `UpdateResult` with the counts of all sources together.

        Raises:
            InvalidRequestError: A priority is negative or not finite, the shapes differ, `ids` has
                a narrower dtype than int64, or there is no such source. No priority was changed.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists. The
                sources before that buffer have been updated.
        """
        results = [
            self._sources.buffers[place].update_priorities(wanted, values)
            for place, wanted, values in self._sources.route(ids, priorities, source)
        ]
        return UpdateResult(
            applied=sum(result.applied for result in results),
            stale=sum(result.stale for result in results),
        )
