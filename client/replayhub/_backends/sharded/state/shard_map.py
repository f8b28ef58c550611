"""Which server holds which shard of a buffer."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...._transport.requests import ReplyT, RequestT, info_request
from ....protocol import commands, copying, messages
from ....protocol.commands import Command
from ....protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    ReplayHubError,
    ServerUnavailableError,
    on_shard,
    show,
)
from ....protocol.interrupts import unless_interrupt
from ...base import missing_shards
from ...endpoint import BufferEndpoint
from ..servers import ShardServer, call_each, wait_for_any

_POLL_SECONDS = 0.1
# How long a server of another url may lack a buffer whose creation could be under way.
_GRACE_SECONDS = 2


@dataclass(eq=False)
class RemoteShard:
    """One shard of a buffer, and the way to it."""

    number: int
    server: ShardServer
    endpoint: BufferEndpoint

    def is_described_by(self, info: messages.Info) -> bool:
        """One whose config cannot be read may be any."""
        own = info.shard
        return not info.config or (
            own is not None and _header(own, own.number) == self.endpoint.headers
        )


def _header(shard: messages.Shard, number: int) -> str:
    return f"{messages.SHARD_HEADER}: {shard.group}:{number}\r\n"


class ShardMap:
    """One buffer's shards, by number."""

    def __init__(self, shards: list[RemoteShard], info: messages.Info) -> None:
        """`info` is any shard's."""
        self.shards, self.config, self.traits = shards, info.config, info.traits()
        self.name, self.servers = shards[0].endpoint.name, [shard.server for shard in shards]
        # Set once a shard has said that the buffer is gone.
        self.outdated = False

    def is_like(self, other: "ShardMap") -> bool:
        """Whether it is the same buffer, with each shard on the same server."""
        ours, theirs = self.shards[0].endpoint, other.shards[0].endpoint
        return self.servers == other.servers and ours.headers == theirs.headers

    def live(self) -> list[RemoteShard]:
        """Those that are not lost: one or more, or else an error after the client's timeout."""
        while not (live := [shard for shard in self.shards if not shard.server.lost]):
            wait_for_any(self.servers)
        return live

    def error_from(self, shard: RemoteShard, error: ReplayHubError) -> ReplayHubError:
        """The error, naming the shard. One that says the buffer is gone outdates this map."""
        self.outdated |= isinstance(error, BufferNotFoundError)
        return on_shard(shard.server.url, error)

    def ask(
        self,
        command: Command[RequestT, ReplyT],
        parts: Mapping[RemoteShard, RequestT],
        *,
        every: bool,
    ) -> dict[RemoteShard, ReplyT]:
        """With `every`, wait for lost shards as for a lone server. Otherwise leave them out."""
        if every:
            for shard in parts:
                wait_for_any([shard.server])
        asked = [shard for shard in parts if every or not shard.server.lost]
        calls = ((shard.server, shard.endpoint.request(command, parts[shard])) for shard in asked)
        replies = {}
        for shard, outcome in zip(asked, call_each(calls, None if every else 0), strict=True):
            if not isinstance(outcome, ReplayHubError):
                replies[shard] = outcome
            elif every or not isinstance(outcome, ServerUnavailableError):
                raise self.error_from(shard, outcome)
        return replies

    def ask_all(
        self, command: Command[RequestT, ReplyT], message: RequestT
    ) -> dict[RemoteShard, ReplyT]:
        return self.ask(command, dict.fromkeys(self.shards, message), every=True)

    def ask_live(
        self, command: Command[RequestT, ReplyT], message: RequestT
    ) -> dict[RemoteShard, ReplyT]:
        """One reply or more."""
        while not (replies := self.ask(command, dict.fromkeys(self.live(), message), every=False)):
            self.servers[0].context.waiting.sleep(_POLL_SECONDS)
        return replies

    def new_generator(self) -> np.random.Generator:
        """The seed alone would send all actors to one shard, and give learners the same items."""
        if (seed := self.config["seed"]) is None:
            return np.random.default_rng()
        offsets = self.ask_live(commands.SEED_OFFSET, messages.Request()).values()
        return np.random.default_rng([seed, *(n for offset in offsets for n in offset.numbers)])

    def require_all(self) -> None:
        """Before a change to every shard, so that it is not made to some."""
        self.ask_all(commands.SNAPSHOTS, messages.Request())


Found = dict[ShardServer, messages.Info | ReplayHubError]


def look_up(servers: list[ShardServer], name: str, timeout: float | None = None) -> Found:
    """What each server says of the buffer. One or more of them have answered."""
    finished_copy = False
    while True:
        wait_for_any(servers, timeout)
        found: Found = {server: ServerUnavailableError(server.lost) for server in servers}
        live = [server for server in servers if not server.lost]
        outcomes = call_each((server, info_request(name)) for server in live)
        found.update(zip(live, outcomes, strict=True))
        if not finished_copy and (finished_copy := finish_copy(name, found)):
            continue
        if not all(isinstance(outcome, ServerUnavailableError) for outcome in outcomes):
            return found


def finish_copy(name: str, found: Found) -> bool:
    """Publish the other shards of a copy whose client died just after it had published the first.

    Returns whether there was one.
    """
    known = _shards_of(found.values())
    lacking = [s for s, outcome in found.items() if isinstance(outcome, BufferNotFoundError)]
    if not (known and lacking):
        return False
    message = copying.Keyed(known[0].group)
    calls = [
        (server, BufferEndpoint(server.transport, name).request(commands.PUBLISH_DRAFT, message))
        for server in lacking
    ]
    return any(isinstance(outcome, messages.Empty) for outcome in call_each(calls))


def find(servers: list[ShardServer], name: str, wait: float) -> tuple[ShardMap, Found]:
    """Wait for the buffer to appear on all of its servers."""
    started = time.monotonic()
    while True:
        found = look_up(servers, name, wait or None)
        try:
            return arrange(name, found), found
        except unless_interrupt(BufferNotFoundError):
            urls = [url for shard in _shards_of(found.values()) for url in shard.urls]
            lacking = [s for s in servers if isinstance(found[s], BufferNotFoundError)]
            foreign = urls and any(server.url not in urls for server in lacking)
            if time.monotonic() - started >= (min(wait, _GRACE_SECONDS) if foreign else wait):
                raise
        servers[0].context.waiting.sleep(_POLL_SECONDS)


def _shards_of(outcomes: Iterable[object]) -> list[messages.Shard]:
    return [info.shard for info in outcomes if isinstance(info, messages.Info) and info.shard]


def arrange(name: str, found: Found) -> ShardMap:
    """The shard map, or an error that names the server that is wrong or missing."""
    infos = {server: info for server, info in found.items() if isinstance(info, messages.Info)}
    errors = {s: error for s, error in found.items() if isinstance(error, ReplayHubError)}
    for server, error in errors.items():
        absent = isinstance(error, BufferNotFoundError)
        if not (isinstance(error, ServerUnavailableError) or (absent and infos)):
            raise error if absent else on_shard(server.url, error)
    known = _shards_of(infos.values())
    groups = Counter(shard.group for shard in known)
    # A shard whose config cannot be read does not know its number.
    silent = [*errors, *(server for server, info in infos.items() if not info.config)]
    numbered: dict[int, ShardServer] = {}
    for server, info in infos.items():
        if server in silent and known:
            continue
        if info.shard is None or info.shard.group != groups.most_common(1)[0][0]:
            what = "one of its own" if info.shard is None else "a shard of another of that name"
            raise ConflictError(
                f"buffer {name!r} at {server.url} is {what}, and no part of one with the other "
                "urls: take that url out, or use another name"
            )
        if (twin := numbered.setdefault(info.shard.number, server)) is not server:
            raise ConflictError(
                f"{twin.url} and {server.url} are both shard {info.shard.number} of buffer {name!r}"
            )
    shard = known[0]
    for server in silent:
        _place_silent(name, server, errors.get(server), shard, numbered)
    if len(numbered) < len(shard.urls):
        raise missing_shards(name, shard, set(numbered))
    shards = []
    for number, server in sorted(numbered.items()):
        endpoint = BufferEndpoint(server.transport, name, _header(shard, number))
        shards.append(RemoteShard(number, server, endpoint))
    return ShardMap(shards, next(info for info in infos.values() if info.shard))


def _place_silent(
    name: str,
    server: ShardServer,
    error: ReplayHubError | None,
    shard: messages.Shard,
    numbered: dict[int, ShardServer],
) -> None:
    """A server that cannot tell its number is known by the url that it had at creation."""
    absent = {url: n for n, url in enumerate(shard.urls) if n not in numbered}
    wanted = f"; the buffer lacks its shard at {', '.join(map(show, absent))}" if absent else ""
    if isinstance(error, BufferNotFoundError):
        raise BufferNotFoundError(
            f"the server at {server.url} has no shard of buffer {name!r}: the url is wrong, or the "
            f"server has lost its data folder{wanted}"
        )
    if server.url not in absent:
        raise ServerUnavailableError(
            f"{error or server.url}, and no shard of buffer {name!r} had that url{wanted}"
        )
    numbered[absent[server.url]] = server
