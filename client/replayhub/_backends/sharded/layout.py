"""Which server holds which shard of a buffer."""

import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from ..._transport.transport import management
from ...protocol import messages
from ...protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    ReplayHubError,
    ServerUnavailableError,
    on_shard,
    show,
)
from ..single.remote import Remote
from ..single.server import missing_shards
from .members import Member, ask, await_some

_Reply = TypeVar("_Reply", bound=Struct)
_POLL_SECONDS = 0.1
# How long a server of another url may lack a buffer whose creation could be under way.
_GRACE_SECONDS = 2


@dataclass(eq=False)
class Shard:
    number: int
    member: Member
    remote: Remote

    def is_described_by(self, info: messages.Info) -> bool:
        """One whose config cannot be read may be any."""
        own = info.shard
        return not info.config or (
            own is not None and _header(own, own.number) == self.remote.headers
        )


def _header(shard: messages.Shard, number: int) -> str:
    return f"{messages.SHARD_HEADER}: {shard.group}:{number}\r\n"


class Layout:
    """One buffer's shards, by number."""

    def __init__(self, shards: list[Shard], config: Mapping[str, Any]) -> None:
        self.shards, self.config = shards, config
        self.name, self.members = shards[0].remote.name, [shard.member for shard in shards]
        # Set once a shard has said that the buffer is gone.
        self.outdated = False

    def is_like(self, other: "Layout") -> bool:
        """Whether it is the same buffer, with each shard on the same server."""
        ours, theirs = self.shards[0].remote, other.shards[0].remote
        return self.members == other.members and ours.headers == theirs.headers

    def live(self) -> list[Shard]:
        """Those that are not lost: one or more, or else an error after the client's timeout."""
        while not (live := [shard for shard in self.shards if not shard.member.lost]):
            await_some(self.members)
        return live

    def blame(self, shard: Shard, error: ReplayHubError) -> ReplayHubError:
        self.outdated |= isinstance(error, BufferNotFoundError)
        return on_shard(shard.member.url, error)

    def ask(
        self, verb: str, parts: Mapping[Shard, Struct], kind: type[_Reply], *, every: bool
    ) -> dict[Shard, _Reply]:
        """With `every`, wait for lost shards as for a lone server. Otherwise leave them out."""
        if every:
            for shard in parts:
                await_some([shard.member])
        asked = [shard for shard in parts if every or not shard.member.lost]
        calls = ((shard.member, shard.remote.request(verb, parts[shard])) for shard in asked)
        replies = {}
        for shard, outcome in zip(asked, ask(calls, kind, None if every else 0), strict=True):
            if not isinstance(outcome, ReplayHubError):
                replies[shard] = outcome
            elif every or not isinstance(outcome, ServerUnavailableError):
                raise self.blame(shard, outcome)
        return replies

    def ask_all(self, verb: str, message: Struct, kind: type[_Reply]) -> dict[Shard, _Reply]:
        return self.ask(verb, dict.fromkeys(self.shards, message), kind, every=True)

    def ask_live(self, verb: str, message: Struct, kind: type[_Reply]) -> dict[Shard, _Reply]:
        """One reply or more."""
        while not (
            replies := self.ask(verb, dict.fromkeys(self.live(), message), kind, every=False)
        ):
            time.sleep(_POLL_SECONDS)
        return replies

    def new_generator(self) -> np.random.Generator:
        """The seed alone would send all actors to one shard, and give learners the same items."""
        if (seed := self.config["seed"]) is None:
            return np.random.default_rng()
        tickets = self.ask_live("ticket", messages.Request(), messages.SeedOffset).values()
        return np.random.default_rng([seed, *(n for ticket in tickets for n in ticket.numbers)])

    def require_all(self) -> None:
        """Before a change to every shard, so that it is not made to some."""
        self.ask_all("snapshots", messages.Request(), messages.SnapshotList)


Found = dict[Member, messages.Info | ReplayHubError]


def look_up(members: list[Member], name: str, patience: float | None = None) -> Found:
    """What each member says of the buffer. One or more of them have answered."""
    while True:
        await_some(members, patience)
        found: Found = {member: ServerUnavailableError(member.lost) for member in members}
        live = [member for member in members if not member.lost]
        outcomes = ask(((member, management("GET", name)) for member in live), messages.Info)
        found.update(zip(live, outcomes, strict=True))
        if not all(isinstance(outcome, ServerUnavailableError) for outcome in outcomes):
            return found


def find(members: list[Member], name: str, wait: float) -> tuple[Layout, Found]:
    """Wait for the buffer to appear on all of its servers."""
    started = time.monotonic()
    while True:
        found = look_up(members, name, wait or None)
        try:
            return arrange(name, found), found
        except BufferNotFoundError:
            urls = [url for shard in _shards_of(found.values()) for url in shard.urls]
            lacking = [m for m in members if isinstance(found[m], BufferNotFoundError)]
            foreign = urls and any(member.url not in urls for member in lacking)
            if time.monotonic() - started >= (min(wait, _GRACE_SECONDS) if foreign else wait):
                raise
        time.sleep(_POLL_SECONDS)


def _shards_of(outcomes: Iterable[object]) -> list[messages.Shard]:
    return [info.shard for info in outcomes if isinstance(info, messages.Info) and info.shard]


def arrange(name: str, found: Found) -> Layout:
    """The layout, or an error that names the member that is wrong or missing."""
    infos = {member: info for member, info in found.items() if isinstance(info, messages.Info)}
    errors = {m: error for m, error in found.items() if isinstance(error, ReplayHubError)}
    for member, error in errors.items():
        absent = isinstance(error, BufferNotFoundError)
        if not (isinstance(error, ServerUnavailableError) or (absent and infos)):
            raise error if absent else on_shard(member.url, error)
    known = _shards_of(infos.values())
    groups = Counter(shard.group for shard in known)
    # A shard whose config cannot be read does not know its number.
    silent = [*errors, *(member for member, info in infos.items() if not info.config)]
    numbered: dict[int, Member] = {}
    for member, info in infos.items():
        if member in silent and known:
            continue
        if info.shard is None or info.shard.group != groups.most_common(1)[0][0]:
            what = "one of its own" if info.shard is None else "a shard of another of that name"
            raise ConflictError(
                f"buffer {name!r} at {member.url} is {what}, and no part of one with the other "
                "urls: take that url out, or use another name"
            )
        if (twin := numbered.setdefault(info.shard.number, member)) is not member:
            raise ConflictError(
                f"{twin.url} and {member.url} are both shard {info.shard.number} of buffer {name!r}"
            )
    shard = known[0]
    for member in silent:
        _place_silent(name, member, errors.get(member), shard, numbered)
    if len(numbered) < len(shard.urls):
        raise missing_shards(name, shard, set(numbered))
    shards = []
    for number, member in sorted(numbered.items()):
        remote = Remote(member.transport, name, weakref.WeakSet(), headers=_header(shard, number))
        shards.append(Shard(number, member, remote))
    return Layout(shards, next(info.config for info in infos.values() if info.shard))


def _place_silent(
    name: str,
    member: Member,
    error: ReplayHubError | None,
    shard: messages.Shard,
    numbered: dict[int, Member],
) -> None:
    """A member that cannot tell its number is known by the url that it had at creation."""
    absent = {url: n for n, url in enumerate(shard.urls) if n not in numbered}
    wanted = f"; the buffer lacks its shard at {', '.join(map(show, absent))}" if absent else ""
    if isinstance(error, BufferNotFoundError):
        raise BufferNotFoundError(
            f"the server at {member.url} has no shard of buffer {name!r}: the url is wrong, or the "
            f"server has lost its data folder{wanted}"
        )
    if member.url not in absent:
        raise ServerUnavailableError(
            f"{error or member.url}, and no shard of buffer {name!r} had that url{wanted}"
        )
    numbered[absent[member.url]] = member
