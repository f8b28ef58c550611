"""Buffers that are hard to copy, and all that a user can see of one apart from its ids."""

import numpy as np

from replayhub import Field
from replayhub._copying import calls, instant
from replayhub.protocol import copying

FRAMES = {"obs": 0, "next_obs": 0}
SCHEMA = {
    "x": Field("int64"),
    "obs": Field("uint8", (2, 16, 16)),
    "next_obs": Field("uint8", (2, 16, 16)),
    "wide": Field("float32", (70,)),
    "tokens": Field("int32", (None, 2)),
    "note": Field("str"),
    "reward": Field("float32"),
    "terminated": Field("bool"),
    "truncated": Field("bool"),
}
_BACKGROUND = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)


def _frame(number):
    frame = _BACKGROUND.copy()
    frame[0, :8] = np.array([number], np.int64).view(np.uint8)
    return frame


def step(x, terminated=False):
    return {
        "x": x,
        "obs": np.stack([_frame(x), _frame(x + 1)]),
        "next_obs": np.stack([_frame(x + 1), _frame(x + 2)]),
        "wide": np.full(70, x, np.float32),
        "tokens": np.full((x % 4, 2), x, np.int32),
        "note": "é" * (x % 3),
        "reward": float(x % 7),
        "terminated": terminated,
        "truncated": False,
    }


class Actors:
    """Three streams in turn, with items that stand alone, deletions, updates and draws between."""

    def __init__(self, buffer, seed=0):
        self._buffer, self._rng, self._x = buffer, np.random.default_rng(seed), 0
        self._writers = [buffer.writer() for _ in range(3)]

    def run(self, count):
        buffer, rng = self._buffer, self._rng
        for stop in range(self._x + 3, self._x + count + 1, 3):
            writer = self._writers[rng.integers(3)]
            if rng.random() < 0.1:
                writer.end_episode()
            for x in range(stop - 3, stop - 1):
                writer.add(step(x, bool(rng.random() < 0.15)))
            if rng.random() < 0.1:
                writer.flush()
                buffer.add(step(stop - 1), 2.5)
            else:
                writer.add(step(stop - 1))
                writer.flush()
            self._x = stop
        some = rng.choice(ids := buffer.ids(), min(count // 10 + 2, len(ids)), replace=False)
        buffer.update_priorities(some, rng.random(len(some)) + 0.1)
        notes = [f"updated at {self._x}"] * len(some)
        buffer.update(some, {"note": notes, "reward": np.full(len(some), -self._x)})
        buffer.delete(some[:2])
        buffer.sample(5)


def values(buffer):
    """Each field, the priorities and the draws of every item, oldest first."""
    batch = buffer.get(buffer.ids())

    def listed(column):
        return [
            cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell for cell in column
        ]

    found = {name: listed(batch[name]) for name in buffer.info().schema}
    found |= {f"missing {name}": mask.tolist() for name, mask in (batch.missing or {}).items()}
    return found | {"priorities": listed(batch.priorities), "draws": listed(batch.times_sampled)}


def links(buffer, *, cross_episodes=True):
    """For each `x`: the next step's, whether it starts an episode, and whether a stride does."""
    ids = buffer.ids()
    pairs = buffer.get(
        ids, fields=["x"], sequence_length=2, pad=True, cross_episodes=cross_episodes
    )
    following = np.where(pairs.mask[:, 1], pairs["x"][:, 1], -1).tolist()
    strided = {
        x for batch in buffer.epoch(999, sequence_length=1, stride=3) for x in batch["x"][:, 0]
    }
    rows = zip(pairs["x"][:, 0].tolist(), following, pairs.is_first[:, 0].tolist(), strict=True)
    return {x: (after, first, x in strided) for x, after, first in rows}


def episodes(buffer):
    return sorted(episode["x"].tolist() for episode in buffer.episodes())


def use_small_pages(monkeypatch, size=8 << 10):
    monkeypatch.setattr(copying, "PAGE_BYTES", size)
    monkeypatch.setattr(instant, "_LEAST_PAGE_BYTES", size)


def before_calls(monkeypatch, action):
    """Give `action` the verb of each call of a copy or an export, before it is sent."""
    real = calls.Servers.call

    def call(self, command, requests):
        if requests:
            action(command.verb)
        return real(self, command, requests)

    monkeypatch.setattr(calls.Servers, "call", call)


def before_call(monkeypatch, verb, action, skipping=0):
    """Run `action` once. Returns the verbs of the calls so far."""
    verbs = []

    def note(own):
        verbs.append(own)
        if own == verb and verbs.count(verb) == skipping + 1:
            action()

    before_calls(monkeypatch, note)
    return verbs
