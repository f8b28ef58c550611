"""Plans the changes of a buffer's capacity and of its fields."""

import numpy as np
from msgspec.structs import replace

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted, label
from replayhub.protocol.errors import ConflictError, SchemaError, counted, show
from replayhub.protocol.limits import MAX_DEPTH, check_item_size

from ..change import Change
from ..config import Config
from ..contents import Contents
from ..kernels import Ints, pieces
from ..policies.eviction import Noise
from ..storage.defaults import AddedField
from ..storage.layout import StorageLayout


def plan_resize(contents: Contents, capacity: int, noise: Noise) -> Change:
    size, tracker = contents.slots.size, contents.tracker
    if contents.eviction is None:
        reserved = tracker.groups.reserved if tracker else 0
        if size + reserved > capacity:
            also = (
                f", with {counted(reserved, 'more slot')} reserved for groups," if reserved else ""
            )
            raise ConflictError(
                f"buffer {contents.name!r} holds {counted(size, 'item')}{also} and evicts "
                f"nothing, so it cannot shrink to {capacity:,}: take some out first"
            )
    if size <= capacity:
        return Change(contents.counters, capacity=capacity)
    victims, stops = _in_line(contents, size - capacity, noise)
    return _evicting(contents, victims[: stops[stops.searchsorted(size - capacity)]], capacity)


def _in_line(contents: Contents, count: int, noise: Noise) -> tuple[Ints, Ints]:
    """The next `count` items or groups to be evicted, and where each ends among the items."""
    assert contents.eviction is not None
    contents.episodes.forget_windows()
    firsts = contents.eviction.first_to_go(min(count, contents.eviction.slots.size), noise)
    if (tracker := contents.tracker) is None:
        return firsts, np.arange(1, len(firsts) + 1)
    return tracker.groups.members(firsts), tracker.groups.counts(firsts).cumsum()


def _evicting(contents: Contents, victims: Ints, capacity: int) -> Change:
    counters = replace(contents.counters, evicted=contents.counters.evicted + len(victims))
    return Change(counters, removed=victims.copy(), capacity=capacity)


def new_path(schema: Schema, name: str | Path) -> Path:
    """The path that a name means. A dot goes one level down, unless the keys there have dots."""
    if not isinstance(name, str):
        return name
    nodes = {dotted(p[:end]): p[:end] for p in schema.fields for end in range(1, len(p) + 1)}
    parts = name.split(".", MAX_DEPTH)
    known = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in nodes), 0)
    parent, rest = nodes[".".join(parts[:known])] if known else (), parts[known:]
    keys = [p[len(parent)] for p in schema.fields if p[: len(parent)] == parent != p]
    if rest and keys and isinstance(keys[0], int) and rest[0] == str(len(set(keys))):
        return (*parent, len(set(keys)), *rest[1:])
    if len(rest) > 1 and any(str(key).startswith(f"{rest[0]}.") for key in keys):
        return (*parent, ".".join(rest))
    return (*parent, *rest)


def widened(name: str, config: Config, schema: Schema, added: AddedField) -> StorageLayout:
    """The layout with one more field, which must change the meaning of no other."""
    path, what = added.path, label(added.path)
    if not 0 < len(path) <= MAX_DEPTH:
        raise SchemaError(f"a field's path has 1 to {MAX_DEPTH} keys, but is {show(path)}")
    for other, field in schema.fields.items():
        if dotted(other) == dotted(path):
            raise ConflictError(f"buffer {name!r} has {what} already, as {field}")
    before = StorageLayout(name, schema, config)
    after = StorageLayout(name, Schema(schema.fields | {path: added.field}), config)
    old, new = before.roles, after.roles
    if (old.flags, old.unfit) != (new.flags, new.unfit):
        raise SchemaError(
            f"{what} cannot be added: it is an end flag, and the stored episodes were divided "
            "without it"
        )
    check_item_size(after.raw_bytes + added.row(after)[1].data.nbytes, config.max_bytes, name)
    return after


def plan_field(contents: Contents, added: AddedField) -> Change:
    assert contents.schema is not None
    layout = widened(contents.name, contents.config, contents.schema, added)
    row, blobs = added.row(layout)
    rows = {added.path: row}
    return Change(contents.counters, rows=rows, blobs=blobs, schema=layout.schema, adds_field=True)


def excess_bytes(contents: Contents, adding: Change) -> int:
    """By how much the items would pass `max_bytes` with a field more."""
    if not (contents.config.max_bytes and contents.slots.size):
        return 0
    more = contents.slots.size * _wider_by(contents, adding) + adding.blobs.data.nbytes
    return max(contents.stored_bytes + more - contents.config.max_bytes, 0)


def _wider_by(contents: Contents, adding: Change) -> int:
    layout = StorageLayout(contents.name, adding.schema, contents.config)
    return layout.plain_bytes - contents.columns.layout.plain_bytes


def plan_room(contents: Contents, adding: Change, noise: Noise) -> Change | None:
    """Evict about what would not fit `max_bytes` with the field, before its column takes memory."""
    if contents.eviction is None or not (excess := excess_bytes(contents, adding)):
        return None
    columns = contents.columns
    each = columns.layout.plain_bytes + _wider_by(contents, adding)
    victims, stops = _in_line(contents, excess // max(each, 1) + 1, noise)
    sizes = [columns.estimate_bytes(victims[piece]) + each for piece in pieces(len(victims))]
    enough = np.concatenate(sizes).cumsum()[stops - 1].searchsorted(excess)
    return _evicting(contents, victims[: stops[: enough + 1][-1]], contents.config.capacity)
