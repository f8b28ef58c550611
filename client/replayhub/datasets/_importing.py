"""`load`: reads a file once to check it, and again to store it."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._buffer import Buffer
from .._results import BufferInfo, info_of
from ..protocol.data.fields import is_variable
from ..protocol.data.ragged import Ragged
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path
from ..protocol.data.values import Value
from ..protocol.errors import ConflictError, InvalidRequestError, SchemaError, counted, show
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import check_item_size
from ..protocol.marks import OPENS, RESUME, START
from ._columns import ragged_from
from ._errors import prefixed, reading
from ._formats.registry import by_content, read
from ._interrupts import keeping_interrupts, raise_dropped
from ._names import FLAGS, REWARD, TRUNCATED, Choice, Fields, is_number
from ._progress import progress
from ._rollouts import (
    OpenGroups,
    check_no_open_groups,
    missing_rows,
    warn_of_drops,
    warn_of_other_groups,
    without_values,
)
from ._steps import Chunk, Steps, Summary
from ._storing import ChunkStorer

log = logging.getLogger("replayhub")

# These fit as (N,) or (N, 1). d3rlpy, for one, gives discrete actions the second axis.
_ONE_NUMBER = (("action",), REWARD, *FLAGS)


@keeping_interrupts()
def load(
    path: str | os.PathLike[str],
    buffer: Buffer | None,
    *,
    format: str | None = None,
    fields: Fields | None = None,
    append: bool = False,
    evict: bool = False,
    episodes: Iterable[int] | str | None = None,
    resize: tuple[int, int] | None = None,
    alignment: str | None = None,
    dry_run: bool = False,
) -> Summary:
    """Store a file's steps in a buffer, with their episodes. It stores all of them or none.

    The file is read twice: once to check every value, and once to store it. If storing fails, the
    steps stored so far are deleted again, unless the server can no longer be reached.

    Columns with well-known names, such as `observations` and `terminals`, become the fields `obs`,
    `action`, `reward`, `next_obs`, `terminated` and `truncated`. Other columns keep their names.
    The layouts of Dreamer, RLDS, Tianshou, robomimic and others are recognised.
    Scalars, and everything under `metadata/`, are skipped. The file may leave out the buffer's late
    fields.

    In a "flat" or "npz" file, the end flags divide the rows into episodes. If such a file has end
    flags but no next observations, each row's `next_obs` is the following row's `obs`. The last
    row of an episode then gets its own `obs` if it terminated, and is dropped otherwise.

    Args:
        path: The file to read. For a Minari data set, give its folder or a file inside it. A
            folder of .npz or HDF5 files gives one episode for each file, or for each of their
            numbered groups.
        buffer: The buffer that receives the steps. If it has no schema yet, it gets the file's.
            With `dry_run`, it may be `None`.
        format: "flat", "npz", "episodes", "minari", "lerobot" or "zarr". By default the format is
            detected from the file's content, not from its name.
        fields: The columns to import. Defaults to all of them. Give a list of names, as the file
            spells them or as the import would. To rename columns too, give a dict from each new
            name to the column's name.
        append: Whether to allow a buffer that already holds items. Defaults to `False`.
        evict: Whether the import may evict items when the steps do not fit the buffer's `capacity`
            or `max_bytes`. Defaults to `False`. Evicted items are not restored if the import fails.
            A buffer with `eviction="block"` must have room even with this option.
        episodes: The episodes to import: a list of the file's own numbers for them, or the name of
            one of its splits, such as "train". Defaults to all of them.
        resize: The `(height, width)` to which images are scaled as they are read. By default they
            keep their size.
        alignment: "leaving" if a row's action and reward follow its observation, "arriving" if
            they led to it, or "stored" to keep every row as it is. By default the file's layout
            decides, and an import that shifts rows logs a warning.
        dry_run: Whether to read and check the file, but store nothing. The buffer's schema is
            checked, but not its room. Defaults to `False`.

    Returns:
        A `Summary` with the format, layout and alignment, the numbers of steps and episodes that
        were stored, and what was skipped.

    Raises:
        StorageError: The file is missing, unreadable or damaged.
        ConflictError: The buffer already holds items and `append` is False, it has open groups, or
            it has too little room.
        SchemaError: The columns differ in length, or one does not fit the buffer's schema.
        InvalidRequestError: An argument is wrong, or the file's content is. For example, the file
            holds no steps, or its layout is ambiguous.
        ServerUnavailableError: The server could not be reached within the client's timeout. If
            storing had begun, the message says how many steps may remain in the buffer.
        ModuleNotFoundError: The format needs a library that is not installed.
    """
    if not isinstance(buffer, Buffer) and not (dry_run and buffer is None):
        raise InvalidRequestError(
            f"load(path, buffer) got {show(buffer)} as its buffer: get one from create_buffer()"
        )
    name, info = ("", None) if buffer is None else (buffer.name, buffer.info())
    options: dict[str, Any] = {"episodes": episodes, "resize": resize, "alignment": alignment}
    with opened(path, name, info, format=format, fields=fields, **options) as file:
        if dry_run or buffer is None or info is None:
            return file.check()
        _check_empty(info, append=append)
        summary = file.check()
        file.store(buffer, append=append, evict=evict)
        return summary


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str],
    buffer: str,
    info: BufferInfo | None,
    *,
    format: str | None,
    fields: Fields | None,
    episodes: Iterable[int] | str | None,
    resize: tuple[int, int] | None,
    alignment: str | None,
) -> Iterator["Import"]:
    """`info` is None if the buffer is yet to be created."""
    failure = f"cannot import {show(os.fspath(path))}"
    with keeping_interrupts(), prefixed(failure), contextlib.ExitStack() as stack:
        keys, roles = (info.schema or (), info.config["roles"] or {}) if info else ((), {})
        choice = Choice.of(fields, keys, roles).with_options(episodes, resize, alignment)
        place = pathlib.Path(path).expanduser()
        with reading("it"):
            format = by_content(place, format)
            steps = stack.enter_context(read(place, format, choice))
        if not steps.rows:
            raise InvalidRequestError("it holds no steps")
        if info and (exported := (steps.options or {}).get("roles")) and exported != roles:
            log.warning(
                "the file is from a buffer with roles=%s, but buffer %r has roles=%s",
                *(show(exported), buffer, show(info.config["roles"])),
            )
        if info:
            warn_of_other_groups(steps.options or {}, info.config, buffer)
        yield Import(steps, format, buffer, info)


class Import:
    """An open file on its way into one buffer."""

    def __init__(self, steps: Steps, format: str, buffer: str, info: BufferInfo | None) -> None:
        self._steps, self._format, self._buffer = steps, format, buffer
        schema = info.schema if info else None
        self._schema = Schema(steps.fields) if schema is None else Schema.from_tree(schema)
        self._options = steps.options or {}
        self._count = self._bytes = self._longest = 0
        self._groups = OpenGroups(self._schema, info.config if info else self.buffer_options())

    def buffer_options(self) -> dict[str, Any]:
        """For a new buffer: the schema, and what an exported one had for the fields taken."""

        def taken(name: Any) -> bool:
            try:
                return bool(self._schema.select([name if isinstance(name, str) else tuple(name)]))
            except unless_interrupt(SchemaError):
                return False

        roles = dict(self._options.get("roles") or {})
        after = roles.pop("next", None)
        roles = {role: name for role, name in roles.items() if name and taken(name)}
        if after is not None:
            roles["next"] = list(filter(taken, [after] if isinstance(after, str) else after))
        frames = {k: axis for k, axis in (self._options.get("frames") or {}).items() if taken(k)}
        options = {"schema": self._schema.tree(), "roles": roles or None, "frames": frames or None}
        if (key := self._options.get("group_by")) and taken(key):
            options |= {"group_by": key, "group_size": self._options.get("group_size")}
        return options

    def check(self) -> Summary:
        """Read every value, and fit it to its field."""
        count = episodes = size = opened_at = 0
        with progress("Checking", self._steps.rows) as advance:
            for chunk in self._chunks(decode=False):
                size += sum(map(_stored_bytes, self._values(chunk).values()))
                heads = np.append(opened_at, count + np.flatnonzero(chunk.marks & OPENS))
                count, opened_at = count + len(chunk.marks), int(heads[-1])
                self._longest = max(self._longest, int(np.diff(heads, append=count).max()))
                episodes += int(np.count_nonzero(chunk.marks & (START | RESUME)))
                self._groups.note(chunk)
                advance(len(chunk.marks))
        if not count:
            raise InvalidRequestError("no row of it has a next observation, so none would arrive")
        self._count, self._bytes, dropped = count, size, self._steps.rows - count
        if dropped:
            log.warning(
                "the import drops %d of the file's %d rows: it has no next observations, so the "
                "last row of an episode that did not terminate is no transition",
                *(dropped, self._steps.rows),
            )
        for warning in self._steps.warnings:
            log.warning("%s", warning)
        return Summary(
            format=self._format,
            steps=count,
            episodes=episodes,
            dropped=dropped,
            skipped=list(self._steps.skipped),
            reasons=self._steps.skipped,
            layout=self._steps.layout or "plain",
            alignment=self._steps.alignment,
            nbytes=size,
        )

    def _chunks(self, *, decode: bool = True) -> Iterator[Chunk]:
        chunks = self._steps.chunks if decode else self._steps.undecoded or self._steps.chunks
        with reading("it"):
            for chunk in chunks():
                raise_dropped()
                yield chunk
        raise_dropped()

    def _values(self, chunk: Chunk) -> dict[Path, Value]:
        wanted, count = self._schema.fields, len(chunk.marks)
        values, missing = {}, missing_rows(chunk)
        for path, field in self._steps.fields.items():
            column = chunk.columns[path]
            if path in missing:
                column = without_values(column, missing[path], path, self._schema, self._buffer)
            if path in _ONE_NUMBER and is_number(field) and is_number(wanted.get(path)):
                column = column.reshape(count, *wanted[path].shape)
            values[path] = Value(
                ragged_from(column, field) if is_variable(field) else column, "array"
            )
        if TRUNCATED not in values and self._lacks_time_outs():
            values[TRUNCATED] = Value(np.zeros((count, *wanted[TRUNCATED].shape), bool), "array")
        try:
            fitted = self._schema.conform(values, (count,), self._buffer)
        except unless_interrupt(SchemaError) as error:
            if values.keys() <= wanted.keys():
                raise
            raise SchemaError(f"{error}; fields= (--field) picks and renames columns") from None
        return {path: Value(column, "array") for path, column in fitted.items()}

    def _lacks_time_outs(self) -> bool:
        has_flags = any(flag in self._steps.fields for flag in FLAGS)
        wanted = is_number(self._schema.fields.get(TRUNCATED))
        return has_flags and wanted and TRUNCATED not in self._schema.late

    def capacity_for(self, shards: int) -> int:
        """An episode stays on one shard, so each may be left with too little room for one."""
        return max(self._count + (shards > 1) * shards * (self._longest - 1), shards)

    def new_capacity(self, shards: int) -> int:
        """For a new buffer, whose open groups must have room for their other members."""
        return self.capacity_for(shards) + self._groups.reserved

    def store(self, buffer: Buffer, *, append: bool = False, evict: bool = False) -> None:
        """After `check`, which may have taken minutes, so the buffer is looked at afresh."""
        state = buffer._backend.usable_info()
        info = info_of(state)
        _check_empty(info, append=append)
        check_no_open_groups(state)
        evict = self._check_room(info, evict=evict, blocks=state.traits().blocks)
        needed = self.capacity_for(len(buffer._backend.context.urls))
        if not evict and needed > max(self._count, info.capacity - info.size) and self._longest > 1:
            raise ConflictError(
                f"its episodes of up to {counted(self._longest, 'step')} need room for "
                f"{needed:,} to be sure to fit the shards of buffer {info.name!r}, which has "
                f"room for {info.capacity - info.size:,}: use a larger buffer, or evict=True "
                "(--evict)"
            )
        may_evict = evict and (needed > info.capacity - info.size or info.config["max_bytes"])
        if may_evict and info.size and self._steps.undecoded:
            # What is evicted cannot be restored, so a damaged frame must show before that.
            with progress("Decoding", self._count) as advance:
                for chunk in self._chunks():
                    advance(len(chunk.marks))
        # The stores alone could not tell a buffer without a schema which fields are late or JSON.
        if state.schema is None and (self._schema.late or self._schema.json):
            buffer._backend.propose_schema(self._schema)
        buffer._backend.expect_episodes(self._longest)
        with progress("Storing", self._count) as advance:

            def tallied() -> Iterator[Chunk]:
                for chunk in self._chunks():
                    yield chunk
                    advance(len(chunk.marks))

            ChunkStorer(buffer, info, self._values, evict=evict).run(tallied())
        if state.rollouts is not None:
            warn_of_drops(state, buffer._backend.info())

    def _check_room(self, info: BufferInfo, *, evict: bool, blocks: bool) -> bool:
        """Returns whether the import may evict."""
        most = info.config["max_bytes"]
        check_item_size(self._schema.fixed_bytes, most, info.name)
        if evict and not blocks:
            return True
        advice = "use a larger buffer" + ("" if blocks else ", or evict=True (--evict)")
        reserved = self._groups.reserved if blocks else 0
        if self._count + reserved > (room := info.capacity - info.size):
            more = (
                f", and its open groups reserve {counted(reserved, 'more slot')}"
                if reserved
                else ""
            )
            raise ConflictError(
                f"it holds {counted(self._count, 'step')}{more}, but buffer {info.name!r} "
                f"has room for {room:,}: {advice}"
            )
        if most and not info.config["frames"] and self._bytes > (room := most - info.stored_bytes):
            raise ConflictError(
                f"its steps take {self._bytes:,} bytes, but max_bytes leaves buffer {info.name!r} "
                f"room for {room:,}: {advice}"
            )
        return False


def _stored_bytes(value: Value) -> int:
    column = value.column
    return np.asarray(column.values if isinstance(column, Ragged) else column).nbytes


def _check_empty(info: BufferInfo, *, append: bool) -> None:
    if info.size and not append:
        raise ConflictError(
            f"buffer {info.name!r} already holds {counted(info.size, 'item')}: "
            "clear it, or add to them with append=True (--append)"
        )
