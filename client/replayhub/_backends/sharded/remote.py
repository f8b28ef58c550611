"""A buffer's calls, each turned into calls to its shards."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ..._transport.transport import management
from ...protocol import messages
from ...protocol.data.arrays import pack
from ...protocol.data.leaves import unpack_values
from ...protocol.data.values import NO_ID
from ...protocol.errors import (
    BufferNotFoundError,
    InvalidRequestError,
    ReplayHubError,
    show,
    suggest,
)
from ..prefetcher import Feed, Pacing
from ..single.dispatch import Dispatcher
from ..single.remote import Remote
from ..single.server import Streams
from . import by_id, infos
from .dispatch import ShardedDispatcher
from .drawing import Drawer
from .members import ask
from .opened import Opened, Shared
from .prefetcher import ShardedFeed
from .rows import count_of, view
from .storing import Storing

_Reply = TypeVar("_Reply", bound=Struct)
_Result = TypeVar("_Result")


class ShardedRemote(Remote):
    """Its `transport` is the first member's, for the timeout and the warnings that all share."""

    def __init__(self, shared: Shared, streams: Streams) -> None:
        super().__init__(shared.members[0].transport, shared.name, streams)
        self.shared = shared

    def _with_current(self, act: Callable[[Opened], _Result]) -> _Result:
        """The name may belong to a new buffer by now, with its shards in another order."""
        try:
            return act(self.shared.opened())
        except BufferNotFoundError:
            return act(self.shared.opened())

    def call(
        self, verb: str, message: Struct, kind: type[_Reply], wait: float | None = None
    ) -> _Reply:
        handler = _CALLS[verb]
        return cast(_Reply, self._with_current(lambda opened: handler(opened, message, wait or 0)))

    def info(self) -> messages.Info:
        info = self._with_current(Opened.info)
        self.frames = info.config.get("frames")
        return info

    def configure(self, options: Mapping[str, Any]) -> None:
        request = management("PATCH", self.name, options)
        self._with_current(lambda opened: opened.layout.require_all())
        opened = self.shared.opened()
        layout, before = opened.layout, opened.info().config
        outcomes = ask(((member, request) for member in layout.members), messages.Info, None)
        for shard in layout.shards:
            opened.standings.changed(shard)
        for shard, outcome in zip(layout.shards, outcomes, strict=True):
            if isinstance(outcome, ReplayHubError):
                # One shard alone may hold a priority that a new alpha makes too large.
                names = [name for name in options if name in before]
                undo = management("PATCH", self.name, {name: before[name] for name in names})
                ask(((member, undo) for member in layout.members), messages.Info)
                raise layout.blame(shard, outcome)
        opened.info()

    def expect_episodes(self, longest: int) -> None:
        placement = self.shared.opened().placement
        placement.margin = longest - 1
        placement.forget()

    def largest_item(self, max_bytes: int | None) -> int | None:
        return max_bytes and max_bytes // len(self.shared.members)

    def dispatcher(self) -> Dispatcher:
        return ShardedDispatcher(self.shared)

    def feed(self, request: messages.Sample, pacing: Pacing) -> Feed:
        return ShardedFeed(self, request, pacing)


def _store(opened: Opened, message: messages.Store, wait: float) -> messages.Stored:
    count, layout = count_of(message), opened.layout
    opened.adopt_schema(message, count)
    if not count:
        return next(iter(layout.ask_live("store", message, messages.Stored).values()))
    storing = Storing(opened, opened.placement, message, count)
    try:
        stored = storing.run(wait, patient=True)
    except BaseException:
        storing.release()
        if len(ids := storing.ids[storing.ids != NO_ID]):
            with contextlib.suppress(ReplayHubError):
                parts = by_id.split(layout, messages.Delete(pack(ids)))
                layout.ask("delete", parts, messages.Applied, every=False)
        raise
    assert stored is not None
    return stored


def _sample(opened: Opened, request: messages.Sample, wait: float) -> messages.Rows:
    return Drawer(opened.layout, opened.standings).draw(request, wait)


def _size(opened: Opened, request: Struct, wait: float) -> messages.Size:
    replies = opened.layout.ask_live("size", request, messages.Size)
    return messages.Size(sum(reply.size for reply in replies.values()))


def _changing(opened: Opened, act: Callable[[], _Result]) -> _Result:
    try:
        return act()
    finally:
        opened.placement.forget()
        for shard in opened.layout.shards:
            opened.standings.changed(shard)


def _update_priorities(
    opened: Opened, request: messages.UpdatePriorities, wait: float
) -> messages.Applied:
    real = by_id.ids_of(request.ids) != NO_ID
    opened.check_priorities(pack(np.where(real, view(request.priorities), 0)))  # type: ignore[arg-type]
    try:
        return by_id.change(opened.layout, "update-priorities", request)
    finally:
        for shard in opened.layout.shards:
            opened.standings.changed(shard)


def _update(opened: Opened, request: messages.Update, wait: float) -> messages.Applied:
    """Checked here first: one shard must not take its rows while another refuses its own."""
    if opened.schema is None:
        opened.info()
    if opened.schema is None:
        return messages.Applied(0, int(np.count_nonzero(by_id.ids_of(request.ids) != NO_ID)))
    shape = request.ids.shape  # type: ignore[union-attr]
    opened.schema.conform_some(unpack_values(request.fields), shape, opened.layout.name)
    return by_id.change(opened.layout, "update", request)


def _delete(opened: Opened, request: messages.Delete, wait: float) -> messages.Applied:
    return _changing(opened, lambda: by_id.change(opened.layout, "delete", request))


def _clear(opened: Opened, request: Struct, wait: float) -> messages.Empty:
    opened.layout.require_all()
    _changing(opened, lambda: opened.layout.ask_all("clear", request, messages.Empty))
    return messages.Empty()


def _snapshot(opened: Opened, request: Struct, wait: float) -> messages.SnapshotEntry:
    opened.layout.require_all()
    tagged = messages.TakeSnapshot(os.urandom(4).hex())
    entries = opened.layout.ask_all("snapshot", tagged, messages.SnapshotEntry)
    return infos.whole_snapshot(list(entries.values()))


def _saved(opened: Opened) -> dict[str, list[messages.SnapshotEntry]]:
    replies = opened.layout.ask_all("snapshots", messages.Request(), messages.SnapshotList)
    return infos.whole_snapshots([reply.snapshots for reply in replies.values()])


def _snapshots(opened: Opened, request: Struct, wait: float) -> messages.SnapshotList:
    return messages.SnapshotList(list(map(infos.whole_snapshot, _saved(opened).values())))


def _restore(opened: Opened, request: messages.Restore, wait: float) -> messages.SnapshotEntry:
    saved, layout = _saved(opened), opened.layout
    name = next(reversed(saved), "") if request.name is None else request.name
    if name not in saved:
        which = f"named {show(name)}{suggest(str(name), saved)}" if name else "to restore"
        raise InvalidRequestError(f"buffer {layout.name!r} has no snapshot {which} on every shard")
    parts = {
        s: replace(request, name=e.name) for s, e in zip(layout.shards, saved[name], strict=True)
    }
    try:
        _changing(opened, lambda: layout.ask("restore", parts, messages.SnapshotEntry, every=True))
    except ReplayHubError as error:
        raise type(error)(f"{error}; the other shards may have been restored") from None
    finally:
        opened.schema = None
    return infos.whole_snapshot(saved[name])


_CALLS: dict[str, Callable[[Opened, Any, float], Struct]] = {
    "store": _store,
    "sample": _sample,
    "size": _size,
    "update-priorities": _update_priorities,
    "update": _update,
    "delete": _delete,
    "clear": _clear,
    "snapshot": _snapshot,
    "snapshots": _snapshots,
    "restore": _restore,
    "schema": lambda opened, request, _: messages.SchemaReply(opened.propose(request).specs()),
    "get": lambda opened, request, _: by_id.get(opened.layout, request),
    "get-episodes": lambda opened, request, _: by_id.get_episodes(opened.layout, request),
    "walk": lambda opened, *_: by_id.walk(opened.layout),
    "ids": lambda opened, *_: by_id.listed(opened.layout, "ids"),
    "epoch": lambda opened, *_: by_id.listed(opened.layout, "epoch"),
    "episode-starts": lambda opened, *_: by_id.listed(opened.layout, "episode-starts"),
}
