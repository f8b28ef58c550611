"""A named buffer on a server."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol, Unpack

import numpy as np
from numpy.typing import NDArray

from ._backends.base import Backend
from ._backends.prefetcher import MAX_PREFETCH
from ._batch.batch import Batch, batch_of, split_episodes
from ._results import BufferInfo, Snapshot, UpdateResult, info_of, snapshot_of, update_result
from ._sampling.batches import Batches
from ._sampling.epoch import one_pass
from ._sampling.options import FieldNames, SampleOptions, Sampling, field_names
from ._writing.writer import Writer
from .protocol import commands, messages
from .protocol.data.arrays import pack, unpack_owned
from .protocol.data.schema import count_items
from .protocol.data.tree import flatten_item
from .protocol.data.values import to_ids, to_priorities, to_values
from .protocol.errors import InvalidRequestError, show
from .protocol.limits import check_count

_NO_ARGUMENTS = messages.Request()
_EPISODES_PER_CALL = 256


class _BufferOwner(Protocol):
    """What a buffer needs of its `Client`, whose module imports this one."""

    _backend: Backend

    @property
    def url(self) -> str: ...


class Buffer:
    """Get one from `Client.create_buffer` or `Client.buffer`.

    It is thread-safe, survives fork, and pickles as an address. Where a call takes `timeout`,
    None is the client's, 0 does not wait and `math.inf` waits for ever.
    """

    def __init__(self, client: _BufferOwner, name: str) -> None:
        self._client = client
        self._backend = client._backend.buffer(name)

    @property
    def name(self) -> str:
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
        """Store one item and return its id. For an actor's loop, `writer` is far faster."""
        request = messages.Store(self._backend.pack(to_values(flatten_item(item)), 0), single=True)
        priorities = None if priority is None else to_priorities(priority, ())
        return int(self._store(request, priorities, timeout)[0])

    def extend(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        """Store columns with a leading batch axis, all rows or none, and return their ids."""
        return self._store_columns(items, priorities, timeout, episode=False)

    def add_episode(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        """Like `extend`, for the steps of one whole episode."""
        return self._store_columns(items, priorities, timeout, episode=True)

    def _store_columns(
        self, items: Mapping[str, Any], priorities: Any, timeout: float | None, *, episode: bool
    ) -> NDArray[np.int64]:
        values = to_values(flatten_item(items))
        lead = (count_items(values),)
        given = None if priorities is None else to_priorities(priorities, lead)
        request = messages.Store(self._backend.pack(values, 1), episode=episode)
        return self._store(request, given, timeout)

    def _store(
        self, request: messages.Store, priorities: NDArray[np.float64] | None, timeout: float | None
    ) -> NDArray[np.int64]:
        request.priorities = None if priorities is None else pack(priorities)
        wait = self._backend.context.resolve_timeout(timeout)
        return unpack_owned(self._backend.call(commands.STORE, request, wait).ids)

    def writer(
        self,
        *,
        num_envs: int | None = None,
        batch_size: int = 1024,
        flush_interval: float = 0.1,
        timeout: float | None = math.inf,
    ) -> Writer:
        """A writer that sends every `batch_size` items, 8 MiB or `flush_interval` seconds.

        Its consecutive steps are linked, as one stream or as `num_envs` streams along a leading
        axis. Its calls wait up to `timeout` for its backlog to drain.
        """
        return Writer(self._backend, num_envs, batch_size, flush_interval, timeout)

    def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Batch:
        """Draw `n` items, waiting until that is possible.

        How to draw: `replace`, `normalize`, `fields`. What shape to give them: `n_step` and
        `gamma`; `sequence_length` with `pad`, `cross_episodes`, `stride` and `first_only`; or
        `hindsight`. docs/episodes.md explains those.
        """
        sampling = Sampling.of(self._backend, n, beta, options)
        return sampling.batch(self._draw(sampling.request, timeout))

    def _draw(self, request: messages.Sample, timeout: float | None) -> messages.Rows:
        wait = self._backend.context.resolve_timeout(timeout)
        return self._backend.call(commands.SAMPLE, request, wait)

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = math.inf,
        **options: Unpack[SampleOptions],
    ) -> Batches:
        """Endless samples, `prefetch` of them drawn ahead. `beta` may be a function of the step."""
        schedule, fixed = (beta, None) if callable(beta) else (None, beta)
        return Batches(
            Sampling.of(self._backend, n, fixed, options),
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
        """Draw `n` whole episodes, each with the mass of its first step."""
        options = SampleOptions(replace=replace, normalize=normalize, fields=fields)
        sampling = Sampling.of(self._backend, n, beta, options)
        sampling.request.whole_episodes = True
        rows = self._draw(sampling.request, timeout)
        assert rows.episodes is not None
        return split_episodes(sampling.batch(rows), rows.episodes)

    def episodes(self, *, fields: FieldNames | None = None) -> Iterator[Batch]:
        """The episodes that are whole now and still are at their turn, oldest first."""
        names = field_names(fields)
        reply = self._backend.call(commands.EPISODE_STARTS, _NO_ARGUMENTS)

        def read(starts: NDArray[np.int64]) -> Iterator[Batch]:
            while len(starts):
                request = messages.Get(pack(starts[:_EPISODES_PER_CALL]), names, coded_frames=True)
                rows = self._backend.call(commands.GET_EPISODES, request)
                assert rows.episodes is not None
                starts = starts[rows.episodes.lengths.shape[0] :]
                yield from split_episodes(batch_of(rows), rows.episodes)

        return read(unpack_owned(reply.ids))

    def epoch(
        self,
        n: int,
        last: Literal["short", "merge", "drop"] = "short",
        *,
        fields: FieldNames | None = None,
    ) -> Iterator[Batch]:
        """One shuffled pass over the items that are here now and still are at their turn."""
        n, names = check_count(n, "the batch size"), field_names(fields)
        if last not in ("short", "merge", "drop"):
            raise InvalidRequestError(
                f"last is {show(last)}, but must be 'short', 'merge' or 'drop'"
            )
        order = unpack_owned(self._backend.call(commands.EPOCH, _NO_ARGUMENTS).ids)
        return one_pass(order, lambda ids: self.get(ids, fields=names), n, last)

    def update_priorities(self, ids: Any, priorities: Any) -> UpdateResult:
        """Set priorities. Of duplicate ids the last wins; ids that are gone count as stale."""
        wanted = to_ids(ids)
        values = to_priorities(priorities, wanted.shape)
        request = messages.UpdatePriorities(pack(wanted.reshape(-1)), pack(values))
        return update_result(self._backend.call(commands.UPDATE_PRIORITIES, request))

    def ids(self) -> NDArray[np.int64]:
        """The live ids, oldest first."""
        return unpack_owned(self._backend.call(commands.IDS, _NO_ARGUMENTS).ids)

    def get(self, ids: Any, *, fields: FieldNames | None = None) -> Batch:
        """Read items in the order of `ids`. Those that are gone count in `batch.stale`."""
        request = messages.Get(pack(to_ids(ids)), field_names(fields), coded_frames=True)
        return batch_of(self._backend.call(commands.GET, request))

    def update(self, ids: Any, fields: Mapping[str, Any]) -> UpdateResult:
        """Rewrite some fields. Their leading axes are the shape of `ids`."""
        wanted, values = to_ids(ids), to_values(flatten_item(fields))
        request = messages.Update(pack(wanted), self._backend.pack(values, wanted.ndim))
        return update_result(self._backend.call(commands.UPDATE, request))

    def delete(self, ids: Any) -> UpdateResult:
        """Remove items."""
        request = messages.Delete(pack(to_ids(ids)))
        return update_result(self._backend.call(commands.DELETE, request))

    def clear(self) -> None:
        """Remove every item. The schema stays."""
        self._backend.call(commands.CLEAR, _NO_ARGUMENTS)

    def info(self) -> BufferInfo:
        return info_of(self._backend.info())

    def configure(self, **options: Any) -> None:
        """Change `min_size`, the limiter, the priority options or durability."""
        self._backend.configure(options)

    def snapshot(self) -> Snapshot:
        """Save the buffer as it is now. Returns once that is safely on disk."""
        return snapshot_of(self._backend.call(commands.SNAPSHOT, messages.TakeSnapshot()))

    def snapshots(self) -> list[Snapshot]:
        """The saved snapshots, oldest first."""
        reply = self._backend.call(commands.SNAPSHOTS, _NO_ARGUMENTS)
        return [snapshot_of(entry) for entry in reply.snapshots]

    def restore(self, name: str | Snapshot | None = None) -> Snapshot:
        """Replace the contents with a snapshot, by default the newest. The config stays."""
        request = messages.Restore(name.name if isinstance(name, Snapshot) else name)
        return snapshot_of(self._backend.call(commands.RESTORE, request))
