"""How a schema's fields are kept: in columns, or in the arena with a column of references."""

import math
from collections.abc import Mapping

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import Field, Shape, cell_shape, fixed_bytes, is_variable
from replayhub.protocol.data.frames import HASH_BYTES, Coder, Stacking, Stacks
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, label
from replayhub.protocol.data.values import Column
from replayhub.protocol.errors import SchemaError
from replayhub.protocol.limits import check_item_size

from ..change import NO_BLOBS, Blobs
from ..config import Config
from ..episodes.roles import find_roles
from ..kernels import Ints, Mask
from .arena import Arena
from .disk_arena import DiskArena
from .patcher import Patcher, sample_bytes
from .rollout_fields import find_rollout_fields

FieldArrays = dict[Path, NDArrayAny]
# A field's Python objects. Those of an ordinary schema are little beside the buffer's own.
_FIELD_BYTES, _UNCHARGED_FIELDS = 1024, 64
# On disk, from this size on a field of a fixed shape is in the arena. Stored files rely on it.
WIDE_BYTES = 256
# A blob of this size takes no more memory than the note of where it is on disk.
_TINY_BYTES = 64


class StorageLayout:
    """Refuses a schema that the buffer's options cannot work with."""

    def __init__(self, name: str, schema: Schema | None, config: Config) -> None:
        self.name, self.schema, self._config = name, schema, config
        self.roles = find_roles(config.roles, schema)
        self.rollout_fields = find_rollout_fields(config, schema)
        # Whether an item may have to wait for a late field, or for the rest of its group.
        self.completes_later = bool(config.group_by or self.rollout_fields.late)
        self.stackings = schema.stackings(config.frames) if schema else {}
        for path in self.stackings.keys() & {self.roles.reward, *self.roles.flags}:
            raise SchemaError(
                f"{label(path)} is a reward or an end flag, so it cannot be in frames"
            )
        fields = schema.fields if schema else {}
        shapes = {path: cell_shape(fields[path]) for path in (schema.variable if schema else ())}
        self.on_disk = config.storage == "disk"
        # The core itself reads these as it applies a change, so they stay in memory.
        self.read_by_core = {self.roles.reward, *self.roles.flags, *self.rollout_fields[:3]}
        self.wide = {
            path: field
            for path, field in (fields.items() if self.on_disk else ())
            if not (is_variable(field) or path in self.stackings or path in self.read_by_core)
            and fixed_bytes(field) >= WIDE_BYTES
        }
        shapes |= dict.fromkeys(self.wide, ())
        # The fields each of whose values is a blob of its own.
        self.unshared = list(shapes)
        shapes |= {path: (stacking.depth,) for path, stacking in self.stackings.items()}
        # The fields that are in the arena.
        self.indirect = [path for path in fields if path in shapes]
        self.columns = {
            p: Field("int32", shapes[p]) if p in shapes else f for p, f in fields.items()
        }
        self.references = sum(map(math.prod, shapes.values()))
        # An item's bytes apart from those of `unshared` fields: as given, and in its own columns.
        fixed = schema.fixed_bytes if schema else 0
        self.raw_bytes = fixed - sum(map(fixed_bytes, self.wide.values()))
        self.frame_bytes = sum(s.frame_bytes * s.depth for s in self.stackings.values())
        self.plain_bytes = self.raw_bytes - self.frame_bytes
        check_item_size(fixed, config.max_bytes, name)
        # An item could pass a tight limit if each of its frames had a base of its own.
        most, variable = config.max_bytes, bool(schema and schema.variable)
        tight = most is not None and (variable or 3 * fixed > most)
        self._patchers = {
            size: Patcher(size, never_larger=most is not None, within_raw_size=tight)
            for size in (stacking.frame_bytes for stacking in self.stackings.values())
        }

    def footprint(self, arena_bytes: int) -> int:
        """The most memory that the items can take, as far as that can be known."""
        capacity, most = self._config.capacity, self._config.max_bytes
        plain = min(capacity * self.plain_bytes, most or math.inf)
        if self.on_disk:
            # A stack of frames brings at least one new frame, as a rule.
            blobs = self.references - sum(
                stacking.depth - 1 for stacking in self.stackings.values()
            )
            arena_bytes = max(arena_bytes, capacity * blobs * DiskArena.entry_bytes)
        elif most and self.schema:
            promised = most if self.schema.variable else min(most, capacity * self.frame_bytes)
            arena_bytes = max(arena_bytes, promised)
        samples = sum(map(sample_bytes, self._patchers))
        fields = _FIELD_BYTES * max(len(self.columns) - _UNCHARGED_FIELDS, 0)
        return int(plain) + capacity * 4 * self.references + arena_bytes + samples + fields

    def to_rows(
        self, columns: Mapping[Path, Column], lead: Shape, arena: Arena
    ) -> tuple[FieldArrays, Blobs]:
        """Columns that fit the schema as rows along one axis, and the blobs that they refer to.

        The arena is only read, for its bases. The blobs stay valid whatever happens to it later.
        """
        count = math.prod(lead)
        packer = _Packer(may_borrow=bool(self.wide)) if self.indirect else None
        if packer:
            columns = {**columns, **self._pack_frames(columns, lead, packer, arena)}
        rows: FieldArrays = {}
        for path, column in columns.items():
            if packer and isinstance(column, Ragged):
                column = packer.cells(column)
            elif isinstance(column, Stacks):
                column = column.decode()
            assert isinstance(column, np.ndarray)
            if packer and path in self.wide:
                column = packer.rows(column, lead, fixed_bytes(self.wide[path]))
            rows[path] = (
                column if len(lead) == 1 else column.reshape(count, *self.columns[path].shape)
            )
        return rows, packer.finish() if packer else NO_BLOBS

    def _pack_frames(
        self, columns: Mapping[Path, Column], lead: Shape, packer: "_Packer", arena: Arena
    ) -> FieldArrays:
        coder = Coder()
        numbers: FieldArrays = {}
        for size, patcher in self._patchers.items():
            stacks = {
                path: _as_stacks(columns[path], stacking, lead, coder)
                for path, stacking in self.stackings.items()
                if stacking.frame_bytes == size and path in columns
            }
            numbers |= packer.frames(stacks, patcher, arena)
        return numbers

    def blob_numbers(self, rows: Mapping[Path, NDArrayAny], count: int) -> NDArrayAny:
        """All references of each of `count` rows, side by side."""
        parts = [
            rows[path].reshape(count, math.prod(self.columns[path].shape))
            for path in self.indirect
            if path in rows
        ]
        return np.concatenate([np.empty((count, 0), np.int32), *parts], axis=1)

    def variable_bytes(
        self, rows: Mapping[Path, NDArrayAny], blobs: Blobs, count: int
    ) -> NDArrayAny:
        """The bytes of each row's values in the `unshared` fields."""
        cells = {path: row for path, row in rows.items() if path not in self.stackings}
        return np.asarray(
            np.concatenate([[0], blobs.sizes])[self.blob_numbers(cells, count)].sum(axis=1)
        )

    def due_on_disk(self, rows: Mapping[Path, NDArrayAny], blobs: Blobs, arena: Arena) -> Mask:
        """Which of these blobs must still be written. Bases, which no row refers to, never are."""
        due = np.zeros(len(blobs.sizes) + 1, np.bool_)
        for path in self.indirect:
            if path in rows and path not in self.read_by_core:
                due[rows[path]] = True
        due = due[1:] & (blobs.sizes_in_memory() > _TINY_BYTES)
        return due & (arena.find(blobs.hashes) == 0) if self.stackings else due


def _as_stacks(column: Column, stacking: Stacking, lead: Shape, coder: Coder) -> Stacks:
    if isinstance(column, Stacks):
        if column.stacking == stacking:
            return column
        column = column.decode()
    assert isinstance(column, np.ndarray)
    return Stacks.of(stacking, lead, coder.code(column, stacking), {})


class _Packer:
    """Numbers the blobs of one request."""

    def __init__(self, *, may_borrow: bool) -> None:
        self._may_borrow = may_borrow
        self._parts = [NO_BLOBS]
        self._count = 0

    def _add(self, blobs: Blobs) -> None:
        self._parts.append(blobs._replace(bases=blobs.bases + self._count * (blobs.bases > 0)))
        self._count += len(blobs.sizes)

    def cells(self, column: Ragged) -> NDArrayAny:
        sizes = column.cell_bytes().reshape(-1)
        return self._unshared(sizes, column.values).reshape(column.lengths.shape)

    def rows(self, column: NDArrayAny, lead: Shape, width: int) -> NDArrayAny:
        return self._unshared(np.full(math.prod(lead), width), column).reshape(lead)

    def _unshared(self, sizes: Ints, values: NDArrayAny) -> NDArrayAny:
        numbers = np.arange(1, len(sizes) + 1, dtype=np.int32) + self._count
        data = values.ravel().view(np.uint8)
        self._add(Blobs(np.zeros((len(sizes), 2), np.int64), sizes, data, np.zeros_like(sizes)))
        return numbers

    def frames(self, columns: Mapping[Path, Stacks], patcher: Patcher, arena: Arena) -> FieldArrays:
        """Of the columns whose frames have one size."""
        numbers: dict[bytes, int] = {}
        distinct, rows = [], {}
        for path, column in columns.items():
            of_table = []
            for frame in column.table:
                if (name := frame[:HASH_BYTES]) not in numbers:
                    distinct.append(frame)
                    numbers[name] = self._count + len(distinct)
                of_table.append(numbers[name])
            rows[path] = np.array(of_table, np.int32)[column.index]
        if distinct:
            self._add(patcher.recode(distinct, arena))
        return rows

    def finish(self) -> Blobs:
        hashes, sizes, data, bases, _ = zip(*self._parts, strict=True)
        # One wide field is written to disk from the request's own memory.
        whole = data[1] if len(data) == 2 and self._may_borrow else np.concatenate(data)
        return Blobs(np.concatenate(hashes), np.concatenate(sizes), whole, np.concatenate(bases))
