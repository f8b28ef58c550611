"""Checks and plans `take`, `ack` and `release`."""

from typing import NamedTuple

from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.data.tree import dotted
from replayhub.protocol.errors import ConflictError, InvalidRequestError, SchemaError, counted, show
from replayhub.protocol.limits import MAX_LEASE_SECONDS, MAX_LEASES, check_count
from replayhub.protocol.rollouts import Take

from .. import scratch
from ..change import Change, Lease, RolloutChange
from ..contents import Contents
from ..index.subset import Subset
from ..policies.samplers import unweighted
from ..rollouts.report import describe_the_rest
from ..sampling.queries import Query, query_for_get
from ..sampling.reader import Reader
from ..storing.costs import need_to_delete
from .held import as_draw, draw_to_hold, hold, plan_consume, require_queue

_BY_AGE = messages.DrawOrder()


class TakeQuery(NamedTuple):
    """A take that has been checked against the buffer as it is now."""

    request: Take
    query: Query
    # The position of `missing` among the late fields.
    late: int | None


class Leases:
    """It changes nothing itself, and returns each call's effect as a Change."""

    def __init__(self, contents: Contents, reader: Reader) -> None:
        self._contents, self._reader = contents, reader

    def query(self, request: Take, reply_limit: int) -> TakeQuery:
        contents = self._contents
        if not 0 < request.lease <= MAX_LEASE_SECONDS:
            raise InvalidRequestError(
                f"lease is {request.lease:g}, but must be above 0 and at most "
                f"{MAX_LEASE_SECONDS:,} seconds"
            )
        if request.missing is not None:
            return self._query_missing(request, request.missing, reply_limit)
        require_queue(contents, "take without missing=", may_evict=request.as_sample)
        sample = messages.Sample(
            **{n: getattr(request, n) for n in messages.Sample.__struct_fields__}
        )
        if request.partial:
            available = max(contents.sampler.drawable(), 1)
            sample.n = min(check_count(request.n, "the batch size"), available)
        query = self._reader.query(sample, reply_limit)
        if query.window is not None:
            raise InvalidRequestError("take cannot work with stride")
        return TakeQuery(request, query, None)

    def _query_missing(self, request: Take, name: messages.FieldName, limit: int) -> TakeQuery:
        contents, n = self._contents, check_count(request.n, "the batch size")
        late, schema = contents.columns.layout.rollout_fields.late, contents.schema
        if schema is None or not late or (path := schema.leaf(name)) not in late:
            others = f"its late fields are {show(list(map(dotted, late)))}" if late else ""
            raise SchemaError(
                f"missing is {show(name)}, which is not a late field of buffer {contents.name!r}: "
                f"{others or 'create the buffer with Field(..., late=True) for it in the schema'}"
            )
        if n > contents.config.whole_capacity and not request.partial:
            raise InvalidRequestError(
                f"{n} items can never be taken from buffer {contents.name!r}, whose capacity is "
                f"{contents.config.whole_capacity}; with partial=True it takes fewer"
            )
        query = query_for_get(contents, request.fields, request.coded_frames, limit)
        return TakeQuery(request, query, late.index(path))

    def _unfilled(self, late: int) -> Subset:
        assert self._contents.tracker is not None
        return self._contents.tracker.unfilled[late]

    def lacks_items(self, take: TakeQuery) -> str | None:
        """Why there is too little to take now, or None if there is enough."""
        contents, request = self._contents, take.request
        if take.late is None:
            return self._reader.lacks_items(take.query)
        assert contents.tracker is not None
        free, needed = self._unfilled(take.late).size, 1 if request.partial else request.n
        if free >= needed:
            return None
        name = dotted(contents.tracker.fields.late[take.late])
        reason = f"it has {counted(free, 'item')} without {name!r} and needs {needed:,}"
        if leased := contents.tracker.lacking[take.late] - free:
            reason += f" ({counted(leased, 'more is', 'more are')} leased)"
        return reason + describe_the_rest(contents.tracker, contents.holds, contents.counters)

    def shard_stats(self, take: TakeQuery) -> messages.ShardStats:
        """What this shard could give, and its next items."""
        contents = self._contents
        if take.late is None:
            return self._reader.shard_stats(take.query, upcoming=True)
        unfilled = self._unfilled(take.late)
        slots = unfilled.order_tree(_BY_AGE).first(self._count(take, unfilled))
        return messages.ShardStats(
            *(contents.slots.size, unfilled.size, unfilled.size, float(unfilled.size), 1.0),
            min_size=1,
            beta=0.0,
            replace=False,
            stratified=False,
            lack=None if unfilled.size else self.lacks_items(take),
            unlinked=None,
            upcoming=(pack(contents.slots.ids[slots]), pack(contents.slots.priorities[slots])),
        )

    def _count(self, take: TakeQuery, unfilled: Subset) -> int:
        count = min(take.request.n, unfilled.size)
        scratch.need(64 * count, count)
        return count

    def plan_take(self, take: TakeQuery, name: str) -> tuple[Change, messages.Rows]:
        contents = self._contents
        if len(contents.holds.leases) >= MAX_LEASES:
            raise ConflictError(
                f"buffer {contents.name!r} has {MAX_LEASES:,} leases, which is the limit: "
                "ack() or release() each batch that you take"
            )
        if take.late is None:
            rows, counters = draw_to_hold(contents, self._reader, take.query)
        else:
            unfilled = self._unfilled(take.late)
            slots = unfilled.order_tree(_BY_AGE).first(self._count(take, unfilled))
            rows, counters = hold(contents, unweighted(slots)), contents.counters
        lease = Lease(name, take.request.lease, take.late, rows)
        return Change(counters, rollouts=RolloutChange(leases=[lease])), self.read(take, lease)

    def read(self, take: TakeQuery, lease: Lease) -> messages.Rows:
        if lease.late != take.late:
            raise ConflictError(f"lease {lease.name!r} was taken with another value of missing")
        draw = as_draw(self._contents, lease.rows)
        rows = self._reader.read(take.query, draw, as_drawn=lease.late is None)
        return replace(rows, lease=lease.name)

    def plan_ack(self, name: str) -> Change:
        contents = self._contents
        if (lease := contents.holds.leases.get(name)) is None:
            raise ConflictError(
                f"lease {name!r} of buffer {contents.name!r} has ended, so its items may have gone "
                "to someone else: it ran out without a renewal, was acked or released before, or "
                "was lost in a clear, a restore or a crash without durability='journal'"
            )
        if lease.late is not None:
            return self.plan_release(name, unseen=False)
        return plan_consume(contents, [lease.rows], RolloutChange(ended=[name]))

    def plan_release(self, name: str, *, unseen: bool) -> Change:
        contents = self._contents
        if (lease := contents.holds.leases.get(name)) is None:
            return Change(contents.counters)
        need_to_delete(len(lease.rows.ids), contents)
        return Change(contents.counters, rollouts=RolloutChange(ended=[name], returned=not unseen))
