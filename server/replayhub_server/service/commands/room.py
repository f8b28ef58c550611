"""Whether a store fits a buffer that blocks, and if not, why it waits or could never fit."""

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.errors import ConflictError, InvalidRequestError, counted

from ...core.kernels import Mask
from ...core.rollouts.groups import Groups
from ...core.rollouts.report import describe_the_rest
from ...core.rollouts.tracker import IN_STEP, LEASED, OPEN, READY, UNSCORED
from ...core.storing.byte_limit import added_bytes
from ...core.storing.new_items import NewItems
from ..buffers.buffer_service import BufferService
from ..context import Context
from ..waiting import Blocked


def wanted_by_draws(service: BufferService, *, willing_to_wait: bool = False) -> int:
    """The size of a waiting sample, take or step that lacks items, or else 0."""
    for waiter in (*service.samples.eligible(), *service.steps.waiters):
        if waiter.blocked and waiter.blocked.wanted and (waiter.timeout or not willing_to_wait):
            return waiter.blocked.wanted
    return 0


def refuse_step_without_bytes(service: BufferService, step: int, n: int) -> None:
    """For a step that lacks items, which the stores cannot bring until another is committed."""
    contents, stores = service.buffer.contents, service.stores.waiters
    most, steps, tracker = contents.config.max_bytes, contents.holds.steps, contents.tracker
    if not (most and steps and tracker and stores and (blocked := stores[0].blocked)):
        return
    # The store has not been tried again since the last change, which may have made room for it.
    if not blocked.wanted_bytes or contents.stored_bytes + blocked.wanted_bytes <= most:
        return
    counts = tracker.counts
    if not counts[LEASED] and counts[READY] + counts[UNSCORED] < n:
        raise ConflictError(
            f"step {step} of buffer {contents.name!r} could never fill: a store waits for room, "
            f"since the items take {contents.stored_bytes:,} bytes of max_bytes={most:,}, and "
            f"{counted(contents.holds.step_items, 'of them is', 'of them are')} in "
            f"{counted(len(steps), 'uncommitted step')}, from {min(steps)} on; "
            "call commit_step() more often, or raise max_bytes"
        )


class Room:
    """For one store, at one instant."""

    def __init__(
        self, service: BufferService, request: messages.Store, context: Context, items: NewItems
    ) -> None:
        self._service, self._request, self._context, self._items = service, request, context, items
        self._buffer, self._contents = service.buffer, service.buffer.contents
        # Which of the items have a slot, if there are groups and some have none.
        self.admitted: Mask | None = None
        if items.keys and (tracker := self._contents.tracker):
            assert isinstance(tracker.groups, Groups)
            self._groups = tracker.groups
            new_groups = 0 if self._passes() else self._free_groups()
            if new_groups >= items.count:
                return
            admitted, _ = self._groups.admit(items.keys, new_groups)
            if not admitted.all():
                self.admitted = admitted if request.any_order else np.minimum.accumulate(admitted)

    def _passes(self) -> bool:
        """Whether it would pass an earlier store. Then it may only use slots that are reserved."""
        waiters = self._service.stores.waiters
        return self._request.reserved_only or bool(
            waiters and waiters[0].context is not self._context
        )

    def _free_groups(self) -> int:
        free = self._buffer.config.capacity - self._buffer.size - self._groups.reserved
        return free // self._groups.size

    def lack(self) -> Blocked | None:
        items, admitted = self._items, self.admitted
        needed = 1 if self._request.partial else items.count
        if self._request.reserved_only and self._request.partial:
            return None
        if admitted is not None:
            if np.count_nonzero(admitted) < needed:
                return self._lack_of_group_slots()
            items = items.select(admitted)
        if needed <= self._buffer.storer.room(items):
            return None
        if self._buffer.size + needed <= self._buffer.config.capacity:
            size = added_bytes(items.sizes(needed), self._contents)[-1]
            return self._lack_of_bytes()._replace(wanted_bytes=int(size))
        return self._lack_of_slots(needed)

    def _lack_of_slots(self, needed: int) -> Blocked:
        name, size, capacity = self._buffer.name, self._buffer.size, self._buffer.config.capacity
        if needed > capacity:
            raise InvalidRequestError(
                f"a store of {needed} items can never fit buffer {name!r}, which has a capacity "
                f"of {capacity} and evicts nothing; store fewer at a time, or use writer()"
            )
        if not self._request.partial and (wanted := self._starved_draw()):
            raise ConflictError(
                f"buffer {name!r} is jammed: with {counted(size, 'item')} and a capacity of "
                f"{capacity}, a store of {needed} waits for room while a sample of {wanted} "
                "waits for items; raise the capacity, or use writer(), which splits its batches "
                "to fit"
            )
        return self._blocked(f"{self._fill()} and the store needs room for {needed:,}")

    def _lack_of_group_slots(self) -> Blocked:
        keys, groups, name = self._items.keys or [], self._groups, self._buffer.name
        started = 1 if self._request.partial else groups.admit(keys, len(keys))[1]
        if not self._request.partial:
            self._refuse_if_hopeless(started, joined=len(groups.open.keys() & keys))
        if started <= self._free_groups():
            first = self._service.stores.waiters[0].blocked
            reason = f"an earlier store waits for room in {name!r}"
            return Blocked(reason, busy=first is None or first.busy)
        return self._blocked(
            f"{self._fill()}, with {counted(groups.reserved, 'slot')} "
            f"reserved, and the store needs room for {self._new_groups(started)}"
        )

    def _fill(self) -> str:
        return f"it holds {self._buffer.size:,} of {counted(self._buffer.config.capacity, 'item')}"

    def _new_groups(self, count: int) -> str:
        return f"{counted(count, 'new group')} of {self._groups.size}"

    def _refuse_if_hopeless(self, started: int, joined: int) -> None:
        """The store starts some groups, and has members for `joined` open ones."""
        name, capacity, size = self._buffer.name, self._buffer.config.capacity, self._groups.size
        cure = "store each group in a call of its own, raise the capacity, or use writer()"
        if started * size > capacity:
            raise InvalidRequestError(
                f"a store that starts {counted(started, 'group')} of {size} can never fit buffer "
                f"{name!r}, which has a capacity of {capacity} and evicts nothing; {cure}"
            )
        state = f"with a capacity of {capacity}, a store needs room for {self._new_groups(started)}"
        if (started + joined) * size > capacity:
            raise ConflictError(
                f"buffer {name!r} is jammed: {state}, which only its own members for "
                f"{counted(joined, 'open group')} could free; {cure}"
            )
        if started > self._free_groups() and (wanted := self._starved_draw(joined)):
            raise ConflictError(
                f"buffer {name!r} is jammed: {state}, while a draw of {counted(wanted, 'group')} "
                f"waits for its items; {cure}"
            )

    def _lack_of_bytes(self) -> Blocked:
        buffer = self._buffer
        most, size = buffer.config.max_bytes or 0, self._items.bytes_alone()
        if size > most and not self._request.partial:
            raise InvalidRequestError(
                f"a store of {size:,} bytes can never fit buffer {buffer.name!r}, which has "
                f"max_bytes={most:,} and evicts nothing; store fewer at a time, or use writer()"
            )
        state = (
            f"it holds {counted(buffer.size, 'item')} in {buffer.contents.stored_bytes:,} bytes "
            f"of {most:,}"
        )
        # Open groups need bytes too.
        tracker = self._contents.tracker
        if wanted := self._starved_draw(int(tracker.counts[OPEN]) if tracker else 0):
            raise ConflictError(
                f"buffer {buffer.name!r} is jammed: {state}, and a store waits for room while a "
                f"sample of {wanted} waits for items; raise max_bytes, or sample fewer at a time"
            )
        return self._blocked(f"{state} (max_bytes), which leaves too little for the store")

    def _starved_draw(self, open_groups: int = 0) -> int:
        """The size of a waiting draw that this store waits for, and that waits for this store.

        So many of the open groups cannot be completed while the store waits.
        """
        wanted = (
            wanted_by_draws(self._service, willing_to_wait=True) if self._context.timeout else 0
        )
        if (tracker := self._contents.tracker) is None or not wanted:
            return wanted
        counts = tracker.counts
        may_free_room = counts[LEASED] or counts[IN_STEP]
        coming = counts[OPEN] - open_groups + counts[UNSCORED]
        may_be_served = coming and coming + counts[READY] >= wanted
        return 0 if may_free_room or may_be_served else wanted

    def _blocked(self, reason: str) -> Blocked:
        contents = self._contents
        if contents.tracker:
            reason += describe_the_rest(contents.tracker, contents.holds, contents.counters)
        return Blocked(reason)
