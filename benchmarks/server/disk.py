"""A buffer on disk of ten times --max-memory: 128x128x3 images of noise, in batches of 64."""

import ctypes
import functools
import logging
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import replayhub
from machinery import images
from machinery.common import alternate, compare, private_server, report, say, take_turns
from machinery.images import BATCH, IMAGE_BYTES, rows

MAX_MEMORY = 256 << 20
ITEMS = 10 * MAX_MEMORY // IMAGE_BYTES // BATCH * BATCH
# A cold round reads about a fifteenth of the items, so few of them come twice.
COLD_BATCHES, WARM_BATCHES, STORES = 60, 200, 160
THREADS, ROUNDS = 8, 7


def fill(buffer: replayhub.Buffer, count: int = ITEMS) -> None:
    with buffer.writer(batch_size=BATCH) as writer:
        for start in range(0, count, BATCH):
            writer.extend(rows(start, start + BATCH))


def our_rate(buffer: replayhub.Buffer, count: int) -> float:
    started = time.perf_counter()
    with buffer.batches(BATCH) as batches:
        for _ in range(count):
            batch = next(batches)
            images.check(batch["number"], batch["image"])
        return count / (time.perf_counter() - started)


class Memmap:
    """TorchRL's buffer, in this process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._storage = folder, LazyMemmapStorage(ITEMS, scratch_dir=folder)
        buffer = TensorDictReplayBuffer(storage=self._storage)
        for start in range(0, ITEMS, BATCH):
            columns = {name: torch.from_numpy(c) for name, c in rows(start, start + BATCH).items()}
            buffer.extend(TensorDict(columns, [BATCH]))

    def evict(self) -> None:
        """Pages stay in the cache for as long as they are mapped."""
        stored = self._storage._storage["image"]
        start, size = ctypes.c_void_p(stored.data_ptr()), ctypes.c_size_t(stored.nbytes)
        if ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED):
            raise AssertionError("TorchRL's pages could not be unmapped")
        images.sync(images.files_in(self._folder), evict=True)

    def rate(self, prefetch: int | None) -> float:
        buffer = TensorDictReplayBuffer(storage=self._storage, batch_size=BATCH, prefetch=prefetch)
        started = time.perf_counter()
        for _ in range(COLD_BATCHES):
            batch = buffer.sample()
            images.check(batch["number"], batch["image"])
        elapsed = time.perf_counter() - started
        if prefetch:
            buffer._prefetch_executor.shutdown()
        return COLD_BATCHES / elapsed


def plain_reads(files: list[Path], rng: np.random.Generator) -> float:
    """Of our own files. Nothing is checked, and nothing crosses a socket."""
    opened = [(os.open(path, os.O_RDONLY), path.stat().st_size) for path in files]
    places = [(fd, at) for fd, size in opened for at in range(0, size, IMAGE_BYTES)]

    def read_batch(chosen: np.ndarray) -> None:
        out = np.empty((BATCH, IMAGE_BYTES), np.uint8)
        for fd, at in map(places.__getitem__, chosen):
            os.posix_fadvise(fd, at, IMAGE_BYTES, os.POSIX_FADV_WILLNEED)
        for row, (fd, at) in zip(out, map(places.__getitem__, chosen), strict=True):
            os.preadv(fd, [row], at)

    started = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read_batch, rng.integers(len(places), size=(COLD_BATCHES, BATCH))))
    elapsed = time.perf_counter() - started
    for fd, _ in opened:
        os.close(fd)
    return COLD_BATCHES / elapsed


def cold(evict: Callable[[], None], reader: psutil.Process, rate: Callable[[], float]) -> float:
    evict()
    before, result = reader.io_counters().read_bytes, rate()
    if reader.io_counters().read_bytes - before < 0.8 * COLD_BATCHES * BATCH * IMAGE_BYTES:
        raise AssertionError("the page cache was not cold")
    return result


def sample_cold(buffer: replayhub.Buffer, server: psutil.Process, folder: Path) -> bool:
    files, memmap, this = list(folder.rglob("*.values")), Memmap(folder / "rl"), psutil.Process()
    evict, rng = functools.partial(images.sync, files, evict=True), np.random.default_rng(0)
    ours, plain, prefetching, limit = alternate(
        {
            "ReplayHub": lambda: cold(evict, server, lambda: our_rate(buffer, COLD_BATCHES)),
            "TorchRL": lambda: cold(memmap.evict, this, lambda: memmap.rate(None)),
            "TorchRL, prefetch=4": lambda: cold(memmap.evict, this, lambda: memmap.rate(4)),
            "plain parallel reads": lambda: cold(evict, this, lambda: plain_reads(files, rng)),
        },
        rounds=ROUNDS,
        title="cold batches a second",
    ).values()
    memmap.evict()
    return all(
        [
            compare("cold: ours / TorchRL", ours, plain, least=1.5),
            compare("cold: ours / TorchRL with prefetch", ours, prefetching, least=1.5),
            compare("cold: ours / plain parallel reads", ours, limit),
        ]
    )


def sample_warm(buffer: replayhub.Buffer, folder: Path) -> bool:
    for path in folder.rglob("*.values"):
        path.read_bytes()
    with private_server() as (client, _):
        fill(in_memory := client.create_buffer("b", capacity=ITEMS, durability="none"))
        disk, memory = alternate(
            {
                "on disk": lambda: our_rate(buffer, WARM_BATCHES),
                "in memory": lambda: our_rate(in_memory, WARM_BATCHES),
            },
            rounds=2 * ROUNDS + 1,
            title="warm batches a second",
        ).values()
    return compare("warm: on disk / in memory", disk, memory, least=0.7)


def store(buffer: replayhub.Buffer, folder: Path) -> bool:
    """Into the full buffer. Both clocks stop when the disk has everything."""
    columns, megabytes = rows(0, BATCH), STORES * BATCH * IMAGE_BYTES / 1e6

    def ours() -> float:
        before, started = buffer.info().inserted, time.perf_counter()
        with buffer.writer(batch_size=BATCH) as writer:
            for _ in range(STORES):
                writer.extend(columns)
        images.sync(folder.rglob("*.values"))
        elapsed = time.perf_counter() - started
        if buffer.info().inserted - before != STORES * BATCH:
            raise AssertionError("not every item arrived")
        return megabytes / elapsed

    def plain() -> float:
        started = time.perf_counter()
        with (folder / "plain").open("wb", buffering=0) as file:
            for _ in range(STORES):
                file.write(columns["image"])
            os.fsync(file.fileno())
        elapsed = time.perf_counter() - started
        (folder / "plain").unlink()
        return megabytes / elapsed

    contenders = {"ReplayHub": ours, "a plain sequential write": plain}
    rates = alternate(contenders, rounds=ROUNDS, title="MB stored a second")
    return compare("storing: ours / a plain write", *rates.values(), least=0.5)


def snapshot_and_restart(folder: Path, width: int, count: int) -> tuple[float, float]:
    """Seconds for a buffer of so many items, each with so many bytes on disk."""
    with replayhub.local(data_dir=folder, max_memory=MAX_MEMORY) as client:
        buffer = client.create_buffer("b", capacity=count, storage="disk", exist_ok=True)
        while (size := len(buffer)) < count:
            new = min(count - size, (4 << 20) // width)
            buffer.extend({"number": np.arange(new), "image": np.ones((new, width), np.uint8)})
        started = time.perf_counter()
        snapshot = buffer.snapshot()
        saving = time.perf_counter() - started
    started = time.perf_counter()
    with replayhub.local(data_dir=folder, max_memory=MAX_MEMORY) as client:
        if len(client.buffer("b")) != count:
            raise AssertionError(f"{snapshot.name} lost items")
        return saving, time.perf_counter() - started


def follows_the_items(folder: Path) -> bool:
    # Each start warns that it found the buffer's items.
    logging.getLogger("replayhub").setLevel(logging.ERROR)
    sizes = {"49 kB": (IMAGE_BYTES, ITEMS), "1 kB": (1024, ITEMS), "more": (1024, 10 * ITEMS)}
    times = take_turns(
        {n: functools.partial(snapshot_and_restart, folder / n, *s) for n, s in sizes.items()}, 5
    )
    met = []
    for position, what in enumerate(("snapshot", "restart")):
        wide, narrow, more = ([pair[position] for pair in times[name]] for name in sizes)
        report(f"{what}, ms: {ITEMS:,} items of 49 kB", [1e3 * seconds for seconds in wide])
        met.append(compare(f"{what}: 48 times the payload", wide, narrow, most=1.5))
        compare(f"{what}: 10 times the items", more, narrow)
    return all(met)


def private_bytes(server: psutil.Process) -> int:
    memory = server.memory_info()
    return int(memory.rss - memory.shared)


def random_eviction(folder: Path) -> bool:
    """Three capacities pass through a buffer that evicts at random, while a learner samples."""
    with private_server(data_dir=folder, max_memory=MAX_MEMORY) as (client, server):
        idle, memory, disk = private_bytes(server), 0, 0
        buffer = client.create_buffer(
            "b", capacity=ITEMS, storage="disk", eviction="random", durability="none"
        )
        for start in range(0, 3 * ITEMS, BATCH):
            buffer.extend(rows(start, start + BATCH))
            if start % (16 * BATCH) == 0:
                batch = buffer.sample(BATCH)
                images.check(batch["number"], batch["image"])
                memory, disk = (
                    max(memory, private_bytes(server)),
                    max(disk, images.disk_use(folder)),
                )
    return all(
        [
            report("random eviction: files / values", disk / (ITEMS * IMAGE_BYTES), most=2),
            report("growth of private memory / --max-memory", (memory - idle) / MAX_MEMORY, most=1),
        ]
    )


def run() -> bool:
    say(f"{ITEMS:,} items, {ITEMS * IMAGE_BYTES / 1e9:.1f} GB")
    with (
        images.folder() as name,
        private_server(data_dir=name, max_memory=MAX_MEMORY) as (client, server),
    ):
        fill(buffer := client.create_buffer("b", capacity=ITEMS, storage="disk", durability="none"))
        folder = Path(name)
        met = [
            sample_cold(buffer, server, folder),
            sample_warm(buffer, folder),
            store(buffer, folder),
        ]
    for measure in follows_the_items, random_eviction:
        with images.folder() as name:
            met.append(measure(Path(name)))
    return all(met)
