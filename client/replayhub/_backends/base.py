"""The interface between the public objects and the servers.

`single` implements it for one server, and `sharded` for several.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from .._transport.requests import ReplyT, RequestT, get_request
from .._transport.transport import Transport
from ..protocol import commands, messages, rollouts
from ..protocol.commands import Command
from ..protocol.data.arrays import Leaf
from ..protocol.data.leaves import pack_values
from ..protocol.data.ragged import JSON
from ..protocol.data.schema import Schema, item_values
from ..protocol.data.tree import Path
from ..protocol.data.values import Value
from ..protocol.errors import (
    ConflictError,
    ReplayHubError,
    SchemaError,
    ServerUnavailableError,
    show,
)
from ..protocol.interrupts import unless_interrupt
from ..protocol.members import Members, Replacement
from ..protocol.problems import Problem, Problems
from .acknowledged import AcknowledgedStores
from .claims import Claim
from .context import ClientContext
from .endpoint import BufferEndpoint
from .prefetcher import Drawn, Prefetcher, PrefetchOptions
from .size_limit import SizeLimit
from .unfinished import CallState, UnfinishedCalls
from .write_steps import code_frames

_Result = TypeVar("_Result")
_REPLACE_CONTENTS = (commands.CLEAR, commands.RESTORE)


class StoreDispatcher(Protocol):
    """Sends one writer's stores, one at a time, each until it is answered.

    One thread sends. Any thread may call `deferred`, `explain` and `abort`.
    """

    size_limit: SizeLimit
    acknowledged: AcknowledgedStores

    def start(self, message: messages.Store) -> None: ...

    def finish(self) -> messages.Stored:
        """After an error it may be called again, and no row is stored twice."""

    def deferred(self) -> tuple[int, str]:
        """How many rows that `finish` counted are still unacknowledged, and why."""

    def retry_deferred(self) -> None: ...

    def explain(self) -> str:
        """Why the store is unanswered."""

    def abort(self) -> None: ...

    def release(self) -> None: ...


class BufferBackend(ABC):
    """The calls to one buffer."""

    def __init__(self, context: ClientContext, name: str, unfinished: UnfinishedCalls) -> None:
        self.context, self.name, self.unfinished = context, name, unfinished
        # Its options as last heard. A handle that was unpickled has yet to ask.
        self.config: Mapping[str, Any] | None = None
        # Whether its samples remove items, as last heard.
        self.consumes = False
        # The buffer's `frames` as last heard. It only saves work: the server codes plain frames.
        self.frames: Mapping[str, int | None] | None = None
        self._sends_patches: bool | None = None
        # The schema as last heard, if it has json fields.
        self._json_schema: Schema | None = None

    def call(
        self, command: Command[RequestT, ReplyT], request: RequestT, wait: float | None = None
    ) -> ReplyT:
        """Run a command of the table. One that waits does so for up to `wait` seconds."""
        if self.unfinished.stores:
            self.unfinished.forget_store()
        reply = self._call(command, request, wait)
        if command in _REPLACE_CONTENTS:
            self.unfinished.forget()
        return reply

    def store(
        self, request: messages.Store, wait: float, read_ids: Callable[[messages.Stored], _Result]
    ) -> _Result:
        """Like `call`, but the repeat of an interrupted store takes its place."""
        return self.unfinished.store(request, wait, self._store, read_ids)

    @abstractmethod
    def _call(
        self, command: Command[RequestT, ReplyT], request: RequestT, wait: float | None
    ) -> ReplyT: ...

    @abstractmethod
    def _store(self, request: messages.Store, wait: float, call: CallState) -> None: ...

    @abstractmethod
    def consume(self, request: messages.Sample, wait: float, call: CallState) -> None:
        """Like `sample`, where draws remove items. It goes on with `call`, and sets its result."""

    @abstractmethod
    def sample(self, request: messages.Sample, wait: float) -> Drawn:
        """Like `call`, but what needs no further work may come as a batch."""

    @abstractmethod
    def call_once(self, command: Command[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """For renewals and releases, which the caller repeats: it waits for no lost server."""

    @abstractmethod
    def lease_parts(self, lease: str) -> dict[Hashable, str]:
        """By server, the name that renews or releases only its part of a lease. Does no I/O."""

    @abstractmethod
    def take(self, request: rollouts.Take, wait: float, claims: list[Claim]) -> messages.Rows:
        """If it raises, the caller must release `claims`; otherwise, those not in the batch."""

    @abstractmethod
    def ack(self, request: rollouts.Ack, call: CallState) -> None:
        """It goes on with `call`, so that a repeat gets the answer of an ack that has run."""

    @abstractmethod
    def configure(self, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def endpoints(self) -> list[BufferEndpoint]:
        """Its one server's, or each shard's by number."""

    def snapshot_names(self) -> list[str]:
        """Of those that can be deleted."""
        return [entry.name for entry in self.call(commands.SNAPSHOTS, messages.Request()).snapshots]

    @abstractmethod
    def replace_shard(self, old_url: object, new_url: object) -> Replacement: ...

    @abstractmethod
    def dispatcher(self) -> StoreDispatcher:
        """What sends one writer's stores."""

    @abstractmethod
    def prefetcher(self, request: messages.Sample, options: PrefetchOptions) -> Prefetcher:
        """What fetches one iterator's batches."""

    @abstractmethod
    def expect_episodes(self, longest: int) -> None:
        """Prepare for stores of episodes of up to `longest` steps, which must evict nothing."""

    @abstractmethod
    def largest_item(self, max_bytes: int | None) -> int | None:
        """The most bytes that one item may have, in a buffer with this `max_bytes`."""

    @abstractmethod
    def _fetch_info(self) -> messages.Info: ...

    def info(self) -> messages.Info:
        self.unfinished.forget_store()
        self.note(info := self._fetch_info())
        return info

    def note(self, info: messages.Info) -> None:
        self.config = info.config
        self.frames, self._sends_patches = info.config.get("frames"), info.sends_patches
        self.consumes = bool(info.config) and info.traits().consumes
        has_json = any(spec.dtype == JSON for spec in info.schema or ())
        self._json_schema = Schema.from_specs(info.schema or []) if has_json else None

    def frame_coding(self) -> messages.FrameCoding:
        """The best that the servers have. A handle that was unpickled has yet to ask them."""
        if self._sends_patches is None:
            self.info()
        return "patches" if self._sends_patches else True

    def usable_info(self) -> messages.Info:
        """Like `info`, but a buffer that could not be loaded raises its error."""
        info = self.info()
        if info.faults():
            self.call(commands.SIZE, messages.Request())
        return info

    def warn(self, problems: Problems) -> None:
        """Of those that a reply brought."""
        for problem in problems:
            self.context.warn_of(self.name, problem)

    def report(self, problem: Problem) -> None:
        """Warn of one that the SDK found, and have the server list it too."""
        if self.context.warn_of(self.name, problem):
            request = messages.Report(problem.cause, problem.sentence[: messages.MAX_SENTENCE])
            try:
                self.call(commands.REPORT, request)
            except unless_interrupt(ReplayHubError):
                return  # The call itself works, also with an older server or a read-only token.

    def propose_schema(self, schema: Schema) -> Schema:
        """Give the buffer this schema, unless it has one. Returns the one that it has then."""
        reply = self.call(commands.PROPOSE_SCHEMA, messages.ProposeSchema(schema.specs()))
        return Schema.from_specs(reply.schema)

    def values(self, item: object, batch_axes: int) -> dict[Path, Value]:
        """A caller's fields as columns, by the schema as last heard."""
        return item_values(item, self._json_schema, batch_axes)

    def with_values(
        self, item: object, batch_axes: int, send: Callable[[dict[Path, Value]], _Result]
    ) -> _Result:
        """Give `send` a caller's fields as columns.

        Only the schema tells a json field from nested ones. A wrong guess is always refused, so a
        handle that was unpickled, or whose buffer was made anew, asks for the schema only then.
        """
        known = self._json_schema
        try:
            return send(item_values(item, known, batch_axes))
        except unless_interrupt(SchemaError):
            if not self._learns_other_json(known):
                raise
        return send(self.values(item, batch_axes))

    def _learns_other_json(self, known: Schema | None) -> bool:
        try:
            self.info()
        except unless_interrupt(ReplayHubError):
            return False
        return self._json_schema != known

    def pack(self, values: Mapping[Path, Value], batch_axes: int) -> list[Leaf]:
        """Items or some of their fields, with the frames coded."""
        if self.frames:
            values = {**values, **code_frames(values, batch_axes, self.frames)}
        return pack_values(values)


class Backend(ABC):
    """The calls that concern no open buffer."""

    def __init__(self, context: ClientContext) -> None:
        self.context = context
        self._unfinished: dict[str, UnfinishedCalls] = {}

    def unfinished(self, name: str) -> UnfinishedCalls:
        """All handles of one buffer share them."""
        return self._unfinished.setdefault(name, UnfinishedCalls(name))

    @abstractmethod
    def _transports(self) -> Sequence[Transport]:
        """Of the servers that are in use."""

    @abstractmethod
    def buffer(self, name: str) -> BufferBackend:
        """Does no I/O."""

    @abstractmethod
    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info: ...

    @abstractmethod
    def places_for(self, name: str) -> list[tuple[BufferEndpoint, messages.Shard | None]]:
        """Where a new buffer would be, and as which shards. It creates nothing."""

    @abstractmethod
    def find(self, name: str, wait: float) -> messages.Info:
        """Wait for the buffer to appear."""

    @abstractmethod
    def infos(self) -> list[messages.Info]: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def call(
        self,
        command: Command[RequestT, ReplyT],
        name: str,
        request: RequestT,
        wait: float | None = None,
    ) -> ReplyT:
        """Run a command of the table on the published value `name`."""

    def get_from_each(
        self, target: str, reply: type[ReplyT]
    ) -> dict[str, ReplyT | ServerUnavailableError]:
        """Each server's JSON at `target`, by url. It does not wait for a server that is gone."""
        outcomes: dict[str, ReplyT | ServerUnavailableError] = {}
        for transport in self._transports():
            try:
                outcomes[transport.url] = transport.call(get_request(target, reply), 0)
            except unless_interrupt(ServerUnavailableError) as error:
                outcomes[transport.url] = error
        return outcomes

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        for unfinished in list(self._unfinished.values()):
            unfinished.close()
        for transport in self._transports():
            transport.close()


def refuse_lone_shard(info: messages.Info) -> messages.Info:
    """Training on one shard as if it were the buffer would raise no error."""
    if info.shard is not None:
        urls = [own.url for own in (info.members or Members()).current(info.shard.urls)]
        raise missing_shards(info.name, urls, {info.shard.number})
    return info


def missing_shards(name: str, urls: list[str], present: set[int]) -> ConflictError:
    absent = [f"{n} at {show(url)}" for n, url in enumerate(urls) if n not in present]
    return ConflictError(
        f"buffer {name!r} has {len(urls)} shards, and the client's urls lack shard "
        f"{' and shard '.join(absent)}: give Client the url of each"
    )
