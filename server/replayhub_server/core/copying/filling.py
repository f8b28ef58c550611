"""Plans the stores into a copy, whose items bring their own ids, links and system columns."""

import numpy as np
from msgspec.structs import replace

from replayhub.protocol import copying
from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.schema import count_items
from replayhub.protocol.errors import ConflictError, InvalidRequestError, show
from replayhub.protocol.limits import SERIAL_BITS

from ..change import ENDED, IN_STREAM, MAX_STEP, Change, StepPositions
from ..contents import Contents
from ..kernels import Ints
from ..rollouts.groups import Groups
from ..storing.costs import need_to_add, need_to_convert, need_to_store
from ..storing.storer import Storer
from ..system_columns import SYSTEM_COLUMNS, TIMES_SAMPLED


def _column(packed: Array, name: str, dtype: str, count: int) -> NDArrayAny:
    if packed.dtype != dtype or packed.shape != (count,):
        raise InvalidRequestError(f"{name} must be {dtype} of shape ({count},)")
    return unpack(packed, name).copy()


def _positions(entries: copying.Entries, serials: Ints) -> StepPositions:
    previous = _column(entries.previous, "previous", "int64", len(serials))
    numbers = _column(entries.numbers, "numbers", "int32", len(serials))
    flags = _column(entries.flags, "flags", "uint8", len(serials))
    if ((previous < 0) | (previous >= serials) | (numbers < 0)).any():
        raise InvalidRequestError("previous must be an earlier serial or 0, and numbers 0 or more")
    if ((flags != 0) & (flags | ENDED != IN_STREAM | ENDED)).any():
        raise InvalidRequestError("flags must be 0, 1 or 3")
    return StepPositions(previous, numbers, flags)


def _system(entries: copying.Entries, contents: Contents, count: int) -> dict[str, NDArrayAny]:
    system = {}
    for name, packed in entries.system.items():
        if name not in SYSTEM_COLUMNS:
            raise InvalidRequestError(f"this server has no system column {show(name)}: upgrade it")
        system[name] = column = _column(packed, name, SYSTEM_COLUMNS[name].dtype, count)
        if not ((column >= min(SYSTEM_COLUMNS[name].default, 0)) & (column <= MAX_STEP)).all():
            raise InvalidRequestError(f"{name} has a value that no item can have")
    if (most := contents.config.max_times_sampled) and TIMES_SAMPLED in system:
        # The source had a higher limit, or none.
        system[TIMES_SAMPLED] = np.minimum(system[TIMES_SAMPLED], most - 1)
    return system


def plan_fill(
    contents: Contents, storer: Storer, request: copying.FillDraft, allowed: range, size: int
) -> tuple[Change, Ints]:
    """The change, and the rows' serials, which must be `allowed`. `size` is the request's bytes."""
    need_to_convert(request.items, contents)
    values, entries = unpack_values(request.items), request.entries
    if not (count := count_items(values)):
        raise InvalidRequestError("items must have one row or more")
    need_to_store(count, size, contents, linked=True)
    need_to_add(count, size, contents)
    serials = _column(entries.ids, "ids", "int64", count)
    if not (allowed.start <= serials.min() and serials.max() < allowed.stop) or (
        (np.diff(serials) <= 0).any()
    ):
        raise InvalidRequestError(
            f"ids must rise, from {allowed.start} to below {allowed.stop}; "
            "on shards, the servers' clocks must agree to within a minute"
        )
    positions, system = _positions(entries, serials), _system(entries, contents, count)
    priorities = _column(entries.priorities, "priorities", "float64", count)
    masks = {leaf.path: _column(leaf, "missing", "bool", count) for leaf in entries.missing}
    new_items = storer.prepare(
        values, (count,), priorities, masks={path: m for path, m in masks.items() if m.any()}
    )
    if storer.room(new_items) < count:
        raise _too_small(contents)
    shard = contents.config.shard.id_prefix << SERIAL_BITS if contents.config.shard else 0
    change, _ = storer.plan(new_items, first := int(serials[0]) | shard, count)
    assert change.ids is not None
    # All of them, unless `min_version` drops some.
    kept = change.ids - first
    change.ids = serials[kept] | shard
    change.system = {name: column[kept] for name, column in system.items()}
    if positions.flags.any():
        previous, numbers, flags = (column[kept] for column in positions)
        change.positions = StepPositions(np.where(previous, previous | shard, 0), numbers, flags)
        ended = change.counters.episodes_ended + int(np.count_nonzero(flags & ENDED))
        change.counters = replace(change.counters, episodes_ended=ended)
    return change, serials


def check_all_fit(contents: Contents) -> None:
    """After a fill. A copy that evicted would silently lack items."""
    groups = contents.tracker.groups if contents.tracker else None
    reserved = groups.reserved if isinstance(groups, Groups) and not contents.eviction else 0
    if contents.counters.evicted or contents.slots.size + reserved > contents.config.capacity:
        raise _too_small(contents)


def _too_small(contents: Contents) -> ConflictError:
    options = contents.config.shown()
    limits = [f"{name}={options[name]:,}" for name in ("capacity", "max_bytes") if options[name]]
    larger = "max_bytes" if options["max_bytes"] else "capacity"
    return ConflictError(f"its items do not fit {' and '.join(limits)}: give a larger {larger}")


def plan_seal(contents: Contents, size: int, seen: int) -> Change:
    """The counters with which the copy goes on as its source would. `size` is over all shards."""
    counters, config = contents.counters, contents.config
    if contents.eviction and contents.eviction.counts_seen and seen > counters.inserted:
        # Otherwise a reservoir would let new items push out its sample far too soon.
        counters = replace(counters, inserted=seen, evicted=seen - counters.inserted)
    if size > config.min_size:
        # As for a new limiter. Otherwise writers would wait until all items were sampled again.
        counters = config.limiter().adopt(replace(counters, limiter=(None, None)))
    return Change(counters)
