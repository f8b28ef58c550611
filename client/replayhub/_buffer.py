"""A named buffer on a server."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from ._backends.base import Backend
from ._backends.prefetcher import MAX_PREFETCH
from ._batch.batch import Batch, batch_of, split_episodes
from ._copying.copy import copy_buffer
from ._leasing import requests
from ._leasing.lease import take
from ._leasing.renewer import Renewer
from ._options import ChangeableOptions, CopyOptions, add_field_request, wire_options
from ._results import (
    BufferInfo,
    Drop,
    Replacement,
    Snapshot,
    UpdateResult,
    drops_of,
    info_of,
    replacement_of,
    snapshot_of,
    update_result,
)
from ._sampling.batches import Batches
from ._sampling.options import (
    FieldNames,
    SampleOptions,
    Sampling,
    ShapeOptions,
    field_names,
    read_rows,
    row_shape,
)
from ._sampling.passes import over_episodes, over_items
from ._sampling.priorities import pair_priorities, priority_update
from ._suspect import report_ignored, report_temporary, report_values
from ._writing.writer import Writer
from .protocol import commands, messages
from .protocol.data.arrays import pack, unpack_owned
from .protocol.data.fields import Field
from .protocol.data.schema import count_items
from .protocol.data.tree import Path
from .protocol.data.values import Value, to_ids, to_priorities
from .protocol.errors import InvalidRequestError, show, suggest
from .protocol.limits import check_count
from .protocol.snapshot_names import check_snapshot_name

_NO_ARGUMENTS = messages.Request()
_EPISODES_PER_CALL = 256
_Ids = TypeVar("_Ids")


def _all_ids(reply: messages.Stored) -> NDArray[np.int64]:
    return unpack_owned(reply.ids)


def _only_id(reply: messages.Stored) -> int:
    return int.from_bytes(reply.ids.data, "little", signed=True)


class _BufferOwner(Protocol):
    """What a buffer needs of its `Client`, whose module imports this one."""

    _backend: Backend
    _renewer: Renewer

    @property
    def url(self) -> str: ...


class Buffer:
    """A named buffer on a server. Get one from `Client.create_buffer` or `Client.buffer`.

    A buffer holds *items*. An item is a dict whose values are arrays, tensors, lists, numbers or
    text, or further dicts and tuples of them. All items have the same fields, shapes and dtypes,
    which are the buffer's *schema*. Each item has a priority, and an id that is never reused.
    `len(buffer)` asks the server for the number of items. Unlike a list, an empty buffer is truthy.

    A `Buffer` is thread-safe and keeps working after a fork. Its pickle holds its address, not its
    items. A `timeout` is in seconds: `None` means the client's timeout, 0 means do not wait, and
    `math.inf` means wait for ever.

    If Ctrl-C or another signal's exception interrupts a store, or a sample from a queue, repeat the
    call: it takes effect once.

    Any call to a buffer can raise these errors, which are all kinds of `ReplayHubError`:

    - `InvalidRequestError`: an argument is not allowed.
    - `BufferNotFoundError`: the buffer has been deleted.
    - `AuthError`: the token is missing, wrong or read-only, or the certificate is not trusted.
    - `StorageError`: the server could not write or read the buffer's files.
    - `ServerUnavailableError`: the server did not answer within the client's timeout. The call may
      or may not have taken effect.
    """

    def __init__(self, client: _BufferOwner, name: str) -> None:
        self._client, self._renewer = client, client._renewer
        self._backend = client._backend.buffer(name)

    @property
    def name(self) -> str:
        """The buffer's name on the server."""
        return self._backend.name

    def __repr__(self) -> str:
        return f"<Buffer {self.name!r} at {self._client.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._client, self.name)

    def __len__(self) -> int:
        return self._backend.call(commands.SIZE, _NO_ARGUMENTS).size

    def __bool__(self) -> bool:
        return True

    def add(
        self, item: Mapping[str, Any], priority: Any = None, *, timeout: float | None = None
    ) -> int:
        """Store one item, which is not linked to any other.

        Each call is one request. In an actor's loop, use `writer`, which is far faster and links
        steps into episodes.

        Args:
            item: A dict of the item's fields. If the buffer has no schema yet, this item decides
                it.
            priority: The item's priority. By default, the buffer's `initial_priority`.
            timeout: How many seconds to wait if the buffer is full and has `eviction="block"`, or
                if its limiter holds the call back. By default, the client's timeout.

        Returns:
            The item's id.

        Raises:
            SchemaError: The fields, shapes or dtypes do not fit the buffer's schema.
            InvalidRequestError: A priority is negative or not finite, or what you store could never
                fit in the buffer.
            WaitTimeoutError: The buffer had no room in time, or its limiter held the call back.
                Nothing was stored.
            ConflictError: The call waits for room while a sample waits for more items, so neither
                could ever go ahead.
            MemoryLimitError: The buffer does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """

        def store(values: dict[Path, Value]) -> int:
            request = messages.Store(self._backend.pack(values, 0), single=True)
            priorities = None if priority is None else to_priorities(priority, ())
            return self._store(request, priorities, timeout, _only_id)

        return self._backend.with_values(item, 0, store)

    def extend(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        """Store several items at once: either all of them, or none.

        The items are not linked to each other. To store the steps of episodes, use `writer` or
        `add_episode`.

        Args:
            items: A dict like one item, in which each field has a leading axis with one row per
                item.
            priorities: One priority for each item. By default, the buffer's `initial_priority`.
            timeout: How many seconds to wait if the buffer is full and has `eviction="block"`, or
                if its limiter holds the call back. By default, the client's timeout.

        Returns:
            The items' ids, in the order of the rows.

        Raises:
            SchemaError: The fields, shapes or dtypes do not fit the buffer's schema.
            InvalidRequestError: A priority is negative or not finite, or what you store could never
                fit in the buffer.
            WaitTimeoutError: The buffer had no room in time, or its limiter held the call back.
                Nothing was stored.
            ConflictError: The call waits for room while a sample waits for more items, so neither
                could ever go ahead.
            MemoryLimitError: The buffer does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return self._store_columns(items, priorities, timeout, episode=False)

    def add_episode(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        """Store one whole episode, with its steps linked and its end flags unchanged.

        Args:
            items: A dict like one item, in which each field has a leading axis with one row per
                step. The episode must fit in the capacity, and only its last step may have a true
                `terminated`, `truncated` or `done`.
            priorities: One priority for each step. By default, the buffer's `initial_priority`.
            timeout: How many seconds to wait if the buffer is full and has `eviction="block"`, or
                if its limiter holds the call back. By default, the client's timeout.

        Returns:
            The steps' ids, in order.

        Raises:
            SchemaError: The fields, shapes or dtypes do not fit the buffer's schema, or a step
                before the last has a true end flag.
            InvalidRequestError: A priority is negative or not finite, or what you store could never
                fit in the buffer.
            WaitTimeoutError: The buffer had no room in time, or its limiter held the call back.
                Nothing was stored.
            ConflictError: The call waits for room while a sample waits for more items, so neither
                could ever go ahead.
            MemoryLimitError: The buffer does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return self._store_columns(items, priorities, timeout, episode=True)

    def _store_columns(
        self, items: Mapping[str, Any], priorities: Any, timeout: float | None, *, episode: bool
    ) -> NDArray[np.int64]:
        # In quotes, or each call would build these types anew.
        def store(values: "dict[Path, Value]") -> "NDArray[np.int64]":
            lead = (count_items(values),)
            given = None if priorities is None else to_priorities(priorities, lead)
            request = messages.Store(self._backend.pack(values, 1), episode=episode)
            return self._store(request, given, timeout, _all_ids)

        return self._backend.with_values(items, 1, store)

    def _store(
        self,
        request: messages.Store,
        priorities: NDArray[np.float64] | None,
        timeout: float | None,
        read_ids: Callable[[messages.Stored], _Ids],
    ) -> _Ids:
        request.priorities = None if priorities is None else pack(priorities)
        wait = self._backend.context.resolve_timeout(timeout)
        return self._backend.store(request, wait, read_ids)

    def writer(
        self,
        *,
        num_envs: int | None = None,
        batch_size: int = 1024,
        flush_interval: float = 0.1,
        timeout: float | None = math.inf,
        max_backlog: int | None = None,
    ) -> Writer:
        """Make a writer, which collects an actor's steps and sends them in the background.

        ```python
        with buffer.writer() as writer:
            writer.add({"obs": obs, "action": action, "reward": reward, "done": done})
        ```

        Args:
            num_envs: For a vector environment, its number of environments. Each field then has an
                axis of this size, and each environment's steps are linked separately. By default,
                the writer takes the steps of one environment, without such an axis.
            batch_size: The writer sends a batch once it has this many items, or 8 MiB.
                Defaults to `1024`.
            flush_interval: The writer also sends a batch once this many seconds have passed.
                Defaults to `0.1`.
            timeout: How many seconds the writer's `add` and `extend` wait when too many items are
                still unsent, and how long its `flush` and `close` wait. `None` means the client's
                timeout. Defaults to `math.inf`.
            max_backlog: The most items that the writer may hold which the server has not yet
                acknowledged. `add` and `extend` wait for room, and a call with more items than
                this waits until the writer holds none. By default, the writer holds from 8 to 72
                batches.

        Returns:
            A `Writer`. Close it, or use it in a `with` block, to be sure that its last items
            arrive.

        Raises:
            InvalidRequestError: An argument is not allowed.
        """
        return Writer(self._backend, num_envs, batch_size, flush_interval, timeout, max_backlog)

    def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Batch:
        """Draw one batch, waiting until the buffer can supply it.

        In a training loop, use `batches`, which fetches ahead while you compute.

        An `n_step` or `sequence_length` above 1, `burn_in`, `offsets` and `hindsight` read several
        steps for each row. They need steps that were stored by a writer or by `add_episode`, in a
        buffer that is not a reservoir and has no `max_times_sampled`. Windows also need the uniform
        or the prioritized sampler.

        Args:
            n: How many rows the batch has. With `group_by`, how many groups.
            beta: The exponent of the prioritized sampler's importance weights. By default, the
                buffer's `beta`.
            timeout: How many seconds to wait for enough items, or for the limiter. By default, the
                client's timeout.
            replace: Whether a batch may hold the same item twice. By default, the buffer's
                `replace` decides.
            normalize: The number by which the importance weights are divided.
                Defaults to `"batch"`.

                - `"batch"`: the largest weight in the batch.
                - `"buffer"`: the largest weight of any item that could be drawn.
                - `"none"`: 1, which leaves each weight at `(size * probability) ** -beta`.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            n_step: Returns n-step transitions, and needs `gamma`. The reward becomes the discounted
                sum of this many steps' rewards, or of fewer if the episode has no more. The next
                state and the end flags come from the last of those steps. By default, each row is
                one step.
            gamma: The discount factor, from 0 to 1. With it, `batch.discounts` is `gamma ** k` for
                a row of k steps, or 0 if the last of them terminated the episode. By default, the
                batch has no discounts.
            sequence_length: Makes each row a *window* of this many consecutive steps of one
                episode, so that each field has the shape `(n, sequence_length, ...)`. A window is
                drawn with the priority of its first step. By default, rows are not windows.
            pad: Lets a window start at any step. One that has too few steps is filled with zeros on
                the right, where `batch.mask` is false. Defaults to `False`.
            cross_episodes: Lets a window continue into the next episode of the same stream.
                Defaults to `False`.
            stride: Starts windows only at the steps 0, `stride`, `2 * stride` and so on of an
                episode. Defaults to `1`.
            first_only: The fields to return for only the first step of each window, with the shape
                `(n, ...)`, such as a recurrent state. Name them as in `fields`. By default, none.
            burn_in: Also returns this many steps before each window, so that its fields have the
                shape `(n, burn_in + sequence_length, ...)`. Where the episode has none, there are
                zeros on the left, and `batch.mask` is false. `first_only` fields then come from the
                earliest real step. Defaults to `0`.
            offsets: For fields or groups of fields, named as in `fields`, the distances from the
                row's step at which to read them, as in `{"obs": [-1, 0], "action": range(16)}`.
                Such a field has the shape `(n, k, ...)` for k offsets, and `batch.masks[name]` is
                false where the episode has no such step. It cannot be combined with windows or
                hindsight, or name a field that `n_step` changes. By default, no field has offsets.
            pad_mode: What `offsets` gives where the episode has no such step: `"edge"` repeats the
                nearest step, and `"zero"` gives zeros. By default, `"edge"`.
            hindsight: A `Hindsight`, which gives some of the rows new goals and rewards. It cannot
                be combined with windows, or with an `n_step` above 1. By default, goals stay as
                stored.

        Returns:
            A `Batch` of `n` rows, or of the rows of `n` groups, group by group.

        Raises:
            WaitTimeoutError: The buffer could not supply the batch in time. The message says why.
            InvalidRequestError: An option is unknown or cannot work with the others or with this
                buffer, or the buffer could never supply `n` rows.
            SchemaError: An option needs a field that the buffer does not have.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        sampling = self._sampling(n, beta, options)
        wait = self._backend.context.resolve_timeout(timeout)
        return sampling.draw(wait)

    def _sampling(self, n: int, beta: float | None, options: SampleOptions) -> Sampling:
        sampling = Sampling.of(self._backend, n, beta, options)
        if "fields" in options:
            report_values(self._backend, "fields", options["fields"])
        if "first_only" in options:
            report_values(self._backend, "first_only", options["first_only"])
        return sampling

    def _field_names(self, fields: FieldNames | None) -> list[str | Path] | None:
        names = field_names(fields)
        report_values(self._backend, "fields", fields)
        return names

    def _row_shape(self, call: str, options: ShapeOptions) -> messages.RowShape:
        shape = row_shape(call, options)
        report_values(self._backend, "first_only", options.get("first_only"))
        return shape

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = math.inf,
        **options: Unpack[SampleOptions],
    ) -> Batches:
        """Iterate over batches without end, fetching them ahead while you compute.

        ```python
        with buffer.batches(256) as batches:
            for batch in batches:
                batches.update_priorities(batch.ids, train(batch))
        ```

        An `n_step` or `sequence_length` above 1, `burn_in`, `offsets` and `hindsight` read several
        steps for each row. They need steps that were stored by a writer or by `add_episode`, in a
        buffer that is not a reservoir and has no `max_times_sampled`. Windows also need the uniform
        or the prioritized sampler.

        Args:
            n: How many rows each batch has. With `group_by`, how many groups.
            prefetch: How many batches to request ahead, from 0 to 32. Such a batch is drawn before
                your latest updates are applied. Pass 0 if the buffer's `seed` must repeat the draws
                exactly. By default 2, or 0 if sampling removes items, as in a queue. There, any
                higher value fetches one batch ahead, which is lost when the iterator closes.
            beta: The exponent of the prioritized sampler's importance weights, or a function that
                gives it for each batch's number, counted from 0. `linear` makes such a function. By
                default, the buffer's `beta`.
            timeout: How many seconds to wait for each batch. `None` means the client's timeout.
                Defaults to `math.inf`.
            replace: Whether a batch may hold the same item twice. By default, the buffer's
                `replace` decides.
            normalize: The number by which the importance weights are divided.
                Defaults to `"batch"`.

                - `"batch"`: the largest weight in the batch.
                - `"buffer"`: the largest weight of any item that could be drawn.
                - `"none"`: 1, which leaves each weight at `(size * probability) ** -beta`.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            n_step: Returns n-step transitions, and needs `gamma`. The reward becomes the discounted
                sum of this many steps' rewards, or of fewer if the episode has no more. The next
                state and the end flags come from the last of those steps. By default, each row is
                one step.
            gamma: The discount factor, from 0 to 1. With it, `batch.discounts` is `gamma ** k` for
                a row of k steps, or 0 if the last of them terminated the episode. By default, the
                batch has no discounts.
            sequence_length: Makes each row a *window* of this many consecutive steps of one
                episode, so that each field has the shape `(n, sequence_length, ...)`. A window is
                drawn with the priority of its first step. By default, rows are not windows.
            pad: Lets a window start at any step. One that has too few steps is filled with zeros on
                the right, where `batch.mask` is false. Defaults to `False`.
            cross_episodes: Lets a window continue into the next episode of the same stream.
                Defaults to `False`.
            stride: Starts windows only at the steps 0, `stride`, `2 * stride` and so on of an
                episode. Defaults to `1`.
            first_only: The fields to return for only the first step of each window, with the shape
                `(n, ...)`, such as a recurrent state. Name them as in `fields`. By default, none.
            burn_in: Also returns this many steps before each window, so that its fields have the
                shape `(n, burn_in + sequence_length, ...)`. Where the episode has none, there are
                zeros on the left, and `batch.mask` is false. `first_only` fields then come from the
                earliest real step. Defaults to `0`.
            offsets: For fields or groups of fields, named as in `fields`, the distances from the
                row's step at which to read them, as in `{"obs": [-1, 0], "action": range(16)}`.
                Such a field has the shape `(n, k, ...)` for k offsets, and `batch.masks[name]` is
                false where the episode has no such step. It cannot be combined with windows or
                hindsight, or name a field that `n_step` changes. By default, no field has offsets.
            pad_mode: What `offsets` gives where the episode has no such step: `"edge"` repeats the
                nearest step, and `"zero"` gives zeros. By default, `"edge"`.
            hindsight: A `Hindsight`, which gives some of the rows new goals and rewards. It cannot
                be combined with windows, or with an `n_step` above 1. By default, goals stay as
                stored.

        Returns:
            A `Batches` iterator, which also takes updates. Errors that need the server's answer are
            raised as you iterate, and `Batches` lists them.

        Raises:
            InvalidRequestError: An option is unknown, or has a value that is not allowed.
        """
        schedule, fixed = (beta, None) if callable(beta) else (None, beta)
        return Batches(
            self._sampling(n, fixed, options),
            schedule,
            None if prefetch is None else check_count(prefetch, "prefetch", 0, MAX_PREFETCH),
            self._backend.context.resolve_timeout(timeout),
        )

    def sample_episodes(
        self,
        n: int,
        *,
        beta: float | None = None,
        replace: bool | None = None,
        normalize: messages.Normalize = "batch",
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> list[Batch]:
        """Draw whole episodes, waiting until the buffer can supply them.

        An episode is *whole* if it has ended and the buffer holds all of its steps. It is drawn
        with the priority of its first step.

        Args:
            n: How many episodes to draw.
            beta: The exponent of the prioritized sampler's importance weights. By default, the
                buffer's `beta`.
            replace: Whether the same episode may be drawn twice. By default, the buffer's `replace`
                decides.
            normalize: The number by which the importance weights are divided.
                Defaults to `"batch"`.

                - `"batch"`: the largest weight in the batch.
                - `"buffer"`: the largest weight of any item that could be drawn.
                - `"none"`: 1, which leaves each weight at `(size * probability) ** -beta`.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            timeout: How many seconds to wait for enough episodes, or for the limiter. By default,
                the client's timeout.

        Returns:
            A list of `n` batches, each with one row for each step of its episode. All rows of an
            episode have that episode's probability and weight.

        Raises:
            WaitTimeoutError: The buffer could not supply the episodes in time.
            InvalidRequestError: No item was stored by a writer or by `add_episode`, the buffer is a
                reservoir or has `max_times_sampled`, or its sampler does not draw at random.
            SchemaError: `fields` names a field that the buffer does not have.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        options = SampleOptions(replace=replace, normalize=normalize, fields=fields)
        sampling = self._sampling(n, beta, options)
        sampling.request.whole_episodes = True
        wait = self._backend.context.resolve_timeout(timeout)
        rows = self._backend.call(commands.SAMPLE, sampling.request, wait)
        assert rows.episodes is not None
        return split_episodes(sampling.batch(rows), rows.episodes)

    def episodes(self, *, fields: FieldNames | None = None) -> Iterator[Batch]:
        """Iterate over the whole episodes, oldest first. This does not count as sampling.

        An episode is *whole* if it has ended and the buffer holds all of its steps. The iterator
        covers those that are whole at this call, and skips any that lose a step before they are
        read.

        Args:
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.

        Returns:
            An iterator with one `Batch` for each episode, which has one row for each step.

        Raises:
            InvalidRequestError: The buffer is a reservoir.
            SchemaError: `fields` names a field that the buffer does not have. This is raised as you
                iterate.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        names = self._field_names(fields)
        reply = self._backend.call(commands.EPISODE_STARTS, _NO_ARGUMENTS)
        self._backend.warn(reply.problems)
        coding = self._backend.frame_coding()

        def read(starts: NDArray[np.int64]) -> tuple[NDArray[np.int64], tuple[Batch, ...]]:
            request = messages.GetEpisodes(pack(starts[:_EPISODES_PER_CALL]), names, coding)
            rows = self._backend.call(commands.GET_EPISODES, request)
            assert rows.episodes is not None
            episodes = split_episodes(batch_of(rows), rows.episodes)
            return starts[rows.episodes.lengths.shape[0] :], tuple(episodes)

        return over_episodes(unpack_owned(reply.ids), read)

    def epoch(
        self,
        n: int,
        last: Literal["short", "merge", "drop"] = "short",
        *,
        fields: FieldNames | None = None,
        **options: Unpack[ShapeOptions],
    ) -> Iterator[Batch]:
        """Make one shuffled pass over the items. This does not count as sampling.

        The pass covers the items that the buffer holds at this call, and skips any that are removed
        before they are read. It leaves out those that could not be drawn, such as the members of a
        group that is not ready. Every weight and probability is 1.

        Rows can have the shapes of `sample`. With `sequence_length`, the pass gives each valid
        window once, and skips any that loses a step before it is read.

        Args:
            n: How many rows each batch has. With `group_by`, how many groups.
            last: What to do with the items that are left over at the end. Defaults to `"short"`.

                - `"short"`: return them as a smaller batch.
                - `"merge"`: add them to the last full batch, if there is one.
                - `"drop"`: leave them out.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            n_step: Returns n-step transitions, and needs `gamma`. The reward becomes the discounted
                sum of this many steps' rewards, or of fewer if the episode has no more. The next
                state and the end flags come from the last of those steps. By default, each row is
                one step.
            gamma: The discount factor, from 0 to 1. With it, `batch.discounts` is `gamma ** k` for
                a row of k steps, or 0 if the last of them terminated the episode. By default, the
                batch has no discounts.
            sequence_length: Makes each row a *window* of this many consecutive steps of one
                episode, so that each field has the shape `(n, sequence_length, ...)`. By default,
                rows are not windows.
            pad: Lets a window start at any step. One that has too few steps is filled with zeros on
                the right, where `batch.mask` is false. Defaults to `False`.
            cross_episodes: Lets a window continue into the next episode of the same stream.
                Defaults to `False`.
            stride: Starts windows only at the steps 0, `stride`, `2 * stride` and so on of an
                episode. Defaults to `1`.
            first_only: The fields to return for only the first step of each window, with the shape
                `(n, ...)`, such as a recurrent state. Name them as in `fields`. By default, none.
            burn_in: Also returns this many steps before each window, so that its fields have the
                shape `(n, burn_in + sequence_length, ...)`. Where the episode has none, there are
                zeros on the left, and `batch.mask` is false. `first_only` fields then come from the
                earliest real step. Defaults to `0`.
            offsets: For fields or groups of fields, named as in `fields`, the distances from the
                row's step at which to read them, as in `{"obs": [-1, 0], "action": range(16)}`.
                Such a field has the shape `(n, k, ...)` for k offsets, and `batch.masks[name]` is
                false where the episode has no such step. It cannot be combined with windows or
                hindsight, or name a field that `n_step` changes. By default, no field has offsets.
            pad_mode: What `offsets` gives where the episode has no such step: `"edge"` repeats the
                nearest step, and `"zero"` gives zeros. By default, `"edge"`.

        Returns:
            An iterator of `Batch` objects.

        Raises:
            InvalidRequestError: An option is unknown, or cannot work with the others or with this
                buffer.
            SchemaError: `fields` names a field that the buffer does not have. This is raised as you
                iterate.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        n, names = check_count(n, "the batch size"), self._field_names(fields)
        if last not in ("short", "merge", "drop"):
            raise InvalidRequestError(
                f"last is {show(last)}, but must be 'short', 'merge' or 'drop'"
            )
        backend, shape = self._backend, self._row_shape("epoch", options)
        reply = backend.call(commands.EPOCH, shape)
        backend.warn(reply.problems)
        arguments = shape.shape_options()
        arguments["skip_invalid"] = shape.sequence_length is not None

        def read(ids: NDArray[np.int64]) -> Batch:
            request = messages.Get(pack(ids), names, backend.frame_coding(), **arguments)
            return read_rows(backend, request)

        return over_items(unpack_owned(reply.ids), read, n * reply.group_size, last)

    def take(
        self,
        n: int,
        *,
        lease: float = 60,
        missing: str | Path | None = None,
        partial: bool = False,
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Lease a batch from a queue. Its items come back unless you ack it.

        ```python
        with queue.take(32) as batch:  # Acks at the end, or releases on an exception.
            learn(batch)
        ```

        The items stay in the buffer, hidden from other draws and counted against its capacity,
        until `Batch.ack` consumes them or `Batch.release` returns them to the front. A background
        thread renews the lease for as long as you refer to the batch, or to one made from it.

        Closing the client, or the end of the process, releases the batch. If you pickle it, as a
        `DataLoader` worker does, it is not released then: the process that loads it renews it too,
        and can ack it. A take that fails or is interrupted leaves no items leased.

        Args:
            n: How many items to take. With `group_by` and without `missing`, how many groups.
            lease: How many seconds after the last word from this process the items come back, as
                they must if it is killed. Defaults to `60`.
            missing: A late field, as a dotted name or a tuple of keys. The batch then has single
                items that lack this field, oldest first, for you to fill with `update`. This works
                in any kind of buffer, and is no draw: it ignores `min_size` and the limiter, and
                the ack consumes nothing. By default, the batch has items that are ready.
            partial: Whether to return up to `n` as soon as there is one. Defaults to `False`.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            timeout: How many seconds to wait for enough items. By default, the client's timeout.

        Returns:
            A `Batch` to ack or release, or to use in a `with` block.

        Raises:
            WaitTimeoutError: The buffer could not supply the batch in time. The message says why.
            InvalidRequestError: The buffer could never supply `n`, or without `missing` it does not
                consume and block as a queue does.
            SchemaError: `fields` names a field that the buffer does not have, or `missing` names
                one that is not late.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        names, coding = self._field_names(fields), self._backend.frame_coding()
        request = requests.take_request(n, lease, missing, partial, names, coding)
        return take(self, request, self._backend.context.resolve_timeout(timeout))

    def take_step(
        self,
        step: int,
        n: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        balance: str | Path | None = None,
        max_tokens: int | None = None,
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Get one rank's share of a training step, from a queue on one server.

        ```python
        share = queue.take_step(step, 64, rank=rank, world_size=8, balance="tokens")
        learn(share)
        queue.commit_step(step)  # Once a checkpoint holds this step.
        ```

        The first call for a step fixes its items. Every later call, from any process and with any
        `world_size`, shares out the same ones until `commit_step` frees them. So a trainer that
        resumes from a checkpoint replays the steps after it exactly. The ranks that train together
        must pass the same `world_size`, `balance` and `max_tokens`, or their shares do not match.

        Args:
            step: The step's number, from 0.
            n: How many items the step has, over all ranks. With `group_by`, how many groups.
            rank: Whose share to return, from 0 to `world_size - 1`. Defaults to `0`.
            world_size: How many ranks there are. It must divide `n`, since each rank gets equally
                many items or whole groups. Defaults to `1`.
            balance: A field of variable length, such as the tokens. The sums of its lengths are
                made as even as may be between the ranks. By default, lengths are ignored.
            max_tokens: With `balance`, cuts the share into `Batch.parts`, each of which is a single
                row or has lengths that sum to at most this. By default, there is one part.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            timeout: How many seconds to wait for enough items. By default, the client's timeout.

        Returns:
            A `Batch` whose rows come group by group, with `parts` and `total_tokens`.

        Raises:
            WaitTimeoutError: The buffer could not fill the step in time. The message says why.
            ConflictError: The step is committed, was fixed with another `n`, or could never fill
                because the steps that are not committed hold too many items.
            InvalidRequestError: The arguments do not fit together, the buffer does not consume and
                block as a queue does, or it has shards.
            SchemaError: `fields` or `balance` names a field that the buffer does not have.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        names, coding = self._field_names(fields), self._backend.frame_coding()
        request = requests.step_request(
            step, n, rank, world_size, balance, max_tokens, names, coding
        )
        wait = self._backend.context.resolve_timeout(timeout)
        rows = self._backend.call(commands.TAKE_STEP, request, wait)
        self._backend.warn(rows.problems)
        return batch_of(rows)

    def commit_step(self, step: int) -> None:
        """Consume the items of all steps up to this one, which can then not be taken again.

        Call it once a checkpoint holds the step. Committing a step again is harmless.

        Args:
            step: The newest step that will not have to be replayed.

        Raises:
            InvalidRequestError: The buffer does not consume and block as a queue does, or it has
                shards.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        self._backend.call(commands.COMMIT_STEP, requests.commit_request(step))

    def dropped(self, after: int = 0) -> list[Drop]:
        """List the groups or items that the buffer has dropped, among its last 65,536 drops.

        Args:
            after: Lists only the drops with a higher `number`. Pass that of the last one that you
                have seen. Defaults to `0`.

        Returns:
            A `Drop` for each, oldest first.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return drops_of(self._backend.call(commands.DROPPED, requests.drops_request(after)))

    def update_priorities(self, ids: Any, priorities: Any) -> UpdateResult:
        """Set the priorities of items. If an id is listed twice, its last value wins.

        In a training loop, use `Batches.update_priorities`, which needs no request of its own.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.
            priorities: One new priority for each id, as a list, array or tensor with the shape of
                `ids`. It may have an extra last axis of size 1.

        Returns:
            An `UpdateResult`, which counts the ids that were applied and those whose items were
            gone.

        Raises:
            InvalidRequestError: A priority is negative or not finite, the shapes differ, or `ids`
                has a narrower dtype than int64. No priority was changed.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        request = priority_update(*pair_priorities(ids, priorities))
        return self._result(self._backend.call(commands.UPDATE_PRIORITIES, request))

    def _result(self, reply: messages.Applied) -> UpdateResult:
        if reply.problems:
            self._backend.warn(reply.problems)
        return update_result(reply)

    def ids(self) -> NDArray[np.int64]:
        """List the ids of all items in the buffer.

        Returns:
            The ids as an int64 array, oldest item first.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return unpack_owned(self._backend.call(commands.IDS, _NO_ARGUMENTS).ids)

    def get(
        self, ids: Any, *, fields: FieldNames | None = None, **options: Unpack[ShapeOptions]
    ) -> Batch:
        """Read items by their ids. This does not count as sampling.

        Rows can have the shapes of `sample`: each is what `sample` would return if it drew that id.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.
            fields: The fields to return: one name, or a list of keys, dotted names such as
                `"obs.camera"`, or tuples of keys. By default, all of them.
            n_step: Returns n-step transitions, and needs `gamma`. The reward becomes the discounted
                sum of this many steps' rewards, or of fewer if the episode has no more. The next
                state and the end flags come from the last of those steps. By default, each row is
                one step.
            gamma: The discount factor, from 0 to 1. With it, `batch.discounts` is `gamma ** k` for
                a row of k steps, or 0 if the last of them terminated the episode. By default, the
                batch has no discounts.
            sequence_length: Makes each row a *window* of this many consecutive steps of one
                episode, so that each field has the shape `(n, sequence_length, ...)`. By default,
                rows are not windows.
            pad: Lets a window start at any step. One that has too few steps is filled with zeros on
                the right, where `batch.mask` is false. Defaults to `False`.
            cross_episodes: Lets a window continue into the next episode of the same stream.
                Defaults to `False`.
            stride: Starts windows only at the steps 0, `stride`, `2 * stride` and so on of an
                episode. Defaults to `1`.
            first_only: The fields to return for only the first step of each window, with the shape
                `(n, ...)`, such as a recurrent state. Name them as in `fields`. By default, none.
            burn_in: Also returns this many steps before each window, so that its fields have the
                shape `(n, burn_in + sequence_length, ...)`. Where the episode has none, there are
                zeros on the left, and `batch.mask` is false. `first_only` fields then come from the
                earliest real step. Defaults to `0`.
            offsets: For fields or groups of fields, named as in `fields`, the distances from the
                row's step at which to read them, as in `{"obs": [-1, 0], "action": range(16)}`.
                Such a field has the shape `(n, k, ...)` for k offsets, and `batch.masks[name]` is
                false where the episode has no such step. It cannot be combined with windows or
                hindsight, or name a field that `n_step` changes. By default, no field has offsets.
            pad_mode: What `offsets` gives where the episode has no such step: `"edge"` repeats the
                nearest step, and `"zero"` gives zeros. By default, `"edge"`.

        Returns:
            A `Batch` of the items in the order of `ids`, in which every weight and probability
            is 1. It leaves out the items that are gone, and counts them in its `stale`.

        Raises:
            InvalidRequestError: No valid window starts at one of the items, or an option is unknown
                or cannot work with the others or with this buffer.
            SchemaError: `fields` names a field that the buffer does not have.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        wanted, names = pack(to_ids(ids)), self._field_names(fields)
        shape = self._row_shape("get", options).shape_options() if options else {}
        request = messages.Get(wanted, names, self._backend.frame_coding(), **shape)
        return read_rows(self._backend, request)

    def update(self, ids: Any, fields: Mapping[str, Any]) -> UpdateResult:
        """Overwrite or fill fields of stored items. If an id is listed twice, its last value wins.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.
            fields: The new values of the fields to change, nested as in an item. Each has the shape
                of `ids` as its leading axes. The other fields stay as they are.

        Returns:
            An `UpdateResult`, which counts the ids that were applied and those whose items were
            gone.

        Raises:
            SchemaError: A field does not fit the buffer's schema, or is an end flag such as
                `terminated` of a step in an episode, which cannot be changed.
            ConflictError: An item is fixed in a step of `take_step`.
            MemoryLimitError: The new values do not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        wanted = to_ids(ids)

        def update(values: dict[Path, Value]) -> messages.Applied:
            request = messages.Update(pack(wanted), self._backend.pack(values, wanted.ndim))
            return self._backend.call(commands.UPDATE, request)

        return self._result(self._backend.with_values(fields, wanted.ndim, update))

    def delete(self, ids: Any) -> UpdateResult:
        """Remove items. An episode that loses a step no longer counts as whole.

        Args:
            ids: The items' ids, as a list or as an int64 array or tensor of any shape. The id -1
                marks padding, and is ignored.

        Returns:
            An `UpdateResult`, which counts the items that were removed and the ids whose items were
            already gone.

        Raises:
            ConflictError: An item is fixed in a step of `take_step`.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        request = messages.Delete(pack(to_ids(ids)))
        return self._result(self._backend.call(commands.DELETE, request))

    def clear(self) -> None:
        """Remove every item. The buffer keeps its schema, its options and its snapshots.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        self._backend.call(commands.CLEAR, _NO_ARGUMENTS)

    def replace_shard(self, old_url: str, new_url: str) -> Replacement:
        """Put an empty shard in the place of one that is gone for good.

        The new shard gets the buffer's current options and schema. Every client follows by itself,
        whether it is running or opens the buffer later, with the old or the new url in its list.
        The old shard's ids are stale from now on, and it is not used again even if it comes back.
        If the call fails or is killed, repeat it. It takes a little over a second.

        Args:
            old_url: The url of the shard's server, which must be down or have lost the shard.
            new_url: The url of a running server that has the same token and no buffer of this
                name. It may be `old_url`, if that server has started with an empty data folder.
                Every client must be able to reach it under this url.

        Returns:
            A `Replacement`, which says how many items were lost.

        Raises:
            InvalidRequestError: `old_url` is not one of the buffer's shards, or a url is malformed.
            ConflictError: The old shard is alive and has its data, or has already been replaced by
                another server, or the new server already holds a buffer of this name.
            MemoryLimitError: The shard does not fit under the new server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return replacement_of(self._backend.replace_shard(old_url, new_url))

    def info(self) -> BufferInfo:
        """Ask the server for the buffer's state.

        Returns:
            A `BufferInfo` with the buffer's size, options, schema and counters at this instant.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return info_of(self._backend.info())

    def configure(self, **options: Unpack[ChangeableOptions]) -> None:
        """Change some of the buffer's options. Those that you leave out keep their values.

        The new values also apply to the items that are already stored. Changing
        `samples_per_insert` or `tolerance` makes the limiter count afresh, and
        `samples_per_insert=None` releases the clients that it holds back.

        A new `capacity` keeps the items' ids, priorities and episodes, and the buffer's other calls
        wait while the items move. If it is too small for them, the buffer evicts by its own rule.

        Args:
            capacity: How many items the buffer can hold, at most `2**30`.
            min_size: Sampling waits until the buffer holds this many items.
            samples_per_insert: Sets a limiter, which makes the learners or the actors wait,
                whichever side is ahead, so that this many items are sampled for each item that is
                stored. `None` means no limiter. It cannot be above `max_times_sampled`, and cannot
                be used with `eviction="block"`.
            tolerance: How many sampled items the learners may be ahead of that ratio, or behind it,
                before one side waits. `None` means `samples_per_insert * max(0.1 * min_size, 1)`.
            alpha: How strongly priorities count. The prioritized sampler draws an item in
                proportion to its *mass*, which is
                `(min(priority, max_priority) + epsilon) ** alpha`.
            beta: The exponent of the prioritized sampler's importance weights, for samples that
                give none of their own. 0 makes every weight 1, and 1 corrects fully for the
                priorities.
            epsilon: A number that is added to each priority, so that an item whose priority is 0
                can still be drawn.
            max_priority: Sampling treats any higher priority as this value. `None` means no limit.
            initial_priority: The priority of an item that is stored without one. Give a number, or
                `"max"` for the largest priority in the buffer at that time, which is 1 in an empty
                buffer.
            stratified: Whether the prioritized sampler, when it draws n items with replacement,
                divides the total mass into n equal slices and draws one item from each.
            durability: How the server saves the buffer.

                - `"snapshot"`: it takes snapshots on a timer and when it stops. A crash loses the
                  changes since the last one.
                - `"journal"`: it also logs each change, so a crash loses none that it acknowledged.
                - `"none"`: it takes a snapshot only when you ask for one.
            journal_sync: When the journal is forced onto the disk, which decides what a power cut
                loses.

                - `"second"`: about once a second.
                - `"always"`: before each change is acknowledged.
            group_timeout: With `group_by`, how many seconds after its first member a group that is
                not ready is dropped.
            min_version: Drops the items whose `version` field is below this integer, now and as
                they arrive. A group is judged once it is full, by its lowest version. Leased items
                are judged when they come back, and those fixed in a step never. `None` means no
                limit.

        Raises:
            InvalidRequestError: An option is unknown, is fixed when a buffer is created, has a
                value that is not allowed, or cannot work with another.
            ConflictError: The buffer evicts nothing, as in a queue, and its items do not fit the
                new capacity.
            MemoryLimitError: The new capacity does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        self._backend.configure(options)
        report_ignored(self._backend, options, self._backend.info)

    def add_field(self, name: str | Path, field: Field, default: Any) -> None:
        """Give every item one more field.

        The stored items get the default, and so does any later item that leaves the field out.
        Writers that are running can therefore go on as they are, or start to give the field. Adding
        the same field with the same default again changes nothing. If the items no longer fit
        `max_bytes`, the buffer evicts by its own rule.

        Args:
            name: The field's name. A nested one is dotted, as in `"obs.depth"`, or a tuple of keys.
            field: Its dtype and shape. It cannot be late, or be an end flag such as `truncated`.
            default: One item's value, of up to 1 MiB. For a field of numbers with a fixed shape,
                anything that NumPy broadcasts to that shape will do, such as `0`.

        Raises:
            SchemaError: The buffer has no schema yet, the name or the field is not allowed, or the
                default does not fit the field.
            ConflictError: The buffer has another field of that name, or it evicts nothing and its
                items would pass `max_bytes`.
            MemoryLimitError: The field does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        self._backend.call(commands.ADD_FIELD, add_field_request(name, field, default))

    def snapshot(self, name: str | None = None) -> Snapshot:
        """Save the buffer as it is now, and wait until the file is safely on the server's disk.

        Other clients can go on storing and sampling meanwhile. The server keeps the snapshot until
        you delete it or the buffer.

        Args:
            name: A name for `restore`, such as `"step-1000"`: printable text of up to 64 bytes. An
                earlier snapshot of that name is deleted once this one is safe. By default, the
                server makes a name.

        Returns:
            The new `Snapshot`, which you can pass to `restore`.

        Raises:
            InvalidRequestError: The name is not allowed.
            StorageError: The server could not write the file.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        request = messages.TakeSnapshot(name=None if name is None else check_snapshot_name(name))
        entry = self._backend.call(commands.SNAPSHOT, request)
        report_temporary(self._backend, "was saved by snapshot()")
        return snapshot_of(entry)

    def delete_snapshot(self, name: str | Snapshot) -> None:
        """Remove a snapshot.

        A restart needs the newest snapshot, unless `durability` is `"none"`. So that one only
        loses its name, and stays as an automatic snapshot until later ones replace it.

        Args:
            name: A `Snapshot`, or its name.

        Raises:
            InvalidRequestError: The buffer has no such snapshot.
            ConflictError: It is an automatic snapshot, and a restart needs it.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        name = name.name if isinstance(name, Snapshot) else name
        names = self._backend.snapshot_names()
        # Judged by the list, since a retry after a crash finds it gone. Some shards may lack it.
        self._backend.call(commands.DELETE_SNAPSHOT, messages.DeleteSnapshot(name, missing_ok=True))
        if name not in names:
            raise InvalidRequestError(
                f"buffer {self.name!r} has no snapshot named {show(name)}{suggest(name, names)}"
            )

    def snapshots(self) -> list[Snapshot]:
        """List the buffer's snapshots, both the automatic ones and those that you asked for.

        Returns:
            A `Snapshot` for each, oldest first.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        reply = self._backend.call(commands.SNAPSHOTS, _NO_ARGUMENTS)
        return [snapshot_of(entry) for entry in reply.snapshots]

    def restore(self, name: str | Snapshot | None = None) -> Snapshot:
        """Replace the buffer's contents with a snapshot. The buffer keeps its current options.

        Other calls to the buffer wait until this is done. Fields that were added since get their
        defaults. If the buffer has shrunk since, it evicts what does not fit.

        Args:
            name: A `Snapshot`, or its name. By default, the newest snapshot.

        Returns:
            The `Snapshot` that was restored.

        Raises:
            InvalidRequestError: The buffer has no such snapshot.
            ConflictError: The buffer has shrunk below the snapshot's items, and evicts nothing.
            StorageError: The snapshot's file is damaged or cannot be read.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        request = messages.Restore(name.name if isinstance(name, Snapshot) else name)
        return snapshot_of(self._backend.call(commands.RESTORE, request))

    def copy_to(
        self, client: Any, name: str | None = None, **options: Unpack[CopyOptions]
    ) -> "Buffer":
        """Copy one instant of the buffer to a new one, while writers and learners go on using it.

        ```python
        moved = buffer.copy_to(replayhub.Client("http://b:8000,http://c:8000"), capacity=2_000_000)
        ```

        The copy has the same items under new ids, with their order, priorities, `times_sampled`,
        episodes, groups and missing late fields. Items that are leased or fixed in a step come as
        ordinary items. Nobody sees the copy until it is whole and saved, so if this call fails or
        any process is killed, the copy is either whole or absent.

        Args:
            client: The `Client` of the server or shards that get the copy. It may be the buffer's
                own.
            name: The copy's name. By default, the buffer's.
            **options: Any options of `Client.create_buffer`, such as `capacity` or `kind`. The
                others are the buffer's own, except that a `kind` brings its presets.

        Returns:
            The copy.

        Raises:
            ConflictError: A buffer of that name exists, or the items do not fit the copy's
                `capacity` or `max_bytes`. Or the copy was interrupted: a server restarted, or this
                buffer was cleared, restored, resized or given a field.
            SchemaError: The items do not fit a given `schema`, `roles` or `frames`.
            MemoryLimitError: The copy does not fit under its server's memory limit, or this
                buffer's server has too many copies and exports under way.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        if not isinstance(getattr(client, "_backend", None), Backend):
            raise InvalidRequestError(
                f"copy_to(client) got {show(client)}, but needs the Client of the copy's server"
            )
        name = self.name if name is None else name
        info = copy_buffer(self._backend, client._backend, name, wire_options(options))
        copy = Buffer(client, name)
        copy._backend.note(info)
        report_ignored(copy._backend, options, lambda: info)
        return copy
