"""Finds a buffer's shards among a client's servers, and where they say that the others are now."""

import time
from collections import Counter
from dataclasses import dataclass

from ...._transport.requests import info_request
from ....protocol import commands, copying, members, messages
from ....protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    ReplayHubError,
    ServerUnavailableError,
    on_shard,
    show,
)
from ....protocol.interrupts import unless_interrupt
from ....protocol.members import Members
from ...base import missing_shards
from ...endpoint import BufferEndpoint
from ..servers import ServerList, ShardServer, call_each, wait_for_any

POLL_SECONDS = 0.1
# How long a server of another url may lack a buffer whose creation could be under way.
_GRACE_SECONDS = 2
# And how long one of its own servers may.
_CREATION_SECONDS = 10

Found = dict[ShardServer, messages.Info | ReplayHubError]


@dataclass
class Arrangement:
    """Where one buffer's shards are."""

    name: str
    # Any of them.
    shard: messages.Shard
    members: Members
    # By number.
    servers: list[ShardServer]
    # Of those that answered. There is one or more.
    infos: dict[ShardServer, messages.Info]
    # Those that answered without their shard.
    lacking: list[ShardServer]
    # Servers that have a shard which was replaced, or was never taken into use.
    unused: list[ShardServer]


def look_up(servers: list[ShardServer], name: str, timeout: float | None = None) -> Found:
    """What each server says of the buffer. One or more of them have answered."""
    while True:
        wait_for_any(servers, timeout)
        if finish_copy(name, found := _ask(servers, name)):
            found = _ask(servers, name)
        if not all(isinstance(outcome, ServerUnavailableError) for outcome in found.values()):
            return found


def finish_copy(name: str, found: Found) -> bool:
    """Publish the other shards of a copy whose client died just after it had published the first.

    Returns whether there was one.
    """
    known = [shard for shard, _ in _shards_of(found).values()]
    lacking = [s for s, outcome in found.items() if isinstance(outcome, BufferNotFoundError)]
    if not (known and lacking):
        return False
    message = copying.Keyed(known[0].group)
    calls = [
        (server, BufferEndpoint(server.transport, name).request(commands.PUBLISH_DRAFT, message))
        for server in lacking
    ]
    return any(isinstance(outcome, messages.Empty) for outcome in call_each(calls))


def _ask(servers: list[ShardServer], name: str) -> Found:
    found: Found = {server: ServerUnavailableError(server.lost) for server in servers}
    live = [server for server in found if not server.lost]
    found.update(zip(live, call_each((server, info_request(name)) for server in live), strict=True))
    return found


def find(servers: ServerList, name: str, wait: float) -> Arrangement:
    """Wait for the buffer to appear on all of its servers."""
    started = time.monotonic()
    while True:
        found = look_up(servers.current, name, wait or None)
        waited = time.monotonic() - started
        try:
            arrangement = arrange(servers, name, found)
        except unless_interrupt(BufferNotFoundError):
            if waited >= (min(wait, _GRACE_SECONDS) if _shards_of(found) else wait):
                raise
        else:
            is_new = not any(info.inserted for info in arrangement.infos.values())
            if not (arrangement.lacking and is_new and waited < min(wait, _CREATION_SECONDS)):
                _tell_unused(arrangement)
                return arrangement
        servers.context.waiting.sleep(POLL_SECONDS)


def _tell_unused(found: Arrangement) -> None:
    """A replaced shard that knows it refuses every call, also once no other shard answers."""
    told = messages.TellMembers(found.members.lasting())
    call_each(
        (server, BufferEndpoint(server.transport, found.name).request(commands.TELL_MEMBERS, told))
        for server in found.unused
    )


def _shards_of(found: Found) -> dict[ShardServer, tuple[messages.Shard, Members]]:
    return {
        server: (info.shard, info.members or Members())
        for server, info in found.items()
        if isinstance(info, messages.Info) and info.shard
    }


def arrange(servers: ServerList, name: str, listed: Found) -> Arrangement:
    """Or an error that names the server that is wrong or missing.

    `listed` is of the client's own servers. It asks others only if the buffer's shards name them.
    """
    roles = _Roles(name, listed)
    while missing := [own for own in roles.current if own.number not in roles.numbered]:
        roles.check_strangers(name)
        urls = {server.url for server in roles.found}
        if len(listed) < len(roles.current) or any(own.url in urls for own in missing):
            roles.check_unknown(name, [], servers.given)
            raise missing_shards(name, [own.url for own in roles.current], set(roles.numbered))
        roles = _Roles(name, roles.found | _ask([servers.at(own.url) for own in missing], name))
    by_number = [roles.numbered[number] for number in range(len(roles.current))]
    followed = [server for server in by_number if server not in listed]
    roles.check_strangers(name)
    roles.check_unknown(name, followed, servers.given)
    if not roles.infos:
        raise roles.why_none_answers(name)
    for server in followed:
        servers.succeed(roles.predecessor(server, list(servers.current)), server)
    return Arrangement(
        name, roles.shard, roles.members, by_number, roles.infos, roles.lacking, roles.unused
    )


def why_lacking(url: str, name: str) -> str:
    return (
        f"the server at {url} has no shard of buffer {name!r}, so it has lost its data folder: put "
        "that back, or call replace_shard"
    )


class _Roles:
    """What each server that was asked is to the buffer."""

    def __init__(self, name: str, found: Found) -> None:
        self.found, shards = found, _shards_of(found)
        if not shards:
            raise _why_no_shard(name, found)
        groups = Counter(shard.group for shard, _ in shards.values())
        changed = {shard.group for shard, known in shards.values() if known.changes}
        group = max(groups, key=lambda group: (groups[group], group in changed))
        # Only these are believed.
        own = {server: told for server, told in shards.items() if told[0].group == group}
        self.shard = next(iter(own.values()))[0]
        self.members = members.merge(known for _, known in own.values())
        self.current = self.members.current(self.shard.urls)
        self._numbers = {url: number for number, url in enumerate(self.shard.urls)}
        self._numbers |= {change.url: change.number for change in self.members.changes}
        self.numbered: dict[int, ShardServer] = {}
        self.infos: dict[ShardServer, messages.Info] = {}
        self.lacking: list[ShardServer] = []
        self.unused: list[ShardServer] = []
        # Those that held a shard once, and those of which the buffer knows nothing.
        self._former: list[ShardServer] = []
        self._unknown: list[ShardServer] = []
        self._strangers: list[ShardServer] = []
        for server, (shard, _) in own.items():
            self._place_by_identity(name, server, shard)
        for server in found:
            if server not in self.infos:
                self._place_by_url(server, own[server][0] if server in own else None)

    def _place_by_identity(self, name: str, server: ShardServer, shard: messages.Shard) -> None:
        info = self.found[server]
        assert isinstance(info, messages.Info)
        if (shard.number, shard.generation, shard.instance) != self.current[shard.number].identity:
            self.unused.append(server)
        elif (twin := self.numbered.setdefault(shard.number, server)) is not server:
            raise ConflictError(
                f"{twin.url} and {server.url} are both shard {shard.number} of buffer {name!r}"
            )
        else:
            self.infos[server] = info

    def _place_by_url(self, server: ShardServer, unused: messages.Shard | None) -> None:
        outcome = self.found[server]
        open_urls = {own.url: own.number for own in self.current if own.number not in self.numbered}
        lacks = unused is not None or isinstance(outcome, BufferNotFoundError)
        # A shard whose config cannot be read does not know its number.
        unreadable = isinstance(outcome, messages.Info) and not outcome.config
        may_be_shard = lacks or unreadable or isinstance(outcome, ServerUnavailableError)
        if server.url in open_urls and may_be_shard:
            self.numbered[open_urls[server.url]] = server
            self.lacking += [server] * lacks
            if isinstance(outcome, messages.Info) and unreadable:
                self.infos[server] = outcome
        elif (server.url in self._numbers and server.url not in open_urls) or (
            unused and unused.generation <= self.current[unused.number].generation
        ):
            self._former.append(server)
        else:
            (self._unknown if may_be_shard else self._strangers).append(server)

    def check_strangers(self, name: str) -> None:
        if self._strangers:
            raise _stranger(name, self._strangers[0], self.found[self._strangers[0]])

    def check_unknown(
        self, name: str, followed: list[ShardServer], given: list[ShardServer]
    ) -> None:
        """A url that the user gave may stand for a shard that is `followed` to another."""
        spare = len(followed)
        # It may be the server that is to replace one.
        any_lost = any(server not in self.infos for server in followed)
        absent = [s.url for s in followed] or [
            own.url for own in self.current if own.number not in self.numbered
        ]
        wanted = f"; the buffer lacks its shard at {', '.join(map(show, absent))}" if absent else ""
        for server in filter(given.__contains__, self._unknown):
            outcome, spare = self.found[server], spare - 1
            if isinstance(outcome, BufferNotFoundError) or server in self.unused:
                if spare < 0 or not any_lost:
                    raise BufferNotFoundError(
                        f"the server at {server.url} has no shard of buffer {name!r}: the url is "
                        f"wrong, or the server has lost its data folder{wanted}"
                    )
            elif spare < 0:
                cause = outcome if isinstance(outcome, ReplayHubError) else server.url
                raise ServerUnavailableError(
                    f"{cause}, and no shard of buffer {name!r} had that url{wanted}"
                )

    def why_none_answers(self, name: str) -> ReplayHubError:
        message = f"the shard of buffer {name!r} at {self.unused[0].url} is not in use, and "
        if lost := [str(server.lost) for server in self.numbered.values() if server.lost]:
            return ServerUnavailableError(f"{message}none that is answers: {'; '.join(lost)}")
        return BufferNotFoundError(f"{message}no other server has the buffer: delete it")

    def predecessor(self, server: ShardServer, among: list[ShardServer]) -> ShardServer | None:
        """The one whose place it takes in the client's list."""
        number = next(n for n, own in self.numbered.items() if own is server)
        earlier = [s for s in self._former if self._numbers.get(s.url) == number]
        silent = [s for s in self._unknown if s.lost]
        aliases = [s for s in self._former if s.url not in self._numbers]
        # Last, any: the url of its own predecessor may since have replaced another shard.
        return next((s for s in (*earlier, *silent, *aliases, *self._former) if s in among), None)


def _stranger(
    name: str, server: ShardServer, outcome: messages.Info | ReplayHubError
) -> ReplayHubError:
    if isinstance(outcome, ReplayHubError):
        return on_shard(server.url, outcome)
    what = "one of its own" if outcome.shard is None else "a shard of another of that name"
    return ConflictError(
        f"buffer {name!r} at {server.url} is {what}, and no part of one with the other "
        "urls: take that url out, or use another name"
    )


def _why_no_shard(name: str, found: Found) -> ReplayHubError:
    """The most telling of the answers."""
    absent = [outcome for outcome in found.values() if isinstance(outcome, BufferNotFoundError)]
    for server, outcome in found.items():
        if not isinstance(outcome, BufferNotFoundError | ServerUnavailableError):
            return _stranger(name, server, outcome)
    return absent[0] if absent else ServerUnavailableError("; ".join(map(str, found.values())))
