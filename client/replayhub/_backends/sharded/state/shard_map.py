"""Which server holds which shard of a buffer, as that changes."""

import functools
import logging
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...._collection import when_collected
from ...._lifecycle import close_at_exit, on_fork
from ...._transport.requests import PreparedRequest, ReplyT, RequestT, info_request
from ....protocol import commands, members, messages
from ....protocol.commands import Command
from ....protocol.errors import (
    AuthError,
    BufferNotFoundError,
    ReplayHubError,
    ServerUnavailableError,
    counted,
    on_shard,
)
from ....protocol.interrupts import unless_interrupt
from ....protocol.members import Member, Members
from ..servers import ServerList, ShardServer, call_each, wait_for_any
from .lookup import POLL_SECONDS, Arrangement, why_lacking
from .remote_shard import MemberServer, RemoteShard, ShardReplacedError

log = logging.getLogger("replayhub")

# A client uses no shard unless it has asked others this recently whether that one is replaced.
TRUST_SECONDS = 1.2
# It asks again a little sooner, so that one thread does it for all. While a shard is lost, often.
_CHECK_SECONDS, _LOST_CHECK_SECONDS = 1.0, 0.4
# It asks only so many shards each time, in turn, unless it has long been idle.
_ASKED, _IDLE_SECONDS = 3, 10.0

_Instances = dict[tuple[int, int, str], RemoteShard]


class ShardMap:
    """One buffer's shards, by number. Threads share it without a lock."""

    def __init__(self, servers: ServerList, found: Arrangement) -> None:
        info = next(info for info in found.infos.values() if info.shard)
        self.name, self.config, self.traits = found.name, info.config, info.traits()
        self.server_list, self.members = servers, found.members
        # Of any of them, for the group and the urls at creation.
        self.plan = found.shard
        # Set once a shard has said that the buffer is gone.
        self.outdated = False
        # Those that were replaced too.
        self._instances: _Instances = {}
        current = self.members.current(self.plan.urls)
        self._use([self._shard(*pair) for pair in zip(current, found.servers, strict=True)])
        for shard in self.shards:
            self.note_info(shard, found.infos.get(shard.server.shared))
            if shard.server.shared in found.lacking:
                self._note_lacking(shard)
        # An older server knows of no members.
        self.can_change = all(own.members is not None for own in found.infos.values() if own.shard)
        self._may_tell, self._checking, self._turn = True, False, os.getpid()
        self._replacements_told = dict.fromkeys(self.members.replacements(self.plan.urls), object())
        # Shards that were away may have to be told of a change.
        self._checked_at = -math.inf if self.members.changes else time.monotonic()
        self._tell_others = functools.partial(_tell_others, self._instances)
        when_collected(self, servers.context.waiting.finalizer(self._tell_others))
        on_fork(self)
        close_at_exit(self)

    def after_fork(self) -> None:
        for shard in self._instances.values():
            shard.acknowledged, shard.untold = 0, False
        close_at_exit(self)

    def is_like(self, found: Arrangement) -> bool:
        """Whether it is the same buffer, with each shard on the same server after following."""
        if found.shard.group != self.plan.group:
            return False
        self.learn(found.members)
        self.check_members()
        return all(
            shard.server.url == server.url or shard.member != member
            for shard, server, member in zip(
                self.shards, found.servers, found.members.current(self.plan.urls), strict=True
            )
        )

    def close(self) -> None:
        """Leave the sizes that only this client knows with other shards. It can still be used."""
        self._tell_others()

    def _shard(self, member: Member, server: ShardServer) -> RemoteShard:
        shard = RemoteShard(self.name, self.plan, member, MemberServer(server, self))
        return self._instances.setdefault(member.identity, shard)

    def _use(self, shards: list[RemoteShard]) -> None:
        self.shards, self.servers = shards, [shard.server for shard in shards]

    def instances(self) -> list[RemoteShard]:
        """Every shard that this client has known, also those that were replaced."""
        return list(self._instances.copy().values())

    def prefix_limit(self) -> int:
        """No shard has given an id whose prefix is as high."""
        return len(self.shards) * (1 + max(shard.member.generation for shard in self.shards))

    def holder(self, id_prefix: int) -> RemoteShard | None:
        """The shard that gave such ids, unless it has been replaced."""
        shard = self.shards[id_prefix % len(self.shards)]
        if id_prefix > shard.id_prefix:
            # They may have come from a client that knows more.
            self.check_members()
            shard = self.shards[shard.number]
        return shard if shard.id_prefix == id_prefix else None

    def live(self) -> list[RemoteShard]:
        """Those that are not lost: one or more, or else an error after the client's timeout."""
        self.check_if_due()
        while not (live := [shard for shard in self.shards if not shard.server.lost]):
            try:
                wait_for_any(self.servers)
            except unless_interrupt(ShardReplacedError):
                continue
        return live

    def error_from(self, shard: RemoteShard, error: ReplayHubError) -> ReplayHubError:
        """The error, naming the shard. One that says the buffer is gone outdates this map."""
        self.outdated |= type(error) is BufferNotFoundError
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
        self.check_if_due()
        return self.ask(command, dict.fromkeys(self.shards, message), every=True)

    def ask_live(
        self, command: Command[RequestT, ReplyT], message: RequestT
    ) -> dict[RemoteShard, ReplyT]:
        """One reply or more."""
        while not (replies := self.ask(command, dict.fromkeys(self.live(), message), every=False)):
            self.servers[0].context.waiting.sleep(POLL_SECONDS)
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

    def check_if_due(self) -> None:
        waited = time.monotonic() - self._checked_at
        if waited < _LOST_CHECK_SECONDS:
            return
        any_lost = any(server.lost for server in self.servers)
        if (waited < _CHECK_SECONDS and not any_lost) or (
            self._checking and waited < TRUST_SECONDS
        ):
            return
        self._checking, shards = True, [s for s in self.shards if not s.server.shared.lost]
        try:
            if waited < _IDLE_SECONDS and len(shards) > _ASKED:
                self._turn = (self._turn + _ASKED) % len(shards)
                shards = (shards[self._turn :] + shards[: self._turn])[:_ASKED]
            self.check_members(shards)
        finally:
            self._checking = False

    def check_members(self, shards: list[RemoteShard] | None = None) -> None:
        """Exchange what is known with these shards, by default all. Follow any change."""
        while self._exchange(shards or self.shards):
            shards = None
        self._checked_at = time.monotonic()
        self._report_losses()

    def note_new_sizes(self) -> None:
        """After a change whose replies do not have them. If a shard is lost, they tell the loss."""
        self.check_members()
        for shard in self.shards:
            shard.untold = True

    def known(self) -> Members:
        return members.merge([self.members, _seen(self._instances)])

    def _exchange(self, shards: list[RemoteShard]) -> bool:
        """Returns whether to do it again with all of them."""
        asked = [shard for shard in shards if not shard.server.shared.lost]
        tells, told = self._may_tell and self.can_change, self.known()
        for shard in self.instances():
            shard.untold &= len(asked) < 2
        outcomes = call_each(
            (shard.server.shared, self._request(shard, told if tells else None)) for shard in asked
        )
        if tells and any(isinstance(outcome, AuthError) for outcome in outcomes):
            self._may_tell = False
            return True
        absent = []
        for shard, outcome in zip(asked, outcomes, strict=True):
            if isinstance(outcome, BufferNotFoundError):
                absent.append(shard)
            elif not isinstance(outcome, ServerUnavailableError):
                self._note_back(shard)
                self._note_members(shard, outcome if isinstance(outcome, Members) else None)
        if self._follow() or self.members.changes != told.changes:
            return True
        if len(shards) < len(self.shards) and not all(shard.server.lacking for shard in absent):
            return True
        # If the buffer is gone or this map is wrong, calls must fail, and so look it up again.
        is_wrong = len(absent) == len(self.shards) or self._have_swapped(absent)
        for shard in absent:
            if not is_wrong:
                self._note_lacking(shard)
            elif not shard.server.replaced:
                shard.server.lacking = None
        return False

    def _have_swapped(self, absent: list[RemoteShard]) -> bool:
        """Whether one of their servers holds another of the shards, as after a restart."""
        infos = call_each((shard.server.shared, info_request(self.name)) for shard in absent)
        return any(
            isinstance(info, messages.Info) and info.shard and other.is_described_by(info)
            for shard, info in zip(absent, infos, strict=True)
            for other in self.shards
            if other is not shard
        )

    def _request(self, shard: RemoteShard, told: Members | None) -> PreparedRequest[Any]:
        if told is not None:
            return shard.endpoint.request(commands.TELL_MEMBERS, messages.TellMembers(told))
        command = commands.MEMBERS if self.can_change else commands.SIZE
        return shard.endpoint.request(command, messages.Request())

    def note_info(self, shard: RemoteShard, info: messages.Info | None) -> None:
        self._note_members(shard, info.members if info else None)

    def _note_members(self, shard: RemoteShard, reply: Members | None) -> None:
        if reply is None:
            return
        for own in reply.sizes:
            if (own.number, own.generation) == shard.member.identity[:2]:
                shard.note_size(own.at, own.size)
        self.learn(reply)

    def learn(self, told: Members) -> None:
        """From one of the buffer's own shards. The next check acts on it."""
        if told.changes:
            self.members = members.merge([self.members, told]).lasting()

    def _follow(self) -> bool:
        """Returns whether any shard was replaced or has moved."""
        if not self.members.changes:
            return False
        changed, replaced = False, []
        for member in self.members.current(self.plan.urls):
            old = self.shards[member.number]
            if member.identity > old.member.identity:
                new = self._shard(member, self.server_list.at(member.url, probe=True))
                why = f"the shard at {old.server.url} was replaced by the one at {member.url}"
                old.server.lacking, old.server.replaced = why, True
                replaced.append((old.server.shared, new.server.shared))
                self._use([new if shard is old else shard for shard in self.shards])
            elif member > old.member:
                # The same channels, so that a request whose outcome is unknown keeps its number.
                self.server_list.move(old.server.shared, member.url)
                old.member = member
            else:
                continue
            changed = True
        # One's new url may be another's old one, which has to leave the list first.
        for pair in replaced * len(replaced):
            self.server_list.succeed(*pair)
        return changed

    def _note_lacking(self, shard: RemoteShard) -> None:
        if shard.server.lacking is None:
            shard.server.lacking = why = why_lacking(shard.server.url, self.name)
            log.warning("lost a shard: %s; going on with the others until then", why)

    def _note_back(self, shard: RemoteShard) -> None:
        if shard.server.lacking and not shard.server.replaced:
            shard.server.lacking = None
            log.info("the shard at %s is back", shard.server.url)

    def _report_losses(self) -> None:
        if not self.members.changes:
            return
        for key, replacement in self.known().replacements(self.plan.urls).items():
            # setdefault is atomic, so that of several threads only one warns.
            if self._replacements_told.setdefault(key, token := object()) is not token:
                continue
            old = [shard for shard in self.instances() if shard.member.identity[:2] == key]
            lost = replacement.lost_items
            held = "an unknown number of items" if lost is None else counted(lost, "item")
            log.warning(
                "the shard of buffer %r at %s was replaced by an empty one at %s. It held %s "
                "when it was last seen, and that is lost. In all, it had acknowledged %s to "
                "this client",
                *(self.name, replacement.old_url, replacement.new_url, held),
                counted(sum(shard.acknowledged for shard in old), "item"),
            )


def _seen(instances: _Instances) -> Members:
    sizes = (shard.last_seen() for shard in instances.copy().values())
    return Members(sizes=tuple(size for size in sizes if size is not None))


def _tell_others(instances: _Instances) -> None:
    """It waits for no reply, since a silent server must not hold up the end of a program."""
    shards = list(instances.copy().values())
    if not any(shard.untold for shard in shards) or shards[0].server.context.why_gone():
        return
    for shard in shards:
        shard.untold = False
    told = messages.TellMembers(_seen(instances))
    for shard in [shard for shard in shards if not shard.server.lost][:_ASKED]:
        shard.server.start(shard.endpoint.request(commands.TELL_MEMBERS, told), once=True).close()
