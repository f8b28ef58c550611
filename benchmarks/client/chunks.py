"""Batches of 64, each row with two 96x96 camera frames and 16 actions, from a LeRobot data set."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data

import replayhub
from machinery.common import alternate, compare, private_server, report
from machinery.loops import Learner, OpenLearner, step_rate
from peers import lerobot

EPISODES, LENGTH = 25, 200
BATCH = 64
OFFSETS = {"obs": range(-1, 1), "action": range(16)}
# As many as the cores that our learner and server can use.
WORKERS = 2
IMAGE = "obs.images.top"
PLAIN, FRAMES, NUMPY = "ReplayHub", "ReplayHub, with frames", "NumPy in the learner's process"
DECODED, LOADER = "MP4 in the learner's process", f"MP4 in {WORKERS} DataLoader workers"
Chunks = dict[str, Any]


class Steps(torch.utils.data.IterableDataset):
    """Episodes of one length in this process. `images` is an array, or `lerobot.Videos`."""

    def __init__(self, length: int, images: Any, state: Any, action: Any) -> None:
        self._length, self._images, self._state, self._action = length, images, state, action

    def at(self, drawn: Any) -> Chunks:
        first = (drawn - drawn % self._length)[:, None]
        history, chunk = (drawn[:, None] + OFFSETS[name] for name in ("obs", "action"))
        seen, played = (steps.clip(first, first + self._length - 1) for steps in (history, chunk))
        return {
            "image": self._images[seen],
            "state": self._state[seen],
            "action": self._action[played],
            "obs mask": seen == history,
            "action mask": played == chunk,
        }

    def __iter__(self) -> Iterator[Chunks]:
        rng = np.random.default_rng()
        while True:
            yield self.at(rng.integers(len(self._action), size=BATCH))

    def check(self, batch: Chunks, n: int, thorough: bool = False) -> None:
        """Compares one row, unless `thorough`: all of them take about as long as a draw."""
        if any(len(values) != n for values in batch.values()):
            raise AssertionError("a batch has the wrong size")
        rows = slice(None) if thorough else slice(-1, None)
        for name, expected in self.at(batch["action"][rows, 0, 0].astype(int)).items():
            if not np.array_equal(batch[name][rows], expected):
                raise AssertionError(f"a batch has the wrong {name}")


def learner(take: Callable[[], Chunks]) -> OpenLearner:
    return lambda n: contextlib.nullcontext(Learner(lambda: (take(), None), None, None))


@contextlib.contextmanager
def through_batches(buffer: replayhub.Buffer, n: int) -> Iterator[Learner]:
    with buffer.batches(n, offsets=OFFSETS, fields=list(OFFSETS)) as batches:

        def take() -> tuple[Chunks, None]:
            batch = next(batches)
            fields = {"image": batch[IMAGE], "state": batch["obs.state"], "action": batch["action"]}
            return fields | {f"{name} mask": batch.masks[name] for name in OFFSETS}, None

        yield Learner(take, None, None)


def in_workers(steps: Steps) -> OpenLearner:
    """The workers pause once they are a few batches ahead, and a round's lead-in uses those up."""
    batches = iter(torch.utils.data.DataLoader(steps, batch_size=None, num_workers=WORKERS))
    return learner(lambda: {name: values.numpy() for name, values in next(batches).items()})


def run() -> bool:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        columns = lerobot.write(folder, EPISODES, LENGTH)
        decoded = Steps(LENGTH, lerobot.Videos(folder, LENGTH), **columns)
        # The workers fork before any decoder is open, so each has its own.
        openers = {LOADER: in_workers(decoded), DECODED: learner(iter(decoded).__next__)}
        arrays = Steps(LENGTH, lerobot.decode_all(folder, EPISODES), **columns)
        openers[NUMPY] = learner(iter(arrays).__next__)

        client, _ = stack.enter_context(private_server())
        steps = EPISODES * LENGTH
        for name, frames in ((PLAIN, None), (FRAMES, {IMAGE: None})):
            buffer = client.create_buffer(f"b{len(openers)}", capacity=steps, frames=frames)
            started = time.perf_counter()
            replayhub.datasets.load(folder, buffer)
            report(f"seconds to import: {name}", time.perf_counter() - started)
            report(f"kB a step: {name}", buffer.info().memory_bytes / steps / 1e3)
            openers[name] = partial(through_batches, buffer)
        on_disk = sum(path.stat().st_size for path in folder.rglob("*.mp4"))
        report("kB a step: MP4", on_disk / steps / 1e3)

        print("  batches a second: median (least to most)")
        contenders = {
            name: partial(step_rate, opener, BATCH, arrays.check, 0.5)
            for name, opener in openers.items()
        }
        rates = alternate(contenders, rounds=7)
    met = [
        compare(f"{label} / {other}", rates[ours], rates[other], least=least)
        for label, ours, target in (("ours", PLAIN, 10), ("with frames", FRAMES, None))
        for other, least in ((DECODED, target), (LOADER, target), (NUMPY, None))
    ]
    return all(met)
