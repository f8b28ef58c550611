"""`save`: reads a buffer in pages, and writes beside the target."""

import os
import pathlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from .._buffer import Buffer
from ..protocol import commands, messages
from ..protocol.data.arrays import pack, unpack_owned
from ..protocol.data.fields import Field
from ..protocol.data.leaves import unpack_reply
from ..protocol.data.ragged import Ragged
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path
from ..protocol.errors import ConflictError, InvalidRequestError, show
from ..protocol.marks import ALONE, RESUME, START, Marks
from ..protocol.syncing import sync_path
from ._columns import ChunkSizer, cells_of, missing_key
from ._errors import prefixed, writing
from ._formats.registry import DatasetFormat, by_suffix, named, writer
from ._interrupts import keeping_interrupts, raise_dropped
from ._progress import progress
from ._steps import Chunk, Steps, Summary


@keeping_interrupts()
def save(buffer: Buffer, path: str | os.PathLike[str], *, format: str | None = None) -> Summary:
    """Write the items that a buffer holds now to a file.

    Items are written from oldest to newest, with each episode's steps kept together. Items that
    are added during the export are left out. `load` reads the file back with the same fields,
    dtypes, values, episodes and groups, and a late field that an item lacks stays missing. The file
    does not hold ids, priorities, leases or the steps of `take_step`: to keep those, use
    `replayhub.Buffer.snapshot`.

    Args:
        buffer: The buffer to export. Its items stay in it.
        path: The file to write, or the folder for "minari". An existing one is replaced without
            asking, but only once the new one is complete. A Minari set that lies in Minari's own
            folder gets the id that its place gives, such as `me/pix-v0`.
        format: "flat", "npz", "episodes" or "minari". Defaults to "npz" for a name that ends in
            `.npz`, and "flat" for `.h5` and `.hdf5`. With "episodes" and "minari", every item must
            belong to an episode, and the buffer must have no `group_by`. "minari" also needs the
            fields `obs`, `action`, `reward` and `next_obs`, and every late field filled. Within an
            episode, each `next_obs` must then equal the next step's `obs`.

    Returns:
        A `Summary` with the format, and the numbers of steps and episodes that were written.

    Raises:
        ConflictError: The buffer is empty, or items were evicted, consumed or deleted during the
            export. Or `path` is something that must not be replaced, such as a folder of other
            files.
        StorageError: The file could not be written, for example because the disk is full.
        InvalidRequestError: The format is unknown or does not follow from the name, the format
            cannot hold the buffer's items, or the folder that `path` lies in does not exist.
        ServerUnavailableError: The server could not be reached within the client's timeout.
        ModuleNotFoundError: The format needs a library that is not installed.
    """
    if not isinstance(buffer, Buffer):
        raise InvalidRequestError(
            f"save(buffer, path) got {show(buffer)} as its buffer: get one from Client.buffer()"
        )
    with prefixed(f"cannot export {buffer.name!r} to {show(os.fspath(path))}"), writing():
        given = pathlib.Path(path).expanduser()
        format = by_suffix(given) if format is None else format
        kind, write, target = named(format), writer(format), given.resolve()
        _check_target(target, kind)
        pages = _PageReader(buffer)
        # Not a TemporaryDirectory, which stays if an interrupt falls in its creation or removal.
        beside = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.partial")
        try:
            draft = beside / "new" / target.name
            beside.mkdir(0o700)
            draft.parent.mkdir()
            with progress("Writing", pages.size) as advance:
                write(draft, pages.steps(advance))
            raise_dropped()
            _check_target(target, kind)
            kind.register(draft, given)
            _put_in_place(draft, target)
            shutil.rmtree(beside)
        except BaseException:
            shutil.rmtree(beside, ignore_errors=True)
            raise
        return Summary(format=format, steps=pages.size, episodes=pages.episodes)


class _PageReader:
    """The items that were there at the start. Those that arrive later are left out."""

    def __init__(self, buffer: Buffer) -> None:
        self._backend = buffer._backend
        self._first = self._backend.call(commands.WALK, messages.Walk())
        self._info = buffer.info()
        self.size, self.episodes = self._first.size, 0
        if not self.size:
            raise ConflictError("it holds no items")

    def steps(self, advance: Callable[[int], None]) -> Steps:
        fields, config = Schema.from_tree(self._info.schema).fields, self._info.config
        kept = ("roles", "frames", *(("group_by", "group_size") if config.get("group_by") else ()))
        options = {name: config[name] for name in kept if config[name]}
        return Steps(fields, self.size, lambda: self._chunks(fields, advance), options)

    def _chunks(
        self, fields: Mapping[Path, Field], advance: Callable[[int], None]
    ) -> Iterator[Chunk]:
        sizer, late = ChunkSizer(fields), [path for path, field in fields.items() if field.late]
        for ids, marks in self._by_age() if self._info.config.get("group_by") else self._pages():
            self.episodes += int(np.count_nonzero(marks & (START | RESUME)))
            while count := min(sizer.rows, len(ids)):
                chunk = Chunk(self._get(ids[:count], late), marks[:count])
                ids, marks = ids[count:], marks[count:]
                sizer.note(count, chunk.columns)
                yield chunk
                advance(count)

    def _by_age(self) -> Iterator[tuple[np.ndarray, Marks]]:
        """Items form the same groups again only if they are stored in the same order."""
        ids = np.sort(np.concatenate([ids for ids, _ in self._pages()]))
        yield ids, np.full(len(ids), ALONE)

    def _pages(self) -> Iterator[tuple[np.ndarray, Marks]]:
        page, left = self._first, self.size
        request = messages.Walk(newest=page.newest)
        while True:
            ids, marks = unpack_owned(page.ids), unpack_owned(page.marks)
            if page.size != self.size or not len(ids):
                raise _lost_items()
            left, request.last = left - len(ids), int(ids[-1])
            yield ids, marks
            if not left:
                return
            page = self._backend.call(commands.WALK, request)

    def _get(self, ids: np.ndarray, late: list[Path]) -> dict[Path, np.ndarray]:
        request = messages.Get(pack(ids), coded_frames=self._backend.frame_coding())
        rows = self._backend.call(commands.GET, request)
        if rows.stale:
            raise _lost_items()
        missing = unpack_reply(rows.missing or ())
        columns = unpack_reply(rows.items) | {missing_key(path): missing[path] for path in late}
        return {path: cells_of(c) if isinstance(c, Ragged) else c for path, c in columns.items()}


def _lost_items() -> ConflictError:
    return ConflictError(
        "items were evicted, consumed or deleted meanwhile, so nothing was written: "
        "pause whatever removes them, or take a snapshot() instead"
    )


def _check_target(target: pathlib.Path, kind: DatasetFormat) -> None:
    if not target.parent.is_dir():
        raise InvalidRequestError(f"there is no folder {show(str(target.parent))}")
    if not target.exists():
        return
    if not (target.is_dir() if kind.contents else target.is_file()):
        wanted = "a folder" if kind.contents else "a file"
        raise ConflictError(f"it exists, and is not {wanted}: choose another name")
    for entry in target.rglob("*") if kind.contents else ():
        if (name := entry.relative_to(target).as_posix()) not in kind.contents:
            raise ConflictError(
                f"that folder holds {show(name)}, which would be lost: choose another name"
            )


def _put_in_place(draft: pathlib.Path, target: pathlib.Path) -> None:
    for written in (*draft.rglob("*"), draft) if draft.is_dir() else (draft,):
        sync_path(written)
    if draft.is_dir() and target.exists():
        # A folder cannot be renamed over another that holds files.
        old = draft.parent.with_name("old")
        try:
            target.rename(old)
            draft.rename(target)
        finally:
            if not target.exists():
                old.rename(target)
    else:
        draft.replace(target)
    sync_path(target.parent)
