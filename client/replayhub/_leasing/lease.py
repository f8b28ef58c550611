"""A lease, from the take that makes it to its ack or release."""

import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol, Self

from .. import _pickled_names
from .._backends.base import BufferBackend
from .._backends.claims import Claim
from .._backends.unfinished import CallState
from .._batch.batch import Batch, batch_of
from ..protocol import commands, messages, rollouts
from ..protocol.errors import ConflictError, ServerUnavailableError
from ..protocol.interrupts import unless_interrupt
from .renewer import Renewer
from .thread import Renewal


class _Source(Protocol):
    """What a lease needs of its `Buffer`, whose module imports this one."""

    _backend: BufferBackend
    _renewer: Renewer


def take(
    buffer: _Source,
    request: rollouts.Take,
    wait: float,
    read: Callable[[messages.Rows], Batch] = batch_of,
) -> Batch:
    """The caller must return the batch at once, with no further call that could be interrupted."""
    backend, renewer = buffer._backend, buffer._renewer
    # So that the repeat of an interrupted take gets the same items.
    renewer.await_releases()
    backend.unfinished.forget_store()
    claims: list[Claim] = []
    lease = None
    try:
        rows = backend.take(request, wait, claims)
        assert rows.lease is not None
        lease = Lease(buffer, rows.lease, request.lease)
        renewer.start(lease._renewal)
        backend.warn(rows.problems)
        batch = read(rows)
        batch._lease = lease
        for claim in claims:
            if not claim.in_batch:
                # A shard that fell silent may have leased items that are no part of the batch.
                renewer.release_by(claim.release, request.lease, claim.endpoint.transport.url)
        return batch
    except BaseException:
        # In the background, since the server may be gone, and Ctrl-C must not wait for it.
        for claim in claims:
            renewer.release_by(claim.release, request.lease, claim.endpoint.transport.url)
        if lease is not None:
            renewer.stop(lease._renewal)
        raise


class Lease:
    """It is renewed until it ends, or until the last batch that refers to it is collected."""

    def __init__(self, buffer: _Source, name: str, seconds: float) -> None:
        self._buffer, self._backend, self._renewer = buffer, buffer._backend, buffer._renewer
        self._renewal = Renewal(self._backend, name, seconds, weakref.ref(self))
        self._outcome: Literal["acked", "released", "lost"] | None = None
        # An ack that may have taken effect. Its repeat must get the same answer.
        self._unfinished: CallState | None = None

    def ack(self) -> None:
        if self._outcome == "acked":
            return
        if self._outcome == "released":
            raise ConflictError(
                f"this batch from {self._backend.name!r} was released, so it cannot be acked: "
                "its items have gone back to the buffer"
            )
        call = CallState()
        try:
            call, self._unfinished = self._unfinished or call, None
            self._backend.ack(rollouts.Ack(self._renewal.name), call)
            self._renewer.stop(self._renewal)
            self._outcome = "acked"
        except unless_interrupt(ConflictError):
            self._outcome = self._outcome or "lost"
            self._renewer.stop(self._renewal)
            call.release()
            raise
        except BaseException:
            self._unfinished = call
            call.pause()
            raise
        call.release()

    def release(self, *, unseen: bool = False) -> None:
        """With `unseen`, it does not count towards `max_deliveries`."""
        if self._outcome is not None:
            return
        self._renewer.stop(self._renewal)
        try:
            self._backend.call(commands.RELEASE, rollouts.Release(self._renewal.name, unseen))
        except unless_interrupt(ServerUnavailableError):
            self.release_later(unseen=unseen)
            raise
        self._outcome = "released"

    def release_later(self, *, unseen: bool = False) -> None:
        """In the background."""
        self._renewer.release(self._renewal, unseen=unseen)
        self._outcome = "released"

    def stop_renewing(self) -> None:
        self._renewer.stop(self._renewal)

    def leave(self, error: BaseException | None) -> None:
        """At the end of a `with` block. An exception is neither hidden nor held up for long."""
        if self._outcome is not None:
            return
        if error is None:
            self.ack()
        else:
            self.release_later()
            self._renewer.await_releases()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._outcome is not None:
            return type(None), ()
        renewal = self._renewal
        renewal.shared = True
        return _pickled_names.construct, ("Lease", self._buffer, renewal.name, renewal.seconds)


def _adopt(buffer: _Source, name: str, seconds: float) -> Lease:
    """Nobody may have renewed the lease since it was pickled."""
    lease = Lease(buffer, name, seconds)
    lease._renewal.shared = True
    buffer._renewer.start(lease._renewal, at_once=True)
    return lease


_pickled_names.construct_by("Lease", _adopt)
