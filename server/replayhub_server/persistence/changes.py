"""A Change as it is stored, in snapshots and journals alike."""

import contextlib
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol.data.arrays import Array, FieldSpecs, Tree, pack, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import fixed_bytes, unit_bytes
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import check_priorities
from replayhub.protocol.errors import InvalidRequestError, show
from replayhub.protocol.limits import SERIAL_MASK

from ..core.buffer import Buffer
from ..core.change import NO_BLOBS, Blobs, Change, Counters, EpisodeSummary, StepPositions
from ..core.config import MAX_CAPACITY
from ..core.extents import OFFSET_BITS, Extents, Moves
from ..core.kernels import is_last
from ..core.storage.layout import FieldArrays, StorageLayout
from ..core.system_columns import SYSTEM_COLUMNS, TIMES_SAMPLED
from . import rollouts
from .checks import column, require
from .records import DamagedError
from .rollouts import StoredRollouts


class _StoredPositions(Struct, forbid_unknown_fields=True):
    previous_ids: Array
    numbers: Array
    flags: Array


class _StoredBlobs(Struct, omit_defaults=True, forbid_unknown_fields=True):
    hashes: Array
    sizes: Array
    data: Array
    # Format 1 has no patches.
    bases: Array | None = None
    # From format 4 on. `data` lacks the blobs whose address is not 0.
    addresses: Array | None = None
    checksums: Array | None = None


class StoredChange(Struct, tag="change", omit_defaults=True, forbid_unknown_fields=True):
    counters: Counters
    slots: Array
    ids: Array | None = None
    priorities: Array | None = None
    times_sampled: Array | None = None
    rows: Tree | None = None
    removed: Array | None = None
    schema: FieldSpecs | None = None
    cleared: bool = False
    positions: _StoredPositions | None = msgspec.field(default=None, name="places")
    ended: Array | None = None
    finished: tuple[EpisodeSummary, ...] = ()
    blobs: _StoredBlobs | None = None
    # By name, those that are newer than `times_sampled`, which keeps its place in the format.
    system_columns: dict[str, Array] | None = None
    # From format 3 on.
    rollouts: StoredRollouts | None = None
    truncates_agents: bool = False
    # From format 4 on: the old addresses, and the new.
    moves: tuple[Array, Array] | None = None
    # From format 4 on.
    capacity: int | None = None
    adds_field: bool = False


def to_stored(change: Change) -> StoredChange:
    system = {name: pack(values) for name, values in change.system.items()} if change.system else {}
    return StoredChange(
        change.counters,
        pack(change.slots),
        None if change.ids is None else pack(change.ids),
        None if change.priorities is None else pack(change.priorities),
        system.pop(TIMES_SAMPLED, None),
        None if change.rows is None else pack_tree(change.rows),
        None if change.removed is None else pack(change.removed),
        None if change.schema is None else change.schema.specs(),
        change.cleared,
        None if change.positions is None else _StoredPositions(*map(pack, change.positions)),
        None if change.ended is None else pack(change.ended),
        tuple(change.finished),
        _stored_blobs(change.blobs) if len(change.blobs.sizes) else None,
        system or None,
        None if change.rollouts is None else rollouts.to_stored(change.rollouts),
        change.truncates_agents,
        None if change.moves is None else (pack(change.moves.old), pack(change.moves.new)),
        change.capacity,
        change.adds_field,
    )


def _stored_blobs(blobs: Blobs) -> _StoredBlobs:
    stored = _StoredBlobs(
        pack(blobs.hashes), pack(blobs.sizes), pack(blobs.data), pack(blobs.bases)
    )
    if extents := blobs.extents:
        stored.addresses, stored.checksums = pack(extents.addresses), pack(extents.checksums)
    return stored


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeError, RecursionError, InvalidRequestError) as error:
        raise DamagedError(f"a record makes no sense: {error}") from error


def from_stored(stored: StoredChange, buffer: Buffer) -> Change:
    """Check a Change against the buffer that it is for: the kernels check no bounds."""
    slots = _slots(stored.slots, buffer)
    change = Change(stored.counters, slots, cleared=stored.cleared, finished=stored.finished)
    index = buffer.contents.slots
    if stored.schema is not None:
        require(buffer.schema is None or stored.adds_field, "a second schema")
        change.schema = Schema.from_specs(stored.schema)
    schema = change.schema or buffer.schema
    if stored.ids is not None:
        change.ids = ids = column(stored.ids, "int64", len(slots))
        require(schema is not None and stored.priorities is not None, "incomplete items")
        require(bool(((ids > 0) & (ids & SERIAL_MASK < 2**52)).all()), "an id out of range")
        require(bool(is_last(ids).all()) and not (index.find(ids) >= 0).any(), "an id used twice")
        require(bool(is_last(slots).all()), "two items in one slot")
        change.positions = _positions(stored.positions, ids) if stored.positions else None
    if stored.ended is not None:
        change.ended = _slots(stored.ended, buffer)
        change.truncates_agents = stored.truncates_agents
        require(bool(index.ids[change.ended].all()), "an end without an item")
    if stored.priorities is not None:
        change.priorities = column(stored.priorities, "float64", len(slots))
        check_priorities(change.priorities)
        require(
            change.ids is not None or bool(index.ids[slots].all()), "a priority without an item"
        )
    change.system = _system(stored, len(slots))
    if stored.rows:
        if schema is None:
            raise DamagedError("a record has rows before any schema")
        layout = buffer.contents.columns.layout
        if change.schema is not None:
            layout = StorageLayout(buffer.name, schema, buffer.config)
        if stored.blobs is not None:
            change.blobs = _blobs(stored.blobs, layout)
        change.rows = _rows(stored.rows, layout, change.blobs, len(slots) + stored.adds_field)
        require(bool(is_last(slots).all()), "two rows for one slot")
    if stored.removed is not None:
        change.removed = _slots(stored.removed, buffer)
        require(bool(index.ids[change.removed].all()), "the removal of an item that is not there")
        touched = np.concatenate([change.removed, slots]) if stored.rows else change.removed
        require(bool(is_last(touched).all()), "a slot that it changes twice")
    require(
        not stored.cleared or not (len(slots) or stored.removed or stored.ended),
        "writes in a clear",
    )
    if stored.rollouts is not None:
        require(not stored.cleared, "writes in a clear")
        change.rollouts = rollouts.from_stored(stored.rollouts, buffer.contents, change)
    if stored.moves is not None:
        require(
            stored == StoredChange(stored.counters, stored.slots, moves=stored.moves)
            and not len(slots),
            "writes in a move",
        )
        change.moves = _moves(*stored.moves, buffer.contents.columns.layout)
    rollouts.check_groups_stay_whole(change, buffer.contents)
    if stored.capacity is not None or stored.adds_field:
        _reshaping(stored, change, buffer)
    return change


def _reshaping(stored: StoredChange, change: Change, buffer: Buffer) -> None:
    """Either a new capacity or a new field, and nothing else."""
    bare = StoredChange(stored.counters, stored.slots)
    if stored.adds_field:
        bare = replace(bare, schema=stored.schema, rows=stored.rows, blobs=stored.blobs)
        bare.adds_field = change.adds_field = True
        old, new = (list(s.fields.items()) if s else [] for s in (buffer.schema, change.schema))
        widens = bool(old) and new[:-1] == old and not new[-1][1].late
        require(widens and list(change.rows or ()) == [new[-1][0]], "a misplaced field")
    else:
        bare.removed = stored.removed
        bare.capacity = change.capacity = capacity = stored.capacity or 0
        left = buffer.size - (0 if change.removed is None else len(change.removed))
        require(max(left, 1) <= capacity <= MAX_CAPACITY, "a capacity out of range")
    require(stored == bare and not len(change.slots), "writes beside a new capacity or field")


def _system(stored: StoredChange, count: int) -> dict[str, NDArrayAny] | None:
    packed = dict(stored.system_columns or {})
    require(TIMES_SAMPLED not in packed, "a column out of its place")
    if stored.times_sampled is not None:
        packed[TIMES_SAMPLED] = stored.times_sampled
    system = {}
    for name, values in packed.items():
        require(name in SYSTEM_COLUMNS, f"an unknown column {show(name)}")
        system[name] = column(values, SYSTEM_COLUMNS[name].dtype, count)
        # An order tree would never give such an item.
        require(bool(np.isfinite(system[name]).all()), f"a value of {name} that is not finite")
    return system or None


def _blobs(stored: _StoredBlobs, layout: StorageLayout) -> Blobs:
    sizes = column(stored.sizes, "int64", stored.sizes.data.nbytes // 8)
    require(bool(((sizes >= 0) & (sizes < 2**31)).all()), "a size out of range")
    hashes = column(stored.hashes, "int64", len(sizes), 2)
    bases = column(stored.bases, "int64", len(sizes)) if stored.bases else np.zeros_like(sizes)
    require(bool(((bases >= 0) & (bases <= len(sizes))).all()), "a patch without its base")
    used = bases[bases > 0] - 1
    require(bool(sizes[used].all()) and not bases[used].any(), "a base that is not a whole frame")
    blobs = Blobs(hashes, sizes, NO_BLOBS.data, bases)
    if stored.addresses is not None and stored.checksums is not None:
        addresses = column(stored.addresses, "int64", len(sizes))
        require(
            bool(sizes[addresses != 0].all()) and not addresses[used].any(), "a misplaced value"
        )
        _check_addresses(addresses[addresses != 0], layout)
        blobs = blobs._replace(
            extents=Extents(addresses, column(stored.checksums, "int64", len(sizes)))
        )
    return blobs._replace(data=column(stored.data, "uint8", int(blobs.sizes_in_memory().sum())))


def _check_addresses(addresses: NDArrayAny, layout: StorageLayout) -> None:
    require(layout.on_disk, "values on disk, in a buffer that has none")
    require(
        bool(((addresses >> OFFSET_BITS > 0) & (addresses < 2**62)).all()),
        "an address out of range",
    )


def _moves(old: Array, new: Array, layout: StorageLayout) -> Moves:
    moves = Moves(*(column(packed, "int64", old.data.nbytes // 8) for packed in (old, new)))
    _check_addresses(np.concatenate(moves), layout)
    require(len(moves.old) > 0 and bool((np.diff(moves.old) > 0).all()), "moves out of order")
    return moves


def _rows(leaves: Tree, layout: StorageLayout, blobs: Blobs, count: int) -> FieldArrays:
    rows: FieldArrays = {}
    for leaf in leaves:
        field = layout.columns.get(leaf.path)
        if field is None or (leaf.dtype, leaf.shape) != (field.dtype, (count, *field.shape)):
            raise DamagedError("a record has rows that do not fit the schema")
        rows[leaf.path] = row = unpack(leaf, leaf.path)
        if leaf.path not in layout.indirect:
            continue
        require(bool(((row >= 0) & (row <= len(blobs.sizes))).all()), "a missing blob")
        if blobs.extents and leaf.path in layout.read_by_core:
            require(not blobs.extents.addresses[row[row > 0] - 1].any(), "a misplaced value")
        if leaf.path in layout.wide:
            used = row[row > 0] - 1
            whole = (blobs.sizes[used] == fixed_bytes(layout.wide[leaf.path])).all()
            require(
                whole and not (blobs.hashes[used].any() or blobs.bases[used].any()),
                "a misshapen value",
            )
        elif layout.schema and leaf.path not in layout.stackings:
            used, unit = row[row > 0] - 1, unit_bytes(layout.schema.fields[leaf.path])
            whole = not (blobs.sizes[used] % unit).any() and not blobs.hashes[used].any()
            require(whole and not blobs.bases[used].any(), "a misshapen value")
    return rows


def _positions(stored: _StoredPositions, ids: NDArrayAny) -> StepPositions:
    positions = StepPositions(
        column(stored.previous_ids, "int64", len(ids)),
        column(stored.numbers, "int32", len(ids)),
        column(stored.flags, "uint8", len(ids)),
    )
    # Links then form no loop.
    require(bool((positions.previous_ids < ids).all()), "a step that follows a later one")
    return positions


def _slots(packed: Array, buffer: Buffer) -> NDArrayAny:
    slots = column(packed, "int64", packed.data.nbytes // 8)
    require(bool(((slots >= 0) & (slots < buffer.config.capacity)).all()), "a slot out of range")
    return slots
