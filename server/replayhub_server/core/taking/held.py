"""What leases and steps have in common: they draw now, and consume later."""

import numpy as np
from msgspec.structs import replace

from replayhub.protocol.errors import InvalidRequestError

from .. import scratch
from ..change import Change, Counters, HeldRows, RolloutChange
from ..contents import Contents
from ..kernels import Ints
from ..policies.samplers import Draw
from ..sampling.queries import Query
from ..sampling.reader import Reader
from ..storing.costs import need_to_delete


def require_queue(contents: Contents, call: str, *, may_evict: bool = False) -> None:
    traits = contents.delivery.traits
    if not traits.consumes:
        reason = "its draws consume nothing"
    elif not (traits.blocks or may_evict):
        reason = f"its {contents.delivery.eviction_option} could remove what was taken"
    else:
        return
    raise InvalidRequestError(
        f"{call} cannot work in buffer {contents.name!r}, because {reason}: "
        "create the buffer with kind='queue', or use sample()"
    )


def draw_to_hold(contents: Contents, reader: Reader, query: Query) -> tuple[HeldRows, Counters]:
    if contents.tracker is None:
        # The first hold has it look at every item.
        reader.need_for_every_slot()
    draw, noise = reader.draw(query)
    before = contents.counters
    counters = replace(before, draws=before.draws + noise, sampled=before.sampled + len(draw.slots))
    return hold(contents, draw), counters


def hold(contents: Contents, draw: Draw) -> HeldRows:
    return HeldRows(contents.slots.ids[draw.slots], draw.probabilities, draw.weights)


def as_draw(contents: Contents, rows: HeldRows) -> Draw:
    """Those of the rows that are still there."""
    scratch.need(32 * len(rows.ids), len(rows.ids))
    slots = contents.slots.find(rows.ids)
    live = slots >= 0
    return Draw(slots[live], rows.probabilities[live], rows.weights[live])


def plan_consume(contents: Contents, held: list[HeldRows], ending: RolloutChange) -> Change:
    """Does to these items what a draw would have done."""
    need_to_delete(sum(len(rows.ids) for rows in held), contents)
    ids: Ints = np.concatenate([np.empty(0, np.int64), *(rows.ids for rows in held)])
    slots = contents.slots.find(ids)
    slots = slots[slots >= 0]
    system = {name: column[slots] for name, column in contents.slots.system.items()}
    change = contents.delivery.plan_draw(slots, system, contents.counters, steps=0, noise=0)
    change.rollouts = ending
    return change
