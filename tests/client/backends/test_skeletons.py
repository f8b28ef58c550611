"""A reply that is read at remembered offsets gives the batch that the decoder would give."""

import itertools
import os
import warnings

import httptools
import ml_dtypes
import msgspec
import numpy as np
import pytest

from replayhub._backends import skeletons
from replayhub._backends.skeletons import KnownSkeletons, join_replies
from replayhub._batch.batch import batch_of
from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.data.dtypes import DTYPE_NAMES
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.tree import flatten, unflatten

pytestmark = pytest.mark.also_on_shards

STATS = messages.ShardStats(300, 300, 300, 2.5, 1.0, 1, 0.4, True, True, None, None)


def rows_of(n=3, seed=0, **more):
    rng = np.random.default_rng(seed)
    items = {("obs", "a"): rng.random((n, 2), np.float32), ("x",): rng.integers(0, 99, n)}
    arrays = [rng.integers(1, 99, n).astype(t) for t in ("i8", "f4", "f8", "f8", "i8")]
    rows = messages.Rows(pack_tree(items), *map(pack, arrays), stale=0)
    return msgspec.structs.replace(rows, **more)


def body_of(rows):
    return memoryview(msgspec.msgpack.encode(rows))


def decoded(body):
    return msgspec.msgpack.decode(body, type=messages.Rows)


def learn(known, body):
    for _ in range(2):
        known.decode(body)


def arrays_of(batch):
    named = {name: getattr(batch, name) for name in messages.PER_ROW_ARRAYS}
    arrays = flatten(batch.data) | named | batch._system_columns
    return {name: array for name, array in arrays.items() if array is not None}


def described(batch):
    arrays = [(name, a.dtype, a.shape, a.tobytes()) for name, a in arrays_of(batch).items()]
    return arrays, batch.stale


def each_with_one_byte_changed(body):
    for position, bit in itertools.product(range(len(body)), (1, 0x80)):
        changed = bytearray(body)
        changed[position] ^= bit
        yield memoryview(changed)


@pytest.fixture
def decodes(monkeypatch):
    """The replies to samples that took the ordinary decoder."""
    calls, decode = [], skeletons.decode
    monkeypatch.setattr(skeletons, "decode", lambda *given: calls.append(given) or decode(*given))
    return calls


def test_a_reply_is_read_only_if_nothing_but_its_values_has_changed():
    rows = rows_of(discounts=pack(np.ones(3)), system_columns={"age": pack(np.arange(3))})
    known, body, read = KnownSkeletons(), body_of(rows), 0
    for _ in range(2):
        assert known.read(body) is None
        known.decode(body)
    for changed in each_with_one_byte_changed(body):
        if (batch := known.read(changed)) is not None:
            assert described(batch) == described(batch_of(decoded(changed)))
            read += 1
    assert read == 2 * 3 * (8 + 8 + 8 + 4 + 8 + 8 + 8 + 8 + 8)


def test_a_shards_reply_may_also_differ_in_its_statistics():
    known, body, masses = KnownSkeletons(), body_of(rows_of(standing=STATS)), set()
    learn(known, body)
    for changed in each_with_one_byte_changed(body):
        if (reply := known.cut(changed)) is not None:
            rows = decoded(changed)
            assert reply.standing == rows.standing
            assert described(join_replies([reply], np.arange(3))) == described(batch_of(rows))
            masses.add(reply.standing.mass)
    assert len(masses) == 1 + 2 * 8


@pytest.mark.parametrize(
    "more",
    [
        {"warnings": ("careful",)},
        {"unsaved": "the disk is full"},
        {"stale": 1},
        {"episodes": messages.EpisodeRows(pack(np.array([3])), None)},
        {"goals": messages.Goals(pack(np.arange(3)), pack(np.ones(3)), ("x",), None, None, None)},
        {"items": pack_tree({("x",): Ragged(np.arange(3), np.array([0, 1, 2]))})},
        {"items": pack_tree({("x",): np.ones((3, 0))})},
        {"items": pack_tree({("x",): np.ones((3, 1 << 15))})},
    ],
)
def test_a_reply_that_is_more_than_small_arrays_always_takes_the_decoder(more):
    known, body = KnownSkeletons(), body_of(rows_of(**more))
    learn(known, body)
    assert known.read(body) is None


def test_only_so_many_skeletons_are_kept(monkeypatch):
    monkeypatch.setattr(skeletons, "_MOST_SKELETONS", 4)
    known, bodies = KnownSkeletons(), [body_of(rows_of(n)) for n in range(1, 12)]
    for body in bodies:
        learn(known, body)
        assert len(known.read(body)) == decoded(body).ids.shape[0]
    assert sum(known.read(body) is not None for body in bodies) <= 4


def steps(count=60):
    x = np.arange(count)
    obs = {"a": np.outer(x, [1, 2, 3]).astype(np.float32), "pair": (x % 2 == 0, -x)}
    return {"x": x, "obs": obs, "next_x": x + 1, "reward": x * 1.0, "done": x % 10 == 9}


def fill(buffer):
    with buffer.writer(batch_size=10) as writer:
        writer.extend(steps(), np.arange(1.0, 61))
    return buffer


def check(batch, n):
    x, obs = batch["x"], batch["obs"]
    assert len(batch) == len(x) == n
    assert np.array_equal(obs["a"], np.outer(x, [1, 2, 3]))
    assert np.array_equal(obs["pair"], (x % 2 == 0, -x))
    assert np.array_equal(batch.priorities, x + 1)
    np.testing.assert_allclose(batch.probabilities, (x + 1) / 1830)
    np.testing.assert_allclose(batch.weights, ((x.min() + 1) / (x + 1)) ** 0.4, rtol=1e-6)


def test_a_learners_steps_need_neither_the_decoder_nor_the_http_parser(make, decodes, monkeypatch):
    buffer = fill(make("prioritized", 300))
    with buffer.batches(32) as batches:
        next(batches)
        monkeypatch.delattr(httptools, "HttpResponseParser")
        for batch in itertools.islice(batches, 50):
            batches.update_priorities(batch.ids, batch.priorities)
            buffer.update_priorities(buffer.sample(32).ids[:0], [])
        monkeypatch.undo()
    # Two for each size of a shard's part.
    assert 2 <= len(decodes) <= 12


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fields": ["obs.pair.1", "x"]},
        {"n_step": 3, "gamma": 0.9, "normalize": "buffer"},
        {"sequence_length": 4, "pad": True, "first_only": ["obs"], "gamma": 0.9},
        {"replace": False},
    ],
)
def test_a_seeded_buffer_gives_the_same_batches_without_skeletons(
    make, monkeypatch, decodes, options
):
    def batches():
        buffer = make("prioritized", 300)
        for start in range(0, 60, 10):
            rows = slice(start, start + 10)
            episode = unflatten({path: column[rows] for path, column in flatten(steps()).items()})
            buffer.add_episode(episode, np.arange(1.0, 61)[rows])
        decodes.clear()
        for n in [1, 9, 12] * 8:
            batch = buffer.sample(n, **options)
            # Each buffer has ids of its own.
            batch.ids = buffer.get(batch.ids)["x"]
            if batch.step_ids is not None:
                batch.step_ids = batch.step_ids >= 0
            yield described(batch)

    remembered, decoded_first = list(batches()), len(decodes)
    monkeypatch.setattr(skeletons, "LARGE_BYTES", 0)
    assert remembered == list(batches())
    assert decoded_first < len(decodes)


def test_a_batch_is_the_learners_own(make):
    buffer = fill(make("prioritized", 300))
    with buffer.batches(16) as batches:
        held = [batch for _ in range(20) for batch in (next(batches), buffer.sample(16))]
    for batch in held:
        check(batch, 16)
        for array in arrays_of(batch).values():
            assert (array.flags.owndata, array.flags.aligned) == (True, True)
            array[...] = 0
        batch.data.clear()
    check(buffer.sample(16), 16)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_every_dtype_is_read(make, dtype):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    buffer, values = make(), (np.arange(30).reshape(6, 5) % 7).astype(dtype)
    buffer.extend({"x": np.arange(6), "v": values, "one": values[:, :1]})
    for n in [1, 7] * 10:
        batch = buffer.sample(n)
        assert batch["v"].dtype == batch["one"].dtype == values.dtype
        assert np.array_equal(batch["v"], values[batch["x"]])
        assert np.array_equal(batch["one"], values[batch["x"], :1])


def test_a_new_buffer_of_the_same_name_is_not_read_as_the_old_one(client):
    # The replies of all of these have the same length.
    schemas = [
        {"a": np.ones((2, 3), "int32"), "b": np.full(1, 2, "int64")},
        {"a": np.ones((3, 2), "int32"), "b": np.full(1, 2, "int64")},
        {"a": np.ones((3, 1), "int64"), "b": np.full(2, 2, "int32")},
        {"b": np.ones((3, 1), "int64"), "a": np.full(2, 2, "int32")},
    ]
    buffer = client.create_buffer("again", capacity=30)
    for item in schemas * 2:
        client.delete_buffer("again")
        client.create_buffer("again", capacity=30).add(item)
        for _ in range(4):
            for name, column in buffer.sample(4).items():
                assert column.dtype == item[name].dtype
                assert np.array_equal(column, [item[name]] * 4)


def test_threads_share_a_buffer_while_they_ask_for_different_things(make, background):
    buffer = make("prioritized", 300)
    buffer.extend({"x": np.arange(60), "a": np.arange(60) + 100, "b": np.arange(60) + 200})

    def ask(name, offset):
        for n in [5, 5, 6] * 30:
            batch = buffer.sample(n, fields=["x", name])
            assert (len(batch), set(batch.keys())) == (n, {"x", name})
            assert np.array_equal(batch[name], batch["x"] + offset)

    for learner in [background(ask, *own) for own in [("a", 100), ("b", 200)] * 2]:
        learner.result()


def test_a_forked_child_numbers_its_requests_on_its_own(make):
    buffer = fill(make("prioritized", 300))
    ids = buffer.ids()

    def train():
        for _ in range(5):
            batch = buffer.sample(8)
            check(batch, 8)
            assert buffer.update_priorities(ids[:1], buffer.get(ids[:1]).priorities).applied == 1

    train()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            train()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    train()
    info = buffer.info()
    assert (info.sampled, info.priority_updates) == (3 * 5 * 8, 3 * 5)
