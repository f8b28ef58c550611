"""Checks and plans `take_step` and `commit_step`."""

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.data.dtypes import DTYPE_NAMES
from replayhub.protocol.data.fields import unit_bytes
from replayhub.protocol.data.tree import Path
from replayhub.protocol.errors import (
    ConflictError,
    InvalidRequestError,
    SchemaError,
    counted,
    show,
    with_subject,
)
from replayhub.protocol.limits import check_count
from replayhub.protocol.rollouts import TakeStep

from .. import scratch
from ..change import MAX_STEP, Change, RolloutChange, Step
from ..contents import Contents
from ..kernels import Ints
from ..policies.samplers import Draw
from ..rollouts.shares import cut_into_parts, share_out
from ..sampling.queries import query_for_draw, query_for_get
from ..sampling.reader import Reader
from .held import as_draw, draw_to_hold, plan_consume, require_queue

# Balancing one item takes as long as drawing this many.
_ROWS_PER_BALANCED = 4


class Steps:
    """It changes nothing itself, and returns each call's effect as a Change."""

    def __init__(self, contents: Contents, reader: Reader) -> None:
        self._contents, self._reader = contents, reader
        self._group_size = contents.config.group_size or 1

    def lacks_items(self, request: TakeStep) -> str | None:
        """Why the step cannot be fixed now. Raises if the request could never be served."""
        contents, wanted = self._contents, self._check(request)
        if (step := contents.holds.steps.get(request.step)) is not None:
            if (fixed := len(step.rows.ids) // self._group_size) != request.n:
                raise ConflictError(
                    f"step {request.step} of buffer {contents.name!r} was fixed with n={fixed}, "
                    f"but this call has n={request.n}"
                )
            return None
        query, holds, capacity = (
            query_for_draw(contents, request.n),
            contents.holds,
            contents.config.capacity,
        )
        if holds.step_items + wanted > capacity:
            raise ConflictError(
                f"step {request.step} of buffer {contents.name!r} could never fill: it needs "
                f"{counted(wanted, 'item')}, but of the capacity of {capacity:,}, "
                f"{counted(holds.step_items, 'is', 'are')} in "
                f"{counted(len(holds.steps), 'uncommitted step')}, from {min(holds.steps)} on; "
                "call commit_step() more often, or raise the capacity"
            )
        reason = self._reader.lacks_items(query)
        return reason and f"step {request.step} is not fixed yet: {with_subject(reason)}"

    def _check(self, request: TakeStep) -> int:
        """Returns how many items the step has."""
        contents = self._contents
        self._check_step(request.step, "take_step")
        check_count(request.n, "the step's size")
        check_count(request.world_size, "world_size")
        if not 0 <= request.rank < request.world_size:
            raise InvalidRequestError(
                f"rank is {request.rank}, but must be from 0 to {request.world_size - 1}, "
                f"since world_size is {request.world_size}"
            )
        if request.n % request.world_size:
            raise InvalidRequestError(
                f"n is {request.n}, but must be a multiple of world_size={request.world_size}, "
                "so that every rank gets equally many"
            )
        if request.max_tokens is not None:
            check_count(request.max_tokens, "max_tokens", 1, 2**62)
            if request.balance is None:
                raise InvalidRequestError("max_tokens needs balance, the field that has the tokens")
        if contents.schema is not None:
            contents.schema.select(request.fields)
            self._balanced(request)
        if (committed := contents.holds.committed) is not None and request.step <= committed:
            raise ConflictError(
                f"step {request.step} of buffer {contents.name!r} is committed, as is every step "
                f"up to {committed}: go on from step {committed + 1}, or clear() the buffer for a "
                "new run"
            )
        return request.n * self._group_size

    def _check_step(self, step: int, call: str) -> None:
        if self._contents.config.shard:
            raise InvalidRequestError(f"{call} cannot work across shards: use one server")
        require_queue(self._contents, call)
        check_count(step, "step", 0, MAX_STEP)

    def _balanced(self, request: TakeStep) -> Path | None:
        if request.balance is None or (schema := self._contents.schema) is None:
            return None
        field = schema.fields[path := schema.leaf(request.balance)]
        if field.dtype not in DTYPE_NAMES or not field.shape or None in field.shape[1:]:
            raise SchemaError(
                f"balance is {show(request.balance)}, which is {field}, but must be numbers whose "
                "first axis is their length, as in Field('int32', (None,))"
            )
        return path

    def plan_take(self, request: TakeStep, reply_limit: int) -> tuple[Change | None, messages.Rows]:
        """There is no Change if the step was fixed before."""
        contents, change = self._contents, None
        if (step := contents.holds.steps.get(request.step)) is None:
            query = query_for_draw(contents, request.n)
            held, counters = draw_to_hold(contents, self._reader, query)
            step = Step(request.step, held)
            change = Change(counters, rollouts=RolloutChange(steps=[step]))
        whole = as_draw(contents, step.rows)
        own, share = self._share(request, whole.slots)
        draw = Draw(whole.slots[own], whole.probabilities[own], whole.weights[own])
        query = query_for_get(contents, request.fields, request.coded_frames, reply_limit)
        rows = self._reader.read(query, draw, as_drawn=True)
        rows.share = share
        return change, rows

    def _share(self, request: TakeStep, slots: Ints) -> tuple[Ints, messages.Share]:
        """The rank's rows among the step's."""
        ranks, size = request.world_size, self._group_size
        rows, each = np.arange(len(slots)).reshape(-1, size), len(slots) // ranks
        parts, total = (np.arange(each), np.array([each])), None
        if (path := self._balanced(request)) is not None:
            scratch.need(128 * len(slots), _ROWS_PER_BALANCED * len(slots))
            lengths = self._lengths(path, slots)
            rows, total = rows[share_out(lengths[rows].sum(axis=1), ranks)], int(lengths.sum())
            if request.max_tokens is not None:
                by_rank = lengths[rows].reshape(ranks, each)
                parts = cut_into_parts(by_rank, request.max_tokens, request.rank)
        share = messages.Share(pack(parts[0]), pack(parts[1]), total)
        return rows.reshape(ranks, each)[request.rank], share

    def _lengths(self, path: Path, slots: Ints) -> Ints:
        columns = self._contents.columns
        assert columns.layout.schema is not None
        field = columns.layout.schema.fields[path]
        if field.shape[0] is not None:
            return np.full(len(slots), field.shape[0], np.int64)
        return columns.arena.sizes(columns.take(path, slots)) // unit_bytes(field)

    def plan_commit(self, step: int) -> Change:
        contents, holds = self._contents, self._contents.holds
        self._check_step(step, "commit_step")
        if holds.committed is not None and step <= holds.committed:
            return Change(contents.counters)
        held = [one.rows for number, one in holds.steps.items() if number <= step]
        return plan_consume(contents, held, RolloutChange(committed=step))
