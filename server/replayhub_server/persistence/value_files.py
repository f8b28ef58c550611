"""The append-only files that hold the values of a buffer with `storage="disk"`.

They are plain runs of bytes. Each value's place and checksum are in the snapshots and the journal.
"""

import contextlib
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.errors import StorageError, show_bytes
from replayhub.protocol.syncing import sync_descriptor, sync_path

from ..core.change import Blobs
from ..core.extents import OFFSET_BITS, Extents, UsesFiles
from ..core.kernels import Ints
from . import disk
from .records import DamagedError
from .scattered_reads import try_to_read

FOLDER = "values"
# So many files share a buffer's values, unless that makes them too small or too large.
_FILES, MIN_FILE_BYTES, _MAX_FILE_BYTES = 24, 4 << 20, 1 << 30
# Holds an address, twice. Every value below it has been synced.
_SYNCED_FILE = "synced"
_NAME = re.compile(r"(\d+)\.values", re.ASCII)
_OFFSET_MASK = (1 << OFFSET_BITS) - 1
# For reading, of all buffers together.
_OPEN_FILES = 256
# Some systems read or write less than 2 GiB at once.
_LONGEST_CALL = 1 << 30


class UnreadableValueError(StorageError):
    """`address` is the value's. With `whole_file`, others in its file are lost too."""

    address, whole_file = 0, False


class _OpenFile:
    """It is closed when no thread uses it any more."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path, self.descriptor = path, os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor)


def _path(folder: Path | str, number: int) -> Path:
    return Path(folder, f"{number:06}.values")


@functools.lru_cache(_OPEN_FILES)
def _for_reading(folder: str, number: int) -> _OpenFile:
    return _OpenFile(_path(folder, number), os.O_RDONLY)


def _checksums(data: memoryview, starts: Ints, sizes: NDArrayAny) -> Ints:
    spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    sums = np.array([checksum(data[start:stop]) for start, stop in spans], np.uint64)
    return sums.view(np.int64)


class ValueFiles:
    """Any thread may call it. All but `keep`, `sizes` and `in_use` wait for the disk."""

    def __init__(self, buffer_folder: Path, name: str) -> None:
        self.folder, self._name = buffer_folder / FOLDER, name
        # A file that has this many bytes takes no more.
        self.file_bytes = MIN_FILE_BYTES
        self.written = 0
        self._sizes: dict[int, int] = {}
        self.found_at_start: set[int] = set()
        self._last_number = 0
        # The number of the file that takes the next values, or 0 if they start one.
        self.current = 0
        # Those of an earlier run are not open.
        self._unsynced: dict[int, _OpenFile | None] = {}
        self._appending_to: _OpenFile | None = None
        self._synced_below = 0
        self._users: weakref.WeakSet[UsesFiles] = weakref.WeakSet()
        self._writing, self._syncing, self._listing = (threading.Lock() for _ in range(3))

    def open(self) -> None:
        """Find the files of an earlier run."""
        self._synced_below = 2**63 - 1
        with contextlib.suppress(FileNotFoundError):
            for path in self.folder.iterdir():
                if match := _NAME.fullmatch(path.name):
                    self._sizes[int(match[1])] = path.stat().st_size
            mark = (self.folder / _SYNCED_FILE).read_bytes()
            if len(mark) == 16 and mark[:8] == mark[8:]:
                self._synced_below = int.from_bytes(mark[:8], "little")
                self.skip_past([self._synced_below >> OFFSET_BITS])
        self.found_at_start = set(self._sizes)
        self.skip_past(self._sizes)
        first = self._synced_below >> OFFSET_BITS
        self._unsynced = {number: None for number in self._sizes if number >= first}

    def skip_past(self, numbers: Iterable[int]) -> None:
        """A file that is missing may be put back, so its number stays taken."""
        self._last_number = max([self._last_number, *numbers])

    def scale_to(self, live_bytes: int) -> None:
        self.file_bytes = min(max(live_bytes // _FILES, MIN_FILE_BYTES), _MAX_FILE_BYTES)

    def path(self, number: int) -> Path:
        return _path(self.folder, number)

    def sizes(self) -> dict[int, int]:
        return self._sizes.copy()

    def measure(self, number: int) -> None:
        """A file that was put back."""
        with self._writing:
            self._sizes[number] = self.path(number).stat().st_size

    def keep(self, user: UsesFiles) -> None:
        with self._listing:
            self._users.add(user)

    def in_use(self) -> set[int]:
        with self._listing:
            users = list(self._users)
        return set[int]().union(*(user.file_numbers() for user in users))

    def check_room(self, size: int, spare: int = 0) -> None:
        """Refuse to write `size` bytes unless `spare` more would stay free."""
        try:
            status = os.statvfs(self.folder if self._sizes else self.folder.parent)
        except OSError:  # The write reports that.
            return
        # Some file systems do not know their size.
        if status.f_blocks and (free := status.f_bavail * status.f_frsize) < size + spare:
            kept = f", and {show_bytes(spare)} must stay free for snapshots and compaction"
            raise StorageError(
                f"cannot write the values of buffer {self._name!r}: the disk is full "
                f"({self.folder}): it has {show_bytes(free)} left, the values take "
                f"{show_bytes(size)}{kept if spare else ''}"
            )

    def write(self, data: NDArrayAny, sizes: Ints) -> Extents:
        """Append these values to one file, all or none."""
        starts, view = sizes.cumsum() - sizes, data.data
        checksums = _checksums(view, starts, sizes)
        with self._writing:
            try:
                address = self._append(view)
            except OSError as error:
                error.filename = error.filename or self.path(self._last_number)
                doing = f"write the values of buffer {self._name!r}"
                raise disk.storage_error(doing, error) from error
            return Extents(starts + address, checksums, self)

    def _append(self, data: memoryview) -> int:
        if not self._takes_more():
            self._start_file()
        number, file, done = self.current, self._appending_to, 0
        assert file is not None
        offset = self._sizes[number]
        try:
            while done < len(data):
                done += os.pwrite(file.descriptor, data[done : done + _LONGEST_CALL], offset + done)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(file.descriptor, offset)
            raise
        with self._listing:
            self._sizes[number], self._unsynced[number] = offset + done, file
        self.written += done
        return number << OFFSET_BITS | offset

    def _takes_more(self) -> bool:
        """Not if somebody has moved, replaced or cut the file: new values would be lost too."""
        if self._appending_to is None or (size := self._sizes[self.current]) >= self.file_bytes:
            return False
        try:
            status = os.stat(self._appending_to.path)
        except FileNotFoundError:
            return False
        own = os.fstat(self._appending_to.descriptor)
        return os.path.samestat(status, own) and status.st_size >= size

    def _start_file(self) -> None:
        self.current, self._appending_to = 0, None
        if not (self.folder / _SYNCED_FILE).exists():
            self.folder.mkdir(exist_ok=True)
            mark = self._last_number + 1 << OFFSET_BITS
            disk.write_atomically(self.folder / _SYNCED_FILE, 2 * mark.to_bytes(8, "little"))
            sync_path(self.folder.parent)
        self._last_number = number = self._last_number + 1
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._appending_to = _OpenFile(self.path(number), flags)
        # In this order, so that the file is never taken for a finished one.
        self.current, self._sizes[number] = number, 0

    def finish_file(self) -> None:
        """Let later values start a new file."""
        with self._writing:
            self.current, self._appending_to = 0, None

    def read(self, extents: Extents, sizes: NDArrayAny, starts: Ints, out: NDArrayAny) -> None:
        """Fill `out` at these starts, which ascend, and check every value."""
        addresses, view, sizes = extents.addresses, out.data, sizes.astype(np.int64)
        assert 0 <= starts[0] <= starts[-1] + sizes[-1] <= len(out)
        # Neighbours, such as the steps of a window, take one read.
        apart = (addresses[1:] != (addresses + sizes)[:-1]) | (starts[1:] != (starts + sizes)[:-1])
        firsts = np.flatnonzero(np.append(True, apart))
        runs = addresses[firsts], np.add.reduceat(sizes, firsts), starts[firsts]
        # Each of a piece's files is open meanwhile.
        for first in range(0, len(firsts), _OPEN_FILES):
            piece = slice(first, first + _OPEN_FILES)
            self._read_runs(runs[0][piece], runs[1][piece], runs[2][piece], out)
        if len(wrong := np.flatnonzero(_checksums(view, starts, sizes) != extents.checksums)):
            address = int(addresses[wrong[0]])
            raise self._unreadable(address, f"is damaged at byte {address & _OFFSET_MASK:,}")

    def read_joined(self, extents: Extents, sizes: Ints) -> NDArrayAny:
        self.read(extents, sizes, sizes.cumsum() - sizes, out := np.empty(sizes.sum(), np.uint8))
        return out

    def _read_runs(self, addresses: Ints, sizes: Ints, starts: Ints, out: NDArrayAny) -> None:
        folder, address, files = str(self.folder), 0, []
        try:
            for address in addresses.tolist():
                files.append(_for_reading(folder, address >> OFFSET_BITS))
            descriptors = np.array([file.descriptor for file in files], np.int64)
            read = try_to_read(descriptors, addresses & _OFFSET_MASK, sizes, starts, out)
            for run in np.flatnonzero(read < sizes).tolist():
                rest = out[starts[run] + read[run] : starts[run] + sizes[run]].data
                address = int(addresses[run] + read[run])
                while rest:
                    part, offset = [rest[:_LONGEST_CALL]], address & _OFFSET_MASK
                    if not (count := os.preadv(files[run].descriptor, part, offset)):
                        raise self._unreadable(address, "is cut short", whole_file=True)
                    rest, address = rest[count:], address + count
        except FileNotFoundError:
            raise self._unreadable(address, "is missing", whole_file=True) from None
        except OSError as error:
            raise self._unreadable(address, f"cannot be read ({error.strerror})") from error

    def _unreadable(
        self, address: int, what: str, *, whole_file: bool = False
    ) -> UnreadableValueError:
        # Somebody may put a good copy in its place.
        _for_reading.cache_clear()
        path = self.path(address >> OFFSET_BITS)
        error = UnreadableValueError(
            f"cannot read the values of buffer {self._name!r}: {path} {what}"
        )
        error.address, error.whole_file = address, whole_file
        return error

    def check_unsynced(self, blobs: Blobs) -> None:
        """At start. A power cut can keep a journal's last records, and lose their values."""
        if blobs.extents is None:
            return
        addresses, checksums = blobs.extents.addresses, blobs.extents.checksums
        if (chosen := addresses >= max(self._synced_below, 1)).any():
            try:
                self.read_joined(Extents(addresses[chosen], checksums[chosen]), blobs.sizes[chosen])
            except UnreadableValueError as error:
                raise DamagedError(str(error)) from error

    def faults(self, wanted: Mapping[int, int]) -> list[str]:
        """A sentence for each of these files that does not have at least so many bytes."""
        found = []
        for number, size in sorted(wanted.items()):
            path = self.path(number)
            try:
                if path.stat().st_size < size:
                    found.append(f"{path} is cut short")
            except FileNotFoundError:
                found.append(f"{path} is missing")
        return found

    @property
    def needs_sync(self) -> bool:
        return bool(self._unsynced)

    def sync(self) -> None:
        """Force the values so far onto the disk."""
        with self._syncing:
            with self._listing:
                files, self._unsynced = self._unsynced, {}
                last = max(files, default=0)
                end = (last << OFFSET_BITS) + self._sizes.get(last, 0)
            if not files:
                return
            try:
                for number, file in files.items():
                    if file is None:
                        # Compaction may have removed it by now.
                        with contextlib.suppress(FileNotFoundError):
                            sync_path(self.path(number))
                    else:
                        sync_descriptor(file.descriptor)
                if (
                    last != self._synced_below >> OFFSET_BITS
                    or not self._synced_below & _OFFSET_MASK
                ):
                    sync_path(self.folder)
                mark = _OpenFile(self.folder / _SYNCED_FILE, os.O_WRONLY | os.O_CREAT)
                os.pwrite(mark.descriptor, 2 * end.to_bytes(8, "little"), 0)
            except OSError as error:
                # The next snapshot needs them synced too, unless their folder is gone.
                if not isinstance(error, FileNotFoundError):
                    with self._listing:
                        left = {number: files[number] for number in files if number in self._sizes}
                        self._unsynced = left | self._unsynced
                error.filename = error.filename or self.folder
                raise
            self._synced_below = end

    def sync_mark(self) -> None:
        """A start must not look for the values of a file that was removed."""
        self.sync()
        with contextlib.suppress(FileNotFoundError):
            sync_path(self.folder / _SYNCED_FILE)

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.path(number).unlink(missing_ok=True)
            with self._listing:
                self._unsynced.pop(number, None)
                del self._sizes[number]
        # A file keeps its space for as long as it is open.
        _for_reading.cache_clear()

    def close(self) -> None:
        self.finish_file()
        self._unsynced = {}
        _for_reading.cache_clear()
