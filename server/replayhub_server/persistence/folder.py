"""One buffer's folder: the names of its files, and which of them are kept."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, unquote

from replayhub.protocol.errors import StorageError
from replayhub.protocol.messages import SnapshotEntry
from replayhub.protocol.snapshot_names import set_name
from replayhub.protocol.syncing import sync_path

from ..core.idempotency import SavedIdempotencyLog
from . import disk, journal, meta, snapshots
from .records import DamagedError, NewerFormatError, RecordFormat
from .value_files import ValueFiles

MANUAL, RESTORE, KEPT = "manual", "restore", "kept"
ASIDE = ".damaged"
META_FILE = "buffer.json"
# Among the files of values. It says that the folder should have a snapshot.
_SAVED_FILE = "saved"
_STAMP = "%Y%m%dT%H%M%S%z"
_SNAPSHOT = re.compile(
    r"(\d+)-(\d{8}T\d{6}Z)-([a-z]+)(?:-[0-9a-f]{8})?(?:=([\w.~%-]+))?\.snapshot", re.ASCII
)
_SEGMENT = re.compile(r"(\d+)\.journal", re.ASCII)


@dataclass(frozen=True)
class SnapshotFile:
    number: int
    path: Path
    entry: SnapshotEntry

    def answers_to(self, name: str) -> bool:
        return name in (self.entry.name, self.path.stem, set_name(self.path.stem))


def replaced(saved: list[SnapshotFile]) -> list[SnapshotFile]:
    """Those whose name a later one has. A shard's are its client's to delete, set by set."""
    last = {snapshot.entry.name: snapshot for snapshot in saved}
    return [s for s in saved if last[s.entry.name] is not s and not set_name(s.path.stem)]


class BufferFolder:
    """Snapshots and journal segments share one count: segment n goes on from snapshot n."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name.rpartition("-")[0]
        self._last_number = 0
        self.values = ValueFiles(path, self.name)
        # By snapshot, the files of values that it needs.
        self._needed: dict[str, set[int]] = {}
        # The snapshots that are too damaged to tell that.
        self.unreadable: list[str] = []

    def open(self) -> None:
        self.values.open()
        for file in self.path.iterdir():
            if file.name.endswith(disk.PARTIAL):
                disk.discard(file)
            elif number := re.match(r"\d+", file.name, re.ASCII):
                self._last_number = max(self._last_number, int(number[0]))

    def read_meta(self) -> meta.BufferMeta:
        return meta.decode((self.path / META_FILE).read_bytes())

    def write_meta(self, content: meta.BufferMeta) -> None:
        disk.write_atomically(self.path / META_FILE, meta.encode(content))

    def next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def snapshot_path(self, number: int, reason: str, name: str | None = None) -> Path:
        """`name` is a user's text, so only its letters, digits and `_.-~` stay as they are."""
        stem = f"{number:06}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{reason}"
        named = "" if name is None else f"={quote(name, safe='')}"
        return self.path / f"{stem}{named}.snapshot"

    def segment_path(self, number: int) -> Path:
        return self.path / f"{number:06}.journal"

    def create_segment(self, number: int) -> None:
        """Ahead of its first record, which will report it if that is impossible."""
        with contextlib.suppress(OSError):
            self.segment_path(number).touch()

    def snapshots(self) -> list[SnapshotFile]:
        """Oldest first."""
        found = []
        for path, match in self._matching(_SNAPSHOT):
            # Retention may have removed it since the listing.
            with contextlib.suppress(FileNotFoundError, ValueError):
                created = datetime.strptime(match[2], _STAMP).timestamp()
                entry = SnapshotEntry(path.stem, match[3], created, path.stat().st_size)
                if match[4]:
                    entry.name, entry.file = unquote(match[4]), path.stem
                found.append(SnapshotFile(int(match[1]), path, entry))
        return sorted(found, key=lambda snapshot: snapshot.number)

    def saved_value_files(self) -> tuple[int, set[int]]:
        """The newest snapshot's number, and the files of values that any snapshot needs.

        A damaged file does not say which it needs, and a good copy of it may yet be put back.
        """
        saved, needed, unreadable = self.snapshots(), {}, []
        for snapshot in saved:
            if (numbers := self._needed.get(name := snapshot.path.name)) is None:
                try:
                    with snapshot.path.open("rb") as file:
                        numbers = snapshots.value_files(file)
                except FileNotFoundError:
                    continue
                except DamagedError:
                    unreadable.append(name)
                    continue
                except NewerFormatError as error:
                    raise StorageError(f"cannot read {snapshot.path}: {error}") from None
            needed[name] = numbers
        self._needed, self.unreadable = needed, unreadable
        in_doubt = self.values.found_at_start if unreadable or self.kept_aside() else set()
        return saved[-1].number if saved else 0, in_doubt.union(*needed.values())

    def had_snapshot(self) -> bool:
        """Known only of a buffer with files of values, which would be removed without one."""
        return (self.values.folder / _SAVED_FILE).exists()

    def saved_bytes(self) -> int:
        """Of its snapshots, journals and so on, without the files of values."""
        sizes = {}
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    sizes[status.st_ino or path] = status.st_size
        return sum(sizes.values())

    def has(self, snapshot: SnapshotEntry) -> bool:
        return os.path.exists(self.path / f"{snapshot.file or snapshot.name}.snapshot")

    def segments(self) -> list[tuple[int, Path]]:
        return sorted((int(match[1]), path) for path, match in self._matching(_SEGMENT))

    def kept_aside(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir() if path.suffix == ASIDE)

    def keep_aside(self, path: Path, good_bytes: int = 0) -> None:
        """Move a damaged file out of use. Its first `good_bytes` stay in use too."""
        aside = path.with_name(path.name + ASIDE)
        if good_bytes:
            shutil.copyfile(path, aside)
            sync_path(aside)
            os.truncate(path, good_bytes)
        else:
            path.replace(aside)

    def promote(self, source: SnapshotFile, idempotency_log: SavedIdempotencyLog) -> None:
        """Make `source` the newest snapshot, so that a restart does not undo a restore."""
        number = self.next_number()
        target = self.snapshot_path(number, RESTORE)
        try:
            # The segment means nothing until its snapshot exists, so the rename decides.
            journal.write_restored(self.segment_path(number), idempotency_log)
            _duplicate(source.path, disk.partial(target))
            disk.partial(target).replace(target)
            sync_path(self.path)
        except OSError:
            for path in (target, disk.partial(target), self.segment_path(number)):
                disk.discard(path)
            raise

    def delete(self, doomed: list[SnapshotFile], *, keep_newest: bool) -> None:
        """Oldest first, so that a crash brings no replaced snapshot back.

        With `keep_newest`, the one that a start would load becomes an automatic snapshot instead.
        """
        newest = (saved := self.snapshots())[-1].number
        if len(doomed) == len(saved) and not keep_newest:
            disk.discard(self.values.folder / _SAVED_FILE)
        for snapshot in doomed:
            if snapshot.number == newest and keep_newest:
                number, stamp, _ = snapshot.path.name.split("-", 2)
                snapshot.path.replace(self.path / f"{number}-{stamp}-{KEPT}.snapshot")
                continue
            if snapshot.number == newest:
                for _, path in reversed(self.segments()):
                    _discard_if_ours(path, journal.FORMAT)
            snapshot.path.unlink(missing_ok=True)
        sync_path(self.path)

    def prune(self, keep: int) -> SnapshotEntry:
        """Drop the segments that the newest snapshot covers, and old automatic snapshots."""
        saved = self.snapshots()
        with contextlib.suppress(OSError):
            (self.values.folder / _SAVED_FILE).touch()
        for snapshot in replaced(saved):
            _discard_if_ours(snapshot.path, snapshots.FORMAT)
        # A restored snapshot is a link to its source, so the two are one copy.
        copies: set[int] = set()
        for snapshot in reversed(saved):
            # Its owner may remove such a file at any moment.
            if (reason := snapshot.entry.reason) == MANUAL:
                continue
            copy = snapshot.path.stat().st_ino or snapshot.number
            if (reason == RESTORE) if copy in copies else len(copies) >= keep:
                _discard_if_ours(snapshot.path, snapshots.FORMAT)
            else:
                copies.add(copy)
        for number, path in self.segments():
            if number < saved[-1].number:
                _discard_if_ours(path, journal.FORMAT)
        return saved[-1].entry

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, re.Match[str]]]:
        for path in self.path.iterdir():
            if match := pattern.fullmatch(path.name):
                yield path, match


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)
        sync_path(target)


def _discard_if_ours(path: Path, file_format: RecordFormat) -> None:
    try:
        with path.open("rb") as file, contextlib.suppress(DamagedError):
            file_format.check_head(file)
    except (NewerFormatError, OSError):
        return
    disk.discard(path)
