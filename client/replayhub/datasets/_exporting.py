"""`save`: reads one instant of a buffer, and writes beside the target."""

import contextlib
import logging
import os
import pathlib
import secrets
import shutil
from collections.abc import Callable, Iterator

import numpy as np

from .._buffer import Buffer
from .._copying.instant import Instant, open_instant
from ..protocol.errors import (
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    StorageError,
    show,
)
from ..protocol.interrupts import unless_interrupt
from ..protocol.marks import ALONE, RESUME, START
from ..protocol.syncing import sync_path
from ._errors import prefixed, writing
from ._formats.registry import DatasetFormat, by_suffix, named, writer
from ._interrupts import keeping_interrupts, raise_dropped
from ._progress import progress
from ._steps import Chunk, Steps, Summary
from ._walking import Walker, chunk_of

log = logging.getLogger("replayhub")


@keeping_interrupts()
def save(buffer: Buffer, path: str | os.PathLike[str], *, format: str | None = None) -> Summary:
    """Write the items that a buffer holds now to a file.

    Items are written from oldest to newest, with each episode's steps kept together. The file is
    one instant of the buffer, whatever other clients store, update or remove during the export.
    `load` reads it back with the same fields, dtypes, values, episodes and groups, and a late field
    that an item lacks stays missing. The file does not hold ids, priorities, leases or the steps of
    `take_step`: to keep those, use `replayhub.Buffer.snapshot`.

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
        ConflictError: The buffer is empty, or it was cleared or restored or its server restarted
            during the export. Or `path` is something that must not be replaced, such as a folder of
            other files.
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
    doing = f"cannot export {buffer.name!r} to {show(os.fspath(path))}"
    with prefixed(doing), writing(), contextlib.ExitStack() as stack:
        given = pathlib.Path(path).expanduser()
        format = by_suffix(given) if format is None else format
        kind, write, target = named(format), writer(format), given.resolve()
        _check_target(target, kind)
        export = _Export(buffer, stack)
        # Not a TemporaryDirectory, which stays if an interrupt falls in its creation or removal.
        beside = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.partial")
        try:
            draft = beside / "new" / target.name
            beside.mkdir(0o700)
            draft.parent.mkdir()
            with progress("Writing", export.size) as advance:
                write(draft, export.steps(advance))
            raise_dropped()
            _check_target(target, kind)
            kind.register(draft, given)
            _put_in_place(draft, target)
            shutil.rmtree(beside)
        except BaseException:
            shutil.rmtree(beside, ignore_errors=True)
            raise
        return Summary(format=format, steps=export.size, episodes=export.episodes)


class _Export:
    """The items of one instant, as long as `stack` is open."""

    def __init__(self, buffer: Buffer, stack: contextlib.ExitStack) -> None:
        backend, self.episodes = buffer._backend, 0
        # Items form the same groups again only if they are stored in the same order.
        self._grouped = bool(backend.info().config.get("group_by"))
        self._source: Instant | Walker
        self._chunks: Iterator[Chunk]
        try:
            self._source = stack.enter_context(open_instant(backend, by_episode=not self._grouped))
            self._chunks = (
                chunk_of(rows.items, rows.missing, rows.entries["marks"])
                for rows in self._source.rows()
            )
        except unless_interrupt(InvalidRequestError, StorageError, MemoryLimitError) as error:
            # An export may be the only way left to save a buffer from a server whose disk is full.
            self._source = Walker(backend)
            self._chunks = self._source.chunks(by_episode=not self._grouped)
            log.warning(
                "the export of %r is one instant only if nothing updates its items meanwhile: %s",
                *(buffer.name, error),
            )
        self.size = self._source.size
        if not self.size:
            raise ConflictError("it holds no items")

    def steps(self, advance: Callable[[int], None]) -> Steps:
        schema, config = self._source.schema, self._source.config
        assert schema is not None
        kept = ("roles", "frames", *(("group_by", "group_size") if self._grouped else ()))
        options = {name: config[name] for name in kept if config[name]}
        return Steps(schema.fields, self.size, lambda: self._counted(advance), options)

    def _counted(self, advance: Callable[[int], None]) -> Iterator[Chunk]:
        for columns, marks in self._chunks:
            chunk = Chunk(columns, np.full(len(marks), ALONE) if self._grouped else marks)
            self.episodes += int(np.count_nonzero(chunk.marks & (START | RESUME)))
            yield chunk
            advance(len(marks))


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
