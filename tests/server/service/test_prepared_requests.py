"""Whatever the server and the SDK keep from earlier requests, it never shows in a reply.

Two buffers with one seed get the same random calls. One gets them over a long-lived client, so
that they repeat, and its twin gets each as a first request. Both must do what a plain model does.
"""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest

import replayhub
from reference_model import COUNTERS, FLAGS, Model, Stream
from replayhub.protocol.messages import PER_ROW_ARRAYS

CALLS = 200


def form(obs="float32", action="int32", reward="float32", width=(4,), **more):
    fields = {"obs": (obs, width), "next_obs": (obs, width), "action": (action, (4,))}
    return fields | {"reward": (reward, ())} | dict.fromkeys(FLAGS, ("bool", ())) | more


# Most have the same size in bytes, so that taking one for another would not fail by itself.
FORMS = [
    form(),
    dict(reversed(form().items())),
    form(obs="int32", action="float32"),
    form(width=(2, 2)),
    form(obs="float64", reward="float64"),
    form(extra=("int16", ())),
    # Wide enough to be sent without being gathered.
    form(obs="uint8", width=(4096,)),
]
SAMPLES = [
    (4, {}),
    (4, {"normalize": "buffer"}),
    (4, {"normalize": "none"}),
    (4, {"normalize": "none", "replace": False}),
    (7, {}),
    (4, {"fields": ["obs", "reward"]}),
    (4, {"fields": ["action", "reward"]}),
    (4, {"fields": ["extra"]}),
    (4, {"gamma": 0.5}),
    (4, {"n_step": 3, "gamma": 0.5}),
    (4, {"n_step": 3, "gamma": 0.25}),
    (4, {"n_step": 2, "gamma": 0.5}),
    (4, {"sequence_length": 3}),
    (4, {"sequence_length": 3, "pad": True}),
    (4, {"sequence_length": 3, "pad": True, "first_only": ["obs"]}),
    (4, {"sequence_length": 3, "cross_episodes": True}),
    (4, {"sequence_length": 3, "cross_episodes": True, "normalize": "buffer"}),
    (4, {"sequence_length": 2, "normalize": "none"}),
    (4, {"sequence_length": 2, "stride": 2, "normalize": "none"}),
    (4, {"sequence_length": 2, "pad": True, "n_step": 2, "gamma": 0.5}),
]


def neighbours():
    """By argument, the pairs of samples that differ in nothing else."""
    pairs = {}
    for pair in itertools.permutations(SAMPLES, 2):
        one, other = (options | {"n": n} for n, options in pair)
        differing = [name for name in one | other if one.get(name) != other.get(name)]
        if len(differing) == 1:
            pairs.setdefault(differing[0], []).append(pair)
    assert pairs.keys() == {"n"}.union(*(options for _, options in SAMPLES))
    return pairs


NEIGHBOURS = neighbours()
FIXED = {
    "capacity": [8, 17, 40],
    "sampler": ["prioritized"] * 3 + ["uniform"],
    "eviction": ["oldest", "oldest", "lowest_priority"],
    "max_times_sampled": [None] * 7 + [3],
    "seed": range(100),
}
CHANGEABLE = {
    "alpha": [0.5, 0.6, 1.0],
    "beta": [0.0, 0.4, 1.0],
    "epsilon": [0.0, 0.25],
    "max_priority": [None, 1.5],
    "initial_priority": ["max", 0.75],
    "stratified": [True, False],
    "min_size": [1, 1, 6],
    "durability": ["none", "snapshot", "journal"],
}
# The second is so tolerant that it counts, but holds nobody back.
LIMITERS = [
    {"samples_per_insert": None, "tolerance": None},
    {"samples_per_insert": 1.0, "tolerance": 1e9},
]
WRITERS = (1, 2)
CHANGES = ("configure", "clear", "restore", "create_again")


class Side:
    """One of the two buffers. It turns its ids into the model's numbers, and back."""

    def __init__(self, client, name):
        self.client, self.name = client, name
        self.ids, self.numbers = {}, {-1: -1}
        self.writers = {}

    def create(self, options):
        self.handle = self.client.create_buffer(self.name, **options)

    def writer(self, num_envs):
        if num_envs not in self.writers:
            self.writers[num_envs] = self.handle.writer(num_envs=num_envs, flush_interval=1000)
        return self.writers[num_envs]

    def close_writers(self):
        while self.writers:
            self.writers.popitem()[1].close()

    def learn_ids(self, numbers, ids):
        for number, item_id in zip(numbers, ids.tolist(), strict=True):
            assert self.ids.setdefault(number, item_id) == item_id
            assert self.numbers.setdefault(item_id, number) == number

    def ids_of(self, numbers):
        return np.array([self.ids[number] for number in numbers], np.int64)

    def arrays(self, batch):
        arrays = batch.data | {name: getattr(batch, name) for name in PER_ROW_ARRAYS}
        for name in ("ids", "step_ids"):
            if arrays[name] is not None:
                arrays[name] = np.vectorize(self.numbers.__getitem__)(arrays[name])
        return {name: array for name, array in arrays.items() if array is not None}


class Repeating(Side):
    """Its connections, its handle and its iterators outlive every change, even a deletion."""

    def __init__(self, client, name):
        super().__init__(client, name)
        self.handle, self._iterators, self._beta = None, {}, None

    def create(self, options):
        created = self.client.create_buffer(self.name, **options)
        self.handle = self.handle or created

    def buffer(self):
        return contextlib.nullcontext(self.handle)

    def learn(self, buffer, n, beta, options, update):
        if (key := repr((n, options))) not in self._iterators:
            self._iterators[key] = buffer.batches(
                n, prefetch=0, beta=lambda step: self._beta, timeout=0, **options
            )
        self._beta = beta
        self._iterators[key].update_priorities(*update)
        return next(self._iterators[key])


class FirstTime(Side):
    @contextlib.contextmanager
    def buffer(self):
        """On a new connection, and after a `configure`, which drops what a buffer has prepared."""
        self.handle.configure(journal_sync="second")
        with replayhub.Client(self.client.url) as client:
            yield client.buffer(self.name)

    def learn(self, buffer, n, beta, options, update):
        buffer.update_priorities(*update)
        return buffer.sample(n, beta=beta, timeout=0, **options)


def assert_same(got, expected, rtol=0):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        if not np.array_equal(got[name], array):
            inexact = name in ("weights", "probabilities")
            np.testing.assert_allclose(got[name], array, rtol * inexact, err_msg=name)


class Driver:
    """The methods in FREQUENCIES are random calls, made on the model and on both buffers."""

    def __init__(self, seed, sides, observer):
        self._random, self._rng = random.Random(seed), np.random.default_rng(seed)
        self._sides, self._observer = sides, observer
        self._samples = self._random.sample(SAMPLES, 5)
        self._held = []
        self._create(first_number=0)

    def _choose(self, choices):
        return {name: self._random.choice(values) for name, values in choices.items()}

    def _create(self, first_number):
        options = self._choose(FIXED | CHANGEABLE)
        options["replace"] = options["max_times_sampled"] is None
        self._model, self._snapshots = Model(options, first_number), []
        for side in self._sides:
            side.create(options)
        self._new_writers()
        # Restoring this one takes the schema away.
        self.snapshot()

    def _new_writers(self):
        for side in self._sides:
            side.close_writers()
        self._streams = {count: [Stream() for _ in range(count)] for count in WRITERS}

    def _both(self, modelled, real):
        """The model's result and the buffers' results, or None if all three refuse alike."""
        try:
            expected, refusal = modelled(), contextlib.nullcontext
        except replayhub.ReplayHubError as error:
            kind = type(error)
            expected, refusal = None, lambda: pytest.raises(kind)
        results = []
        for side in self._sides:
            with side.buffer() as buffer, refusal():
                results.append(real(side, buffer))
        return (expected, results) if results else None

    def _columns(self, count, fit):
        """Unless they must fit, some need a cast, and some have values that no cast can keep."""
        fields, fraction = self._model.schema, 0
        if fields is None or not (fit or self._random.random() < 0.5):
            fields = self._random.choice([*FORMS, *FORMS[:3] * 2])
            fraction = self._random.choice([0, 0, 0.5])
        columns = {}
        for name, (dtype, shape) in fields.items():
            values = self._rng.integers(0, 100, (count, *shape))
            columns[name] = (values < 8 if name in FLAGS else values + fraction).astype(dtype)
        return columns

    def _priorities(self, count, fit=True):
        priorities = self._random.choices([0.0, 0.5, 1.0, 2.0, 8.0], k=count)
        if not fit and self._random.random() < 0.1:
            priorities[-1] = self._random.choice([-1.0, np.nan])
        return priorities

    def _numbers(self, count):
        """Of recent items, some of which are gone."""
        known = sorted(self._sides[0].ids)[-self._model.config["capacity"] - 5 :]
        return self._random.choices(known, k=count) if known else []

    def extend(self):
        count = self._random.choice([1, 4, 4, 20])
        columns = self._columns(count, fit=False)
        # With two faults in one call, either error would be right.
        fit = self._model.schema != {k: (v.dtype, v.shape[1:]) for k, v in columns.items()}
        priorities = self._random.choice([None, self._priorities(count, fit)])
        first = self._model.next_number
        self._both(
            lambda: self._model.store(columns, priorities),
            lambda side, buffer: side.learn_ids(
                range(first, first + count), buffer.extend(columns, priorities)
            ),
        )

    def write(self):
        envs, steps = self._random.choice(WRITERS), self._random.choice([1, 4, 4, 11])
        columns, streams = self._columns(steps * envs, fit=True), self._streams[envs]
        priorities = self._random.choice([None, self._priorities(steps * envs)])
        end_before, end_after = self._random.choices([None] * 6 + [0, envs - 1], k=2)

        def modelled():
            if end_before is not None:
                self._model.end_episode(streams[end_before])
            self._model.store(columns, priorities, streams * steps)
            if end_after is not None:
                self._model.end_episode(streams[end_after])

        def by_env(column):
            return np.reshape(column, (steps, envs, *np.shape(column)[1:]))

        def real(side, _):
            writer = side.writer(envs)
            if end_before is not None:
                writer.end_episode(end_before)
            items = {name: by_env(column) for name, column in columns.items()}
            writer.extend(items, priorities and by_env(priorities))
            if end_after is not None:
                writer.end_episode(end_after)
            writer.flush()

        self._both(modelled, real)

    def _draw(self, n, beta, options, real):
        if not (outcome := self._both(lambda: self._model.masses(n, options), real)):
            return
        masses, batches = outcome
        ours, twins = (side.arrays(batch) for side, batch in zip(self._sides, batches, strict=True))
        assert_same(ours, twins)
        assert len(ours["ids"]) == n
        assert_same(ours, self._model.sample(ours["ids"].tolist(), masses, beta, options), 1e-6)
        self._held.append((batches[0], copy.deepcopy(ours)))

    def _sample(self, n, options, beta=None):
        self._draw(
            n, beta, options, lambda _, buffer: buffer.sample(n, beta=beta, timeout=0, **options)
        )

    def sample(self):
        n, options = self._random.choice(self._samples)
        for beta in self._random.choices([None, None, 0.0, 0.7], k=self._random.randint(1, 3)):
            self._sample(n, options, beta)

    def sample_neighbours(self):
        """A request must not be taken for the one before it, however much alike they are."""
        for pairs in NEIGHBOURS.values():
            for n, options in self._random.choice(pairs):
                self._sample(n, options)

    def make(self, call):
        """Where the call may change the schema or the config, one request goes on both sides."""
        changes = call in CHANGES or self._model.schema is None
        n, options = self._random.choice(self._samples)
        if changes:
            self._sample(n, options)
        getattr(self, call)()
        self._check_contents()
        if changes:
            self._sample(n, options)

    def learn(self):
        """Priorities that travel with a sample request, against the two plain calls."""
        n, options = self._random.choice(self._samples)
        numbers, beta = self._numbers(4), self._random.random()
        priorities = self._priorities(len(numbers))
        try:
            trial = copy.deepcopy(self._model)
            trial.update_priorities(numbers, priorities)
            trial.masses(n, options)
        except replayhub.ReplayHubError:
            return  # A refused request leaves open when its updates arrive.
        self._model = trial
        self._draw(
            n,
            beta,
            options,
            lambda side, buffer: side.learn(
                buffer, n, beta, options, (side.ids_of(numbers), priorities)
            ),
        )

    def _by_id(self, method, numbers, *arguments):
        if numbers and (
            outcome := self._both(
                lambda: getattr(self._model, method)(numbers, *arguments),
                lambda side, buffer: getattr(buffer, method)(side.ids_of(numbers), *arguments),
            )
        ):
            expected, results = outcome
            assert [(result.applied, result.stale) for result in results] == [expected] * 2

    def update_priorities(self):
        self._by_id("update_priorities", self._numbers(4), self._priorities(4, fit=False))

    def update(self):
        name = self._random.choice(["obs", "action", "reward"])
        self._by_id("update", self._numbers(4), {name: self._columns(4, fit=False)[name]})

    def delete(self):
        self._by_id("delete", self._numbers(2))

    def configure(self):
        options = dict(self._random.sample(list(self._choose(CHANGEABLE).items()), 5))
        options |= self._random.choice([{}, {}, *LIMITERS])
        self._both(
            lambda: self._model.config.update(options),
            lambda _, buffer: buffer.configure(**options),
        )

    def clear(self):
        self._both(self._model.clear, lambda _, buffer: buffer.clear())

    def snapshot(self):
        self._snapshots.append(self._both(self._model.snapshot, lambda _, b: b.snapshot()))

    def restore(self):
        modelled, snapshots = self._random.choice(self._snapshots)
        self._new_writers()
        self._both(
            lambda: self._model.restore(modelled),
            lambda side, buffer: buffer.restore(snapshots[self._sides.index(side)]),
        )

    def create_again(self):
        for side in self._sides:
            side.close_writers()
            side.client.delete_buffer(side.name)
        self._create(self._model.next_number)

    def _check_contents(self):
        """Through a third client, so that the repeated requests stay next to each other."""
        model = self._model
        for side in self._sides:
            buffer = replayhub.Buffer(self._observer, side.name)
            ids, info = buffer.ids(), buffer.info()
            side.learn_ids(model.items, ids)
            assert {name: getattr(info, name) for name in COUNTERS} == {
                name: model.counters[name] for name in COUNTERS
            }
            if model.items:
                assert_same(side.arrays(buffer.get(ids)), model.get(list(model.items)))

    def check_held_batches(self):
        assert len(self._held) > CALLS // 4
        for batch, as_it_came in self._held:
            assert_same(self._sides[0].arrays(batch), as_it_came)


FREQUENCIES = {
    "sample": 20,
    "sample_neighbours": 3,
    "learn": 15,
    "write": 18,
    "extend": 10,
    "update_priorities": 4,
    "update": 3,
    "delete": 2,
    "configure": 8,
    "clear": 1,
    "snapshot": 2,
    "restore": 3,
    "create_again": 3,
}


@pytest.mark.parametrize("seed", range(4))
def test_repeated_and_first_requests_both_agree_with_the_model(client, seed):
    with replayhub.Client(client.url) as own, replayhub.Client(client.url) as twins:
        driver = Driver(seed, [Repeating(own, "repeating"), FirstTime(twins, "twin")], client)
        for call in random.Random(seed).choices(*zip(*FREQUENCIES.items(), strict=True), k=CALLS):
            print(call)  # Shown if the test fails.
            driver.make(call)
        driver.check_held_batches()
