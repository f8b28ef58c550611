"""n-step returns, windows and whole episodes against plain lists of episodes."""

import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack, unpack
from replayhub.protocol.data.values import Value
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.core.episodes.streams import CheckedStreams

STREAMS, GAMMA, DRAWS = 3, 0.5, 600
ENDINGS = st.sampled_from([None] * 7 + ["terminated", "truncated", "end_episode"])
WINDOWS = st.sampled_from(
    [
        {"sequence_length": 2},
        {"sequence_length": 3, "cross_episodes": True},
        {"sequence_length": 4, "pad": True},
        {"sequence_length": 2, "stride": 2},
        {"sequence_length": 3, "stride": 3, "pad": True, "cross_episodes": True},
        {"sequence_length": 5},
        {"sequence_length": 4, "stride": 2, "cross_episodes": True},
    ]
)


def read(rows):
    names = ("ids", "probabilities", "weights", "discounts", "step_ids", "mask", "is_first")
    arrays = {name: getattr(rows, name) for name in names} | {a.path[0]: a for a in rows.items}
    return {name: unpack(array, name).tolist() for name, array in arrays.items() if array}


class EpisodeMachine(RuleBasedStateMachine):
    """The model: each stream is a list of episodes, and each episode a list of steps."""

    @initialize(
        capacity=st.sampled_from([5, 12, 40]),
        sampler=st.sampled_from(["uniform", "prioritized"]),
        eviction=st.sampled_from(["oldest", "random", "lowest_priority"]),
    )
    def create(self, capacity, sampler, eviction):
        options = {"capacity": capacity, "sampler": sampler, "eviction": eviction, "alpha": 1}
        self.config = resolve(parse_options(options | {"epsilon": 0})[0])
        self.buffer, self.next_id = Buffer("b", self.config, seed=0), 1
        self.streams = [[[]] for _ in range(STREAMS)]
        zeros = pack(np.zeros(STREAMS, np.int64))
        self.cursors = messages.Cursors(zeros, zeros, pack(np.zeros(STREAMS)))
        self.steps, self.returns, self.snapshot_cursor = {}, [], None

    def end(self, stream, as_truncated):
        if episode := self.streams[stream][-1]:
            episode[-1]["truncated"] |= as_truncated
            self.returns.append(sum(step["reward"] for step in episode))
            self.streams[stream].append([])

    @rule(
        arriving=st.lists(st.tuples(st.integers(0, STREAMS - 1), ENDINGS), max_size=14),
        end_first=st.sampled_from([None] * 6 + list(range(STREAMS))),
    )
    def flush(self, arriving, end_first):
        if end_first is not None:
            self.end(end_first, as_truncated=True)
        ids = np.arange(self.next_id, self.next_id + len(arriving))
        columns = {"x": ids, "next_x": ids + 1000, "reward": ids * 1.0}
        for flag in ("terminated", "truncated"):
            columns[flag] = np.array([ending == flag for _, ending in arriving], bool)
        priorities = 1.0 + ids * 7 % 3
        for row, (stream, ending) in enumerate(arriving):
            step = {name: column[row].item() for name, column in columns.items()}
            self.steps[step["x"]] = step | {"priority": priorities[row]}
            self.streams[stream][-1].append(self.steps[step["x"]])
            if ending:
                self.end(stream, as_truncated=ending == "end_episode")
        message = messages.Streams(
            self.cursors,
            pack(np.array([stream for stream, _ in arriving], np.int64)),
            pack(np.array([ending == "end_episode" for _, ending in arriving], bool)),
            pack(np.arange(STREAMS) == end_first),
        )
        values = {(name,): Value(column, "array") for name, column in columns.items()}
        streams = CheckedStreams.read(message, len(ids))
        new_items = self.buffer.storer.prepare(values, ids.shape, priorities, streams=streams)
        change, self.cursors = self.buffer.storer.plan(new_items, self.next_id, len(ids))
        self.buffer.apply(change)
        self.next_id += len(ids)

    @rule(back=st.lists(st.integers(1, 30), max_size=2))
    def delete(self, back):
        self.buffer.apply(self.buffer.plan_delete(self.next_id + 1 - np.array(back, np.int64))[0])

    @rule(back=st.integers(1, 10), priority=st.sampled_from([0.0, 1.0, 3.0]))
    def reprioritize(self, back, priority):
        item_id = max(self.next_id - back, 0)
        self.buffer.apply(self.buffer.plan_priorities(np.array([item_id]), np.array([priority]))[0])
        self.steps.get(item_id, {})["priority"] = priority

    @rule(capacity=st.sampled_from([5, 12, 40]))
    def resize(self, capacity):
        size = self.buffer.size
        self.buffer.apply(self.buffer.storer.plan_resize(capacity))
        self.config = self.config.with_capacity(capacity)
        assert self.buffer.size == min(size, capacity)

    @rule()
    def save_and_load_in_another_order(self):
        snapshot_cursor, blocks = self.buffer.contents.start_snapshot(), []
        for item_id in self.buffer.ids()[::-1]:
            snapshot_cursor.preserve(self.buffer.plan_delete(np.array([item_id]))[0])
        while (taken := snapshot_cursor.take()) is not None:
            blocks += taken
        copy = Buffer("b", self.config, seed=0, schema=self.buffer.schema)
        for block in blocks:
            copy.apply(block)
        copy.contents.episodes.finish_loading()
        copy.contents.episodes.recent = self.buffer.contents.episodes.recent
        self.buffer = copy

    def runs(self, length, cross_episodes=False):
        """For each live step: its place in its episode, and the live steps that follow on."""
        live = set(self.buffer.ids().tolist())
        for episodes in self.streams:
            for number, episode in enumerate(episodes):
                later = [step for other in episodes[number + 1 :] for step in other]
                for place in range(len(episode)):
                    ahead = (episode[place:] + later * cross_episodes)[:length]
                    if run := list(itertools.takewhile(lambda step: step["x"] in live, ahead)):
                        yield place, run

    def draw(self, starts, **options):
        """Sample, and check that exactly the steps in `starts` are drawn, at the true odds."""
        weighted = self.config.sampler == "prioritized"
        mass = {x: self.steps[x]["priority"] if weighted else 1 for x in starts}
        mass = {x: value for x, value in mass.items() if value}
        reader = self.buffer.reader
        query = reader.query(messages.Sample(DRAWS, beta=1.0, normalize="none", **options))
        assert (reader.lacks_items(query) is None) == bool(mass)
        if not mass:
            return None
        got = read(reader.plan_sample(query).rows)
        rows = {x: row for row, x in enumerate(got["ids"]) if x in starts}
        assert rows.keys() == mass.keys()
        assert options.get("whole_episodes") or set(got["ids"]) == mass.keys()
        for x, row in rows.items():
            chance = mass[x] / sum(mass.values())
            assert got["probabilities"][row] == pytest.approx(chance)
            assert got["weights"][row] == pytest.approx(
                1 / (len(starts) * chance) if weighted else 1
            )
        return {x: {name: column[row] for name, column in got.items()} for x, row in rows.items()}

    @rule(n_step=st.integers(1, 5))
    def sample_n_step(self, n_step):
        runs = {run[0]["x"]: run for _, run in self.runs(n_step)}
        for x, row in (self.draw(runs, n_step=n_step, gamma=GAMMA) or {}).items():
            run = runs[x]
            assert row["reward"] == sum(GAMMA**k * step["reward"] for k, step in enumerate(run))
            assert row["discounts"] == (0 if run[-1]["terminated"] else GAMMA ** len(run))
            assert row["x"] == x
            for name in ("next_x", "terminated", "truncated"):
                assert row[name] == run[-1][name]

    @rule(shape=WINDOWS)
    def sample_windows(self, shape):
        length = shape["sequence_length"]
        runs = {
            run[0]["x"]: run
            for place, run in self.runs(length, shape.get("cross_episodes", False))
            if place % shape.get("stride", 1) == 0 and (shape.get("pad") or len(run) == length)
        }
        firsts = {episode[0]["x"] for stream in self.streams for episode in stream if episode}
        for x, row in (self.draw(runs, **shape) or {}).items():
            xs, padding = [step["x"] for step in runs[x]], length - len(runs[x])
            assert (row["x"], row["step_ids"]) == (xs + [0] * padding, xs + [-1] * padding)
            assert row["mask"] == [True] * len(xs) + [False] * padding
            assert row["is_first"] == [x in firsts for x in xs] + [False] * padding

    def whole_episodes(self):
        live = set(self.buffer.ids().tolist())
        ended = ([step["x"] for step in episode] for s in self.streams for episode in s[:-1])
        return sorted(episode for episode in ended if live.issuperset(episode))

    @rule()
    def sample_episodes(self):
        self.draw({episode[0] for episode in self.whole_episodes()}, whole_episodes=True)

    @invariant()
    def knows_its_whole_episodes(self):
        reader, whole = self.buffer.reader, self.whole_episodes()
        rows = reader.get_episodes(reader.episode_starts(), None)
        assert unpack(rows.episodes.lengths, "").tolist() == [len(episode) for episode in whole]
        assert read(rows)["ids"] == [x for episode in whole for x in episode]
        episodes = self.buffer.contents.episodes
        assert episodes.whole.size == len(whole)
        assert [episode.total_reward for episode in episodes.recent] == self.returns[-100:]


TestEpisodesAgainstLists = EpisodeMachine.TestCase
TestEpisodesAgainstLists.settings = settings(max_examples=150, stateful_step_count=40)
