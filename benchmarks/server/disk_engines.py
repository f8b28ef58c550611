"""Our append-only files against LMDB and SQLite, as places for images. No server is involved."""

import contextlib
import functools
import itertools
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import lmdb
import numpy as np

from machinery import images
from machinery.common import alternate, compare, report
from machinery.images import BATCH, IMAGE_BYTES
from replayhub_server.core.extents import OFFSET_BITS, Extents
from replayhub_server.persistence.value_files import ValueFiles

ITEMS, STORES, BATCHES, THREADS, ROUNDS = 320 * BATCH, 64, 24, 3, 5
SIZES = np.full(BATCH, IMAGE_BYTES)


class Engine(Protocol):
    """Holds the last `ITEMS` images, under consecutive numbers."""

    def store(self, first: int, batch: Any) -> None: ...

    def read(self, numbers: list[int]) -> Any: ...

    def unmap(self) -> None: ...


class Files:
    """It is the only one that computes and checks a checksum for each image."""

    def __init__(self, folder: Path) -> None:
        self._files, self._places = ValueFiles(folder, "b"), np.zeros((2, ITEMS), np.int64)
        self._files.scale_to(ITEMS * IMAGE_BYTES)

    def store(self, first: int, batch: Any) -> None:
        new, slot = self._files.write(batch.ravel(), SIZES), first % ITEMS
        self._places[:, slot : slot + BATCH] = new.addresses, new.checksums
        oldest = self._places[0].min() >> OFFSET_BITS
        if dead := [number for number in self._files.sizes() if number < oldest]:
            self._files.remove(dead)

    def read(self, numbers: list[int]) -> Any:
        return self._files.read_joined(Extents(*self._places[:, np.mod(numbers, ITEMS)]), SIZES)

    def unmap(self) -> None:
        pass


class Lmdb:
    def __init__(self, folder: Path, *, readahead: bool = True) -> None:
        options = {"sync": False, "meminit": False, "readahead": readahead}
        self._open = lambda: lmdb.open(str(folder), 1 << 36, **options)
        self._env = self._open()

    def store(self, first: int, batch: Any) -> None:
        with self._env.begin(write=True) as transaction:
            for number, image in enumerate(batch, first):
                transaction.put(number.to_bytes(8), image.data, append=True)
                if number >= ITEMS:
                    transaction.delete((number - ITEMS).to_bytes(8))

    def read(self, numbers: list[int]) -> Any:
        with self._env.begin(buffers=True) as transaction:
            values = [transaction.get(number.to_bytes(8)) for number in numbers]
            # NumPy lets other threads run while it waits for the pages.
            return np.concatenate([np.frombuffer(value, np.uint8) for value in values])

    def unmap(self) -> None:
        self._env.close()
        self._env = self._open()


class Sqlite:
    def __init__(self, folder: Path) -> None:
        self._path, self._database = folder / "db", sqlite3.connect(folder / "db")
        self._database.executescript(
            "pragma page_size = 65536; pragma journal_mode = wal; pragma synchronous = off;"
            "pragma secure_delete = off; create table images (number integer primary key, image)"
        )

    def store(self, first: int, batch: Any) -> None:
        with self._database as database:
            database.execute("delete from images where number < ?", [first + BATCH - ITEMS])
            rows = ((number, image.data) for number, image in enumerate(batch, first))
            database.executemany("insert into images values (?, ?)", rows)

    def read(self, numbers: list[int]) -> Any:
        query = "select image from images where number = ?"
        with contextlib.closing(sqlite3.connect(self._path)) as database:
            values = [database.execute(query, [number]).fetchone()[0] for number in numbers]
        return np.frombuffer(b"".join(values), np.uint8)

    def unmap(self) -> None:
        pass


class Contender:
    def __init__(self, engine: Callable[[Path], Engine], folder: Path) -> None:
        folder.mkdir()
        self.folder, self._engine = folder, engine(folder)
        self._stored, self._rng = 0, np.random.default_rng(0)
        self.store(ITEMS // BATCH)

    def store(self, count: int = STORES) -> float:
        """MB a second, until the disk has them."""
        firsts = range(self._stored, self._stored + count * BATCH, BATCH)
        batches = [images.images(range(first, first + BATCH)) for first in firsts[:STORES]]
        started = time.perf_counter()
        # The images repeat after as many as a round has.
        for first, batch in zip(firsts, itertools.cycle(batches)):
            self._engine.store(first, batch)
        images.sync(images.files_in(self.folder))
        self._stored = firsts.stop
        return count * BATCH * IMAGE_BYTES / 1e6 / (time.perf_counter() - started)

    def read(self, *, cold: bool) -> float:
        """Batches a second."""
        chosen = self._rng.integers(self._stored - ITEMS, self._stored, (BATCHES, BATCH)).tolist()

        def rate() -> float:
            started = time.perf_counter()
            with ThreadPoolExecutor(THREADS) as pool:
                for numbers, batch in zip(chosen, pool.map(self._engine.read, chosen), strict=True):
                    images.check(numbers, batch)
            return BATCHES / (time.perf_counter() - started)

        if cold:
            self._engine.unmap()
            images.sync(images.files_in(self.folder), evict=True)
        else:
            rate()
        return rate()


def run() -> bool:
    engines: dict[str, Callable[[Path], Engine]] = {
        "files": Files,
        "LMDB": Lmdb,
        "LMDB without readahead": functools.partial(Lmdb, readahead=False),
        "SQLite": Sqlite,
    }
    works: dict[str, Callable[[Contender], float]] = {
        "MB stored a second": Contender.store,
        "cold batches a second": lambda one: one.read(cold=True),
        "warm batches a second": lambda one: one.read(cold=False),
    }
    with images.folder() as folder:
        contenders = {name: Contender(kind, Path(folder, name)) for name, kind in engines.items()}
        for title, work in works.items():
            rounds = {name: lambda c=one, w=work: w(c) for name, one in contenders.items()}
            rates = alternate(rounds, rounds=ROUNDS, title=title)
            for name in list(engines)[1:]:
                compare(f"{title}: files / {name}", rates["files"], rates[name])
        for name, one in contenders.items():
            report(f"disk use / values: {name}", images.disk_use(one.folder) / ITEMS / IMAGE_BYTES)
    return True
