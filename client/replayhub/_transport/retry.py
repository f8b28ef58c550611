"""The rules for retrying a request, apart from any I/O.

Nothing here has a socket, a thread or a clock. A driver, such as the blocking `Channel`, reports
what happened and when, and is told what to send and how long to pause.
"""

import functools
import logging
import math
import random
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..protocol.errors import (
    InvalidRequestError,
    ServerUnavailableError,
    WaitTimeoutError,
    decode_error,
    gave_up,
    naming_server,
    restate_timeout,
)
from ..protocol.messages import (
    AHEAD_HEADER,
    KEY_HEADER,
    REVISION_HEADER,
    SENDER_HEADER,
    WAITED_HEADER,
    Empty,
)
from .older_servers import advise_upgrade
from .requests import PreparedRequest
from .revisions import RevisionTracker

log = logging.getLogger("replayhub")

# The failures after which a request is sent again. Any other error is the server's answer.
RETRIED = (OSError, ServerUnavailableError)
# When a wait is first explained in the log, and how often after that.
FIRST_NOTICE_SECONDS = 10.0
NOTICE_SECONDS = 60.0
_OUTAGE_NOTICE_SECONDS = 2.0
_MIN_BACK_OFF, _MAX_BACK_OFF = 0.02, 1.0
# A proxy may send these although the server has run the request.
_INCONCLUSIVE_STATUSES = (429, 502, 503, 504)
_BUSY = 429
# What a proxy says when it has cut a request short. One that fails sooner has no server behind it.
_CUT_STATUSES = (502, 504)
_SOONEST_CUT_SECONDS = 0.2
# The server keeps the reply to a change, for a retry. One of up to this size is not worth freeing.
_SMALL_REPLY_BYTES = 512
_REVISION = REVISION_HEADER.encode()
_NO_REQUEST = PreparedRequest("", Empty)
# A shorter wait is not worth a head that the server has to parse.
_LEAST_TOLD_SECONDS = 0.05
# How many kinds of call a channel keeps the fixed headers of.
_KINDS = 16


class WaitNotices:
    """When a long wait is explained in the log."""

    def __init__(self, started: float) -> None:
        self._next_at = started + FIRST_NOTICE_SECONDS

    def is_due(self, now: float) -> bool:
        """True once for each notice."""
        if now < self._next_at:
            return False
        self._next_at = now + NOTICE_SECONDS
        return True


class RetryPolicy(Struct):
    """What the channels to one server share."""

    url: str
    # How long a lost connection is retried, unless a call has its own limit.
    timeout: float
    # Says why the server will never answer again, if that is known.
    why_gone: Callable[[], str | None] = lambda: None
    max_silence: float = 10.0
    # Not the global generator: a retry must not change a seeded program's numbers.
    jitter: Callable[[float, float], float] = random.SystemRandom().uniform
    outage_logged_at: float = -math.inf
    # The target of the last wait that was explained in the log, and when.
    wait_logged: tuple[str, float] = ("", -math.inf)

    @property
    def silence(self) -> float:
        """How long a request may go unanswered before we ask the server about it."""
        return min(max(self.timeout / 4, 0.5), self.max_silence)


def _fixed_head(
    channel_id: str,
    sender: str,
    start_head: Callable[[str, str], bytes],
    method: str,
    target: str,
    wait: float | None,
    content_type: str,
    headers: str,
    waited: float,
    ahead: int,
) -> bytes:
    """A request's head, up to its number."""
    if ahead:
        headers += f"{AHEAD_HEADER}: {ahead}\r\n"
    elif waited >= _LEAST_TOLD_SECONDS:
        headers += f"{WAITED_HEADER}: {waited:.3f}\r\n"
    lines = (
        "user-agent: replayhub\r\n"
        f"content-type: {content_type}\r\n{SENDER_HEADER}: {sender}\r\n{headers}"
        f"{KEY_HEADER}: {channel_id}:"
    )
    query = "" if wait is None else f"?timeout={max(wait, 0):f}"
    return start_head(method, target + query) + lines.encode()


class RetryState:
    """One channel's requests: their numbers, and how the current one has fared.

    A driver calls `begin`, and sends what `head` gives. It calls `await_reply` when it starts to
    read, and then `on_reply`. After a failure in `RETRIED` it pauses for what `on_failure` returns,
    and sends again. The request keeps its number, so the server runs it once.
    """

    def __init__(
        self, policy: RetryPolicy, revisions: RevisionTracker, channel_id: str, sender: str
    ) -> None:
        self._policy, self._revisions, self.channel_id = policy, revisions, channel_id
        self._fixed_head = functools.lru_cache(_KINDS)(
            functools.partial(_fixed_head, channel_id, sender)
        )
        self._sequence = 0
        self.request: PreparedRequest[Any] = _NO_REQUEST
        self._begun_at = self._waited = self._awaited_at = self._heard_at = self._back_off = 0.0
        # Since when a caller has waited for the request. None while it is only prefetched.
        self._wanted_since: float | None = None
        self._failing_since: float | None = None
        self._notices: WaitNotices | None = None
        # The last failure, until the server is heard from again.
        self.failure: str | None = None
        # The driver sets this before the request's first byte leaves.
        self.may_have_arrived = False
        self._answered = True
        # The latest attempt: when it was made, what was left of the wait, and the reply's status.
        self._attempted_at = 0.0
        self._wait_left: float | None = None
        self._status = 0
        # Whether the server may be keeping a large reply for this channel.
        self.reply_kept = False

    @property
    def outcome_unknown(self) -> bool:
        """Whether the request may have run. If so, it must not go to another server."""
        return self.may_have_arrived and not self._answered

    def begin(self, request: PreparedRequest[Any], now: float, waited: float = 0) -> None:
        """Number a new request. `waited` is the part of its wait that has passed already."""
        self._sequence += 1
        self.request = request
        self.may_have_arrived = self._answered = False
        self._begun_at = self._awaited_at = self._heard_at = now
        self._waited = waited
        self._wanted_since = None if request.ahead else now - waited - request.waited

    def renew(self, request: PreparedRequest[Any], now: float) -> None:
        """Give an unanswered request's number to one that asks for the same, with a new wait."""
        self.request, self._begun_at, self._waited = request, now, 0
        self._wanted_since = now

    def on_connecting(self) -> None:
        """An attempt needs a new connection, and may fail before it has a head."""
        self._status = 0

    def head(self, start_head: Callable[[str, str], bytes], now: float) -> bytes:
        """The head of an attempt, which asks for what is left of the wait.

        What comes before the key is the same for each call of a kind, so a server can remember it.
        """
        request, waited, ahead = self.request, 0.0, 0
        if (wait := request.wait) is not None:
            wait -= self._waited + (now - self._begun_at)
            if self._wanted_since is None:
                ahead = request.ahead
            else:
                waited = now - self._wanted_since
        self._attempted_at, self._wait_left, self._status = now, wait, 0
        return b"%s%d\r\n%scontent-length: %d\r\n\r\n" % (
            self._fixed_head(
                start_head,
                request.method,
                request.target,
                wait,
                request.content_type,
                request.headers,
                waited,
                ahead,
            ),
            self._sequence,
            self._revisions.header(request.buffer),
            len(request.body),
        )

    def await_reply(self, now: float) -> None:
        """A caller starts to wait. The time for retries and for notices counts from here."""
        self._awaited_at = self._heard_at = now
        if self._wanted_since is None:
            self._wanted_since = now
        self._failing_since = self._notices = None
        self._back_off = 0.0

    def on_reply(self, status: int, headers: dict[bytes, bytes], body: memoryview) -> None:
        """Raises the reply's error, if it is one."""
        self.failure = None
        if headers:
            self._revisions.note(self.request.buffer, headers)
            if not self.reply_kept:
                self.reply_kept = len(body) > _SMALL_REPLY_BYTES and _REVISION in headers
        self._answered = status not in _INCONCLUSIVE_STATUSES
        if status >= 300:
            self._status = status
            # Not held in a variable, which would make a cycle with this frame.
            raise self._error_of(status, bytes(body))

    def _error_of(self, status: int, body: bytes) -> Exception:
        error = decode_error(status, body)
        if isinstance(error, WaitTimeoutError):
            return restate_timeout(error, self.request.wait or 0)
        if isinstance(error, InvalidRequestError):
            return advise_upgrade(error, self._policy.url)
        return error

    def on_progress(self, reason: str, now: float) -> None:
        """The server, asked after a silence, says that it is still at work on the request."""
        self._heard_at, self._failing_since, self.failure = now, None, None
        self._notices = self._notices or WaitNotices(self._awaited_at)
        target, logged_at = self._policy.wait_logged
        # One of many tasks or threads that wait alike speaks for them all.
        told = target == self.request.target and now - logged_at < FIRST_NOTICE_SECONDS
        if self._notices.is_due(now) and not told:
            self._policy.wait_logged = self.request.target, now
            log.warning("waiting: %s", reason)

    def on_silence(self, now: float, retry_timeout: float | None) -> bool:
        """The server has not said what became of the request. Returns whether to go on listening.

        It may be stalled on this very request, so sending that again would only add to its work.
        """
        limit = self._policy.timeout if retry_timeout is None else retry_timeout
        since = self._heard_at if self._failing_since is None else self._failing_since
        if now - since >= limit:
            if self._failing_since is not None:
                # Asking has used up the free retry.
                self._back_off = _MIN_BACK_OFF
            return False
        self._failing_since = since
        self.failure = f"no answer from {self._policy.url}: no reply came"
        self._log_outage(now, now - since, limit)
        return True

    def was_cut_short(self, now: float) -> bool:
        """Whether a proxy has ended a long attempt. If so, ask the server, and call `on_cut`."""
        return self._status in _CUT_STATUSES and now - self._attempted_at >= _SOONEST_CUT_SECONDS

    def on_cut(self, reason: str | None, now: float) -> bool:
        """The server has answered about a request that a proxy cut short.

        Returns whether the request was only waiting or being worked on, which is no failure.
        """
        if reason is not None:
            self.on_progress(reason, now)
        elif (self._wait_left or 0) > 0:
            self._heard_at, self._failing_since, self.failure = now, None, None
        else:
            return False
        return True

    def on_failure(
        self, error: Exception, now: float, retry_timeout: float | None, *, aborted: bool = False
    ) -> float:
        """The seconds to pause before the next attempt. Raises if there is to be none."""
        policy = self._policy
        if self._status == _BUSY and not aborted:
            return self._on_busy(str(error), now, retry_timeout or policy.timeout)
        if self._failing_since is None:
            # A server that says nothing has been failing since it was last heard.
            self._failing_since = self._heard_at if isinstance(error, TimeoutError) else now
            self._back_off = 0.0
        self.failure = f"no answer from {policy.url}: {error}"
        if reason := policy.why_gone():
            raise ServerUnavailableError(reason) from None
        limit = policy.timeout if retry_timeout is None else retry_timeout
        failing_for = now - self._failing_since
        # The first retry is free: the server may only have closed an idle connection.
        if (self._back_off and failing_for >= limit) or aborted:
            raise naming_server(policy.url, gave_up(self.failure, failing_for)) from None
        self._log_outage(now, failing_for, limit)
        return self._pause(limit - failing_for)

    def _on_busy(self, reason: str, now: float, limit: float) -> float:
        """The server is up, but has no room for the request. So the call waits, as for items."""
        url, waited = self._policy.url, now - self._awaited_at
        limit = max(limit, self.request.wait or 0)
        self.on_progress(reason, now)
        self.failure = f"{url} is busy: {reason}"
        if self._back_off and waited >= limit:
            raise naming_server(url, gave_up(self.failure, waited)) from None
        return self._pause(limit - waited)

    def _pause(self, most: float) -> float:
        back_off = self._back_off
        self._back_off = min(max(2 * back_off, _MIN_BACK_OFF), _MAX_BACK_OFF)
        return max(min(back_off * self._policy.jitter(0.5, 1), most), 0)

    def _log_outage(self, now: float, failing_for: float, limit: float) -> None:
        policy = self._policy
        if failing_for > _OUTAGE_NOTICE_SECONDS and now - policy.outage_logged_at > NOTICE_SECONDS:
            policy.outage_logged_at = now
            log.warning("%s; retrying for up to %g s", self.failure, limit)

    def end(self) -> None:
        """Let go of the request, whose body may be large."""
        if self.may_have_arrived and not self._answered:
            self.reply_kept = True
        self.request = _NO_REQUEST
