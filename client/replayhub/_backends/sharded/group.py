"""Several servers as one: creating, listing and deleting buffers, and published values."""

import contextlib
import os
import random
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ..._transport.transport import Transport, management
from ...protocol import messages
from ...protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    on_shard,
    restate_timeout,
)
from ...protocol.limits import MAX_SHARDS, check_count
from ..single.remote import Remote
from ..single.server import Server, Streams, creation, published
from . import layout
from .infos import whole_info
from .members import Member, ask, await_some
from .opened import Shared
from .remote import ShardedRemote

# How long a fetch waits at one member before it looks at the others again.
_FETCH_SECONDS = 1.0


class Group:
    def __init__(self, transports: list[Transport]) -> None:
        check_count(len(transports), "the number of urls", 2, MAX_SHARDS)
        self.transports, self._members = transports, list(map(Member, transports))
        for url, count in Counter(member.url for member in self._members).items():
            if count > 1:
                raise InvalidRequestError(f"the url {url} is given {count} times")
        # Each client fetches in an order of its own, which spreads the actors over the servers.
        self._fetch_order = random.SystemRandom().sample(self._members, len(self._members))
        self._version = 0
        self._buffers: dict[str, Shared] = {}

    def remote(self, name: str, streams: Streams) -> Remote:
        shared = self._buffers.setdefault(name, Shared(self._members, name))
        return ShardedRemote(shared, streams)

    def _listings(self) -> dict[Member, messages.InfoList]:
        listings: dict[Member, messages.InfoList] = {}
        while not listings:
            await_some(self._members)
            live = [member for member in self._members if not member.lost]
            outcomes = ask(((member, management("GET")) for member in live), messages.InfoList)
            for member, outcome in zip(live, outcomes, strict=True):
                if isinstance(outcome, messages.InfoList):
                    listings[member] = outcome
                elif not isinstance(outcome, ServerUnavailableError):
                    raise on_shard(member.url, outcome)
        return listings

    def infos(self) -> list[messages.Info]:
        listings = self._listings()
        lost = [member for member in self._members if member not in listings]
        infos = []
        for name in sorted(
            {info.name for listing in listings.values() for info in listing.buffers}
        ):
            parts = _parts(listings, name)
            infos.append(whole_info(parts, lost))
            absent = {m: BufferNotFoundError() for m in listings if m not in parts}
            silent = {member: ServerUnavailableError(member.lost) for member in lost}
            try:
                layout.arrange(name, {**parts, **absent, **silent})
            except ReplayHubError as error:
                infos[-1].problems.append(str(error))
        return infos

    def find(self, name: str, wait: float) -> messages.Info:
        _, found = layout.find(self._members, name, wait)
        parts = {m: info for m, info in found.items() if isinstance(info, messages.Info)}
        # Losing a member has its own warning.
        return whole_info(parts, ())

    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        """Clients that create at once agree on the numbers, and shard 0 decides between them."""
        listings = self._listings()
        if not (parts := _parts(listings, name)):
            for member in self._members:
                await_some([member])
            if len(listings) < len(self._members):
                return self.create(name, options, exist_ok=exist_ok)
        members = {listing.boot: member for member, listing in listings.items()}
        for member, listing in listings.items():
            if (twin := members[listing.boot]) is not member:
                raise InvalidRequestError(f"{member.url} and {twin.url} are the same server")
        boots = sorted(members)
        plan = messages.Shard(os.urandom(8).hex(), 0, [members[boot].url for boot in boots], boots)
        unfinished = all(info.shard and info.shard.boots == boots for info in parts.values())
        if parts and not (unfinished and exist_ok):
            self.find(name, 0)
            # It exists, so this only compares the options.
            self._put(next(iter(parts)), name, options, plan, exist_ok)
        else:
            self._create_each(
                [members[boot] for boot in boots], parts, name, options, plan, exist_ok
            )
        return self.find(name, 0)

    def _create_each(
        self,
        members: list[Member],
        before: Mapping[Member, object],
        name: str,
        options: Mapping[str, Any],
        plan: messages.Shard,
        exist_ok: bool,
    ) -> None:
        proposed = plan.group
        with contextlib.ExitStack() as undo:
            for number, member in enumerate(members):
                info = self._put(member, name, options, replace(plan, number=number), exist_ok)
                if info.shard is None or (number and info.shard.group != plan.group):
                    raise ConflictError(f"{member.url} has another buffer named {name!r}")
                plan = info.shard
                if plan.group == proposed and member not in before:
                    undo.callback(_delete_quietly, member, name)
            undo.pop_all()

    @staticmethod
    def _put(
        member: Member, name: str, options: Mapping[str, Any], plan: messages.Shard, exist_ok: bool
    ) -> messages.Info:
        request = creation(name, {**options, "shard": msgspec.to_builtins(plan)}, exist_ok=exist_ok)
        try:
            return member.transport.call(request, messages.Info)
        except (InvalidRequestError, ConflictError):
            raise
        except ReplayHubError as error:
            raise on_shard(member.url, error) from None

    def delete(self, name: str) -> None:
        """It may have lost shards for good, or never have got them all."""
        for member in self._members:
            await_some([member])
        found = layout.look_up(self._members, name)
        parts = {m: info for m, info in found.items() if isinstance(info, messages.Info)}
        for member, outcome in found.items():
            if isinstance(outcome, ServerUnavailableError):
                await_some([member])
                return self.delete(name)
        # Another buffer of this name, on a server that was listed by mistake, must not go.
        with contextlib.suppress(BufferNotFoundError) if parts else contextlib.nullcontext():
            layout.arrange(name, found)
        for member in parts:
            Server(member.transport).delete(name)
        self._buffers.pop(name, None)
        return None

    def publish(self, name: str, message: messages.Publish) -> int:
        """The first member that answers gives the version, and the others get a copy."""
        while True:
            await_some(self._members)
            first, *others = [
                member for member in self._members if not member.lost
            ] or self._members
            request = published(name, "publish", replace(message, after=self._version))
            (outcome,) = ask([(first, request)], messages.Version)
            if isinstance(outcome, messages.Version):
                break
            if not isinstance(outcome, ServerUnavailableError):
                raise on_shard(first.url, outcome)
        self._version = max(self._version, outcome.version)
        request = published(name, "publish", replace(message, version=outcome.version))
        copies = ask(((member, request) for member in others), messages.Version)
        for member, copy in zip(others, copies, strict=True):
            if isinstance(copy, ReplayHubError) and not isinstance(copy, ServerUnavailableError):
                raise on_shard(member.url, copy)
        return outcome.version

    def fetch(self, name: str, message: messages.Fetch, wait: float) -> messages.Fetched:
        """A member that was lost may lack the value or have an old one, so each is asked."""
        deadline, pause = time.monotonic() + wait, 0.0
        while True:
            await_some(self._members)
            lack = newest = None
            for member in [member for member in self._fetch_order if not member.lost]:
                request = published(name, "fetch", message, 0 if lack or newest else pause)
                (outcome,) = ask([(member, request)], messages.Fetched)
                if isinstance(outcome, messages.Fetched):
                    newest, message = outcome, replace(message, newer_than=outcome.version)
                elif isinstance(outcome, WaitTimeoutError):
                    lack = outcome
                elif not isinstance(outcome, ServerUnavailableError):
                    raise on_shard(member.url, outcome)
            if newest is not None:
                return newest
            pause = min(deadline - time.monotonic(), _FETCH_SECONDS)
            if lack and pause <= 0:
                raise restate_timeout(lack, wait)
            pause = max(pause, 0)


def _parts(listings: Mapping[Member, messages.InfoList], name: str) -> dict[Member, messages.Info]:
    return {m: i for m, listing in listings.items() for i in listing.buffers if i.name == name}


def _delete_quietly(member: Member, name: str) -> None:
    with contextlib.suppress(ReplayHubError):
        Server(member.transport).delete(name)
