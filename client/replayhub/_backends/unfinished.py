"""Calls that take or store items, kept when they are interrupted so that a repeat can finish them.

The server may have run such a call. Its repeat uses the same number, and so gets the same reply.

Python runs a signal handler only as a function starts, as a call of C code returns, and as a loop
goes round. So whatever must not be lost is put in a `CallState` before the server can act on it,
and changes hands within one statement.
"""

import logging
import threading
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from .._batch.batch import Batch
from .._lifecycle import close_at_exit, on_fork
from .._transport.channel import Channel
from .._transport.requests import PreparedRequest
from .._transport.transport import Transport
from ..protocol import messages
from ..protocol.errors import counted
from ..protocol.interrupts import is_interrupt

log = logging.getLogger("replayhub")
_Result = TypeVar("_Result")


class CallState(msgspec.Struct, eq=False):
    """How far one call has got."""

    began_at: float = 0
    # With one server: the request that may have run.
    channel: Channel | None = None
    transport: Transport | None = None
    # With shards: the requests that may have run, and the rows that the others gave.
    parts: tuple[Any, ...] = ()
    rows: tuple[messages.Rows, ...] = ()
    result: Any = None

    def exchange(self, transport: Transport, request: PreparedRequest[Any]) -> memoryview:
        """The reply's body, from one server."""
        if (channel := self.channel) is None:
            self.transport = transport
            self.channel = channel = transport.prepare(request)
        else:
            channel.renew(request)
        return channel.finish()

    def release(self) -> None:
        channel, self.channel = self.channel, None
        if channel is not None and self.transport is not None:
            self.transport.release(channel)

    def pause(self) -> bool:
        """End any wait at the server. Returns whether there is anything to go on from."""
        if (channel := self.channel) is not None:
            if self.result is None and (channel.outcome_unknown or channel.reply is not None):
                channel.close()
            else:
                self.release()
        return bool(self.channel or self.parts or self.rows) or self.result is not None


class UnfinishedCalls:
    """One client's, to one buffer. Threads share it without a lock."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._samples: dict[CallState, messages.Sample] = {}
        # By thread: its latest call, if that was an interrupted store, and the encoded request.
        self.stores: dict[int, tuple[CallState, bytes]] = {}

    def sample(
        self,
        request: messages.Sample,
        draw: Callable[[CallState], object],
        to_batch: Callable[[Any], Batch],
    ) -> Batch:
        """A sample that consumes. `draw` sets the result, unless that is set already.

        The caller must return the batch at once, with no further call that could be interrupted.
        """
        call = new = CallState(time.monotonic())
        drawn = False
        try:
            for earlier in self._like(request) if self._samples else ():
                try:
                    call = earlier
                    del self._samples[earlier]
                    break
                except KeyError:  # Another thread has taken it.
                    call = new
            draw(call)
            drawn = True
            batch = call.result = to_batch(call.result)
            call.release()
            return batch
        except BaseException as error:
            keep = True
            try:
                # Rows that cannot be decoded would fail every later call too.
                keep = call.pause() and (not drawn or is_interrupt(error))
                if keep:
                    close_at_exit(self)
            finally:
                if keep:
                    self._samples[call] = request
            raise

    def _like(self, request: messages.Sample) -> list[CallState]:
        """Oldest first. A schedule's beta differs from call to call, so that is not compared."""
        wanted, samples = replace(request, beta=None), self._samples.copy()
        like = [call for call in samples if replace(samples[call], beta=None) == wanted]
        return sorted(like, key=attrgetter("began_at"))

    def keep(self, request: messages.Sample, transport: Transport, channel: Channel) -> None:
        """Take over a sample that was sent ahead."""
        call = CallState(time.monotonic(), channel, transport)
        if call.pause():
            self._samples[call] = request
            close_at_exit(self)

    def store(
        self,
        request: messages.Store,
        wait: float,
        send: Callable[[messages.Store, float, CallState], None],
        read_ids: Callable[[messages.Stored], _Result],
    ) -> _Result:
        """`send` sets the result. The caller must return the ids at once."""
        call = self._repeated(request) if self.stores else CallState()
        try:
            if self.stores:
                self.forget_store()
            if call.result is None:
                send(request, wait, call)
            call.release()
            return read_ids(call.result)
        except BaseException as error:
            if is_interrupt(error) and call.pause():
                # Encoded, since the caller may put other values in the same arrays.
                self.stores[threading.get_ident()] = call, msgspec.msgpack.encode(request)
            else:
                call.release()
            raise

    def _repeated(self, request: messages.Store) -> CallState:
        earlier = self.stores.get(threading.get_ident())
        same = earlier is not None and earlier[1] == msgspec.msgpack.encode(request)
        return earlier[0] if earlier and same else CallState()

    def forget_store(self) -> None:
        """After any other call, the caller may know the outcome, and mean the same items anew."""
        self.stores.pop(threading.get_ident(), None)

    def forget(self) -> None:
        """The buffer's items are gone, and so are those that were taken for nobody."""
        samples, self._samples, self.stores = self._samples, {}, {}
        for call in samples:
            call.release()

    def close(self) -> None:
        samples = self._samples.copy()
        lost = sum(
            request.n
            for call, request in samples.items()
            if call.result is not None or (call.channel and call.channel.reply is not None)
        )
        self.forget()
        if lost:
            log.warning(
                "%s that an interrupted call took from %r %s lost: no later call asked "
                "for the same batch",
                *(counted(lost, "item"), self._name, "is" if lost == 1 else "are"),
            )
        for transport in {call.transport for call in samples if call.transport}:
            transport.free_replies()
