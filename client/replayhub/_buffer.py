"""A named buffer on a server."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._batch import Batch, batch_of
from ._batches import Batches
from ._epoch import one_pass
from ._feed import MAX_PREFETCH
from ._net.transport import management
from ._remote import FieldNames, Remote, field_names, sample_request
from ._results import BufferInfo, Snapshot, UpdateResult, info_of, snapshot_of, update_result
from ._writer import Writer
from .protocol import messages
from .protocol.arrays import pack, pack_values, unpack_owned
from .protocol.errors import InvalidRequestError, show
from .protocol.limits import check_count
from .protocol.schema import count_items
from .protocol.tree import flatten_item
from .protocol.values import to_ids, to_priorities, to_values

if TYPE_CHECKING:
    from ._client import Client

_NO_ARGUMENTS = messages.Request()


class Buffer:
    """Get one from `Client.create_buffer` or `Client.buffer`.

    It is thread-safe, survives fork, and pickles as an address. Where a call takes `timeout`,
    None is the client's, 0 does not wait and `math.inf` waits for ever.
    """

    def __init__(self, client: "Client", name: str) -> None:
        self._client = client
        self._remote = Remote(client._transport, name, client._open_streams)

    @property
    def name(self) -> str:
        return self._remote.name

    def __repr__(self) -> str:
        return f"<Buffer {self.name!r} at {self._client.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._client, self.name)

    def __len__(self) -> int:
        return self._remote.call("size", _NO_ARGUMENTS, messages.Size).size

    def __bool__(self) -> bool:
        return True

    def add(
        self, item: Mapping[str, Any], priority: Any = None, *, timeout: float | None = None
    ) -> int:
        """Store one item and return its id. For an actor's loop, `writer` is far faster."""
        request = messages.Store(pack_values(to_values(flatten_item(item))), single=True)
        priorities = None if priority is None else to_priorities(priority, ())
        return int(self._store(request, priorities, timeout)[0])

    def extend(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        """Store columns with a leading batch axis, all rows or none, and return their ids."""
        values = to_values(flatten_item(items))
        lead = (count_items(values),)
        given = None if priorities is None else to_priorities(priorities, lead)
        return self._store(messages.Store(pack_values(values)), given, timeout)

    def _store(
        self, request: messages.Store, priorities: NDArray[np.float64] | None, timeout: float | None
    ) -> NDArray[np.int64]:
        request.priorities = None if priorities is None else pack(priorities)
        wait = self._remote.transport.wait(timeout)
        return unpack_owned(self._remote.call("store", request, messages.IdsReply, wait).ids)

    def writer(
        self,
        *,
        batch_size: int = 1024,
        flush_interval: float = 0.1,
        timeout: float | None = math.inf,
    ) -> Writer:
        """A writer that sends every `batch_size` items, 8 MiB or `flush_interval` seconds.

        Its calls wait up to `timeout` for its backlog to drain.
        """
        return Writer(self._remote, batch_size, flush_interval, timeout)

    def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        replace: bool | None = None,
        normalize: messages.Normalize = "batch",
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draw `n` items, waiting until that is possible."""
        request = sample_request(n, beta, replace, normalize, fields)
        wait = self._remote.transport.wait(timeout)
        return batch_of(self._remote.call("sample", request, messages.Rows, wait))

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        replace: bool | None = None,
        normalize: messages.Normalize = "batch",
        fields: FieldNames | None = None,
        timeout: float | None = math.inf,
    ) -> Batches:
        """Endless batches, `prefetch` of them drawn ahead. `beta` may be a function of the step."""
        schedule, fixed = (beta, None) if callable(beta) else (None, beta)
        return Batches(
            self._remote,
            sample_request(n, fixed, replace, normalize, fields),
            schedule,
            None if prefetch is None else check_count(prefetch, "prefetch", 0, MAX_PREFETCH),
            self._remote.transport.wait(timeout),
        )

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
        order = unpack_owned(self._remote.call("epoch", _NO_ARGUMENTS, messages.IdsReply).ids)
        return one_pass(order, lambda ids: self.get(ids, fields=names), n, last)

    def update_priorities(self, ids: Any, priorities: Any) -> UpdateResult:
        """Set priorities. Of duplicate ids the last wins; ids that are gone count as stale."""
        wanted = to_ids(ids)
        values = to_priorities(priorities, wanted.shape)
        request = messages.UpdatePriorities(pack(wanted.reshape(-1)), pack(values))
        return update_result(self._remote.call("update-priorities", request, messages.Applied))

    def ids(self) -> NDArray[np.int64]:
        """The live ids, oldest first."""
        return unpack_owned(self._remote.call("ids", _NO_ARGUMENTS, messages.IdsReply).ids)

    def get(self, ids: Any, *, fields: FieldNames | None = None) -> Batch:
        """Read items in the order of `ids`. Those that are gone count in `batch.stale`."""
        request = messages.Get(pack(to_ids(ids)), field_names(fields))
        return batch_of(self._remote.call("get", request, messages.Rows))

    def update(self, ids: Any, fields: Mapping[str, Any]) -> UpdateResult:
        """Rewrite some fields. Their leading axes are the shape of `ids`."""
        request = messages.Update(pack(to_ids(ids)), pack_values(to_values(flatten_item(fields))))
        return update_result(self._remote.call("update", request, messages.Applied))

    def delete(self, ids: Any) -> UpdateResult:
        """Remove items."""
        request = messages.Delete(pack(to_ids(ids)))
        return update_result(self._remote.call("delete", request, messages.Applied))

    def clear(self) -> None:
        """Remove every item. The schema stays."""
        self._remote.call("clear", _NO_ARGUMENTS, messages.Empty)

    def info(self) -> BufferInfo:
        return info_of(self._remote.info())

    def configure(self, **options: Any) -> None:
        """Change `min_size`, the limiter, the priority options or durability."""
        self._remote.transport.call(management("PATCH", self.name, options), messages.Info)

    def snapshot(self) -> Snapshot:
        """Save the buffer as it is now. Returns once that is safely on disk."""
        return snapshot_of(self._remote.call("snapshot", _NO_ARGUMENTS, messages.SnapshotEntry))

    def snapshots(self) -> list[Snapshot]:
        """The saved snapshots, oldest first."""
        reply = self._remote.call("snapshots", _NO_ARGUMENTS, messages.SnapshotList)
        return [snapshot_of(entry) for entry in reply.snapshots]

    def restore(self, name: str | Snapshot | None = None) -> Snapshot:
        """Replace the contents with a snapshot, by default the newest. The config stays."""
        request = messages.Restore(name.name if isinstance(name, Snapshot) else name)
        return snapshot_of(self._remote.call("restore", request, messages.SnapshotEntry))
