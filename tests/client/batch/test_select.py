"""`Batch.select` and `Batch.missing`, with every kind of field."""

import copy
import pickle

import numpy as np
import pytest
import torch

import replayhub
from replayhub import Field, InvalidRequestError

pytestmark = pytest.mark.also_on_shards

SCHEMA = {
    "x": Field("int64"),
    "obs": {"pair": Field("uint16", (2,))},
    "tokens": Field("int32", (None,)),
    "text": Field("str"),
    "chat": Field("json"),
}
CHATS = [{"role": "user"}, [1, [2.5]], None, "text", 4, [{"a": []}]]


def columns(x):
    return {
        "x": x,
        "obs": {"pair": [[n, n + 10] for n in x]},
        "tokens": [list(range(n)) for n in x],
        "text": ["é" * n for n in x],
        "chat": [CHATS[n] for n in x],
    }


def plain(batch):
    return {
        "x": batch["x"].tolist(),
        "obs": {"pair": batch["obs.pair"].tolist()},
        "tokens": [row.tolist() for row in batch["tokens"]],
        "text": batch["text"],
        "chat": batch["chat"],
    }


@pytest.fixture
def batch(make):
    buffer = make(capacity=6, schema=SCHEMA)
    return buffer.get(buffer.extend(columns(list(range(6))), np.arange(6) + 1))


def test_slices_numbers_and_masks_pick_rows_of_every_kind_of_field(batch):
    odd = [False, True] * 3
    cases = [
        *((slice(1, 3), [1, 2]), (slice(None, None, -2), [5, 3, 1]), (slice(4, 99), [4, 5])),
        *(([5, 0, 0], [5, 0, 0]), ((-1, 2), [5, 2]), (range(2), [0, 1]), ([], [])),
        *((np.array([2], np.uint8), [2]), (torch.tensor([4, 1]), [4, 1])),
        *((odd, [1, 3, 5]), (np.array(odd), [1, 3, 5]), (torch.tensor(odd), [1, 3, 5])),
    ]
    for whole in (batch, batch.torch()):
        for rows, expected in cases:
            part = whole.select(rows)
            assert plain(part) == columns(expected)
            assert part.ids.tolist() == batch.ids[expected].tolist()
            assert part.priorities.tolist() == [n + 1 for n in expected]
            assert type(part["x"]) is type(whole["x"])
            assert part.padded("tokens")[1].sum(axis=1).tolist() == expected


def test_writing_to_a_selection_or_a_join_leaves_the_batch_alone(batch):
    batch.select(slice(2))["x"][:] = -1
    joined = replayhub.concat([batch, batch.select([0])])
    assert plain(joined) == columns([0, 1, 2, 3, 4, 5, 0])
    joined["chat"][0]["role"] = joined["chat"][5][0]["a"] = "changed"
    assert plain(batch) == columns(list(range(6)))


def test_rows_that_are_not_there_or_not_rows_are_refused(batch):
    cases = [
        *(([6], "no row 6 in a batch of 6"), ([0, -7], "no row -7"), (batch.ids, "not ids")),
        (np.array([2**64 - 1], np.uint64), "no row"),
        ([True, False], "the mask has 2 entries, but the batch has 6 rows"),
    ]
    odd = (0, None, "x", [0.0], [[0]], [[0], [1, 2]], {0}, slice(0.5), slice(0, 2, 0), True)
    for rows, message in [*cases, *((rows, "must be a slice") for rows in odd)]:
        with pytest.raises(InvalidRequestError, match=message):
            batch.select(rows)


def test_a_selection_of_windows_keeps_their_masks(make):
    buffer = make()
    buffer.add_episode({"x": [1, 2, 3], "terminated": [False, False, True]})
    windows = buffer.sample(40, sequence_length=2, pad=True)
    last = windows.select(windows["x"][:, 0] == 3)
    assert len(last) > 0
    assert last.mask.tolist() == [[True, False]] * len(last)
    assert last.step_ids[:, 1].tolist() == [-1] * len(last)


def test_a_part_of_an_episode_has_no_returns(make):
    buffer = make()
    buffer.add_episode({"reward": [1.0, 2.0], "terminated": [False, True]})
    with pytest.raises(InvalidRequestError, match="whole episode"):
        next(buffer.episodes()).select([0]).returns(1)


def test_missing_survives_everything_that_is_done_to_a_batch(make):
    schema = {"x": Field("int64"), "score": {"value": Field("float32", late=True)}}
    buffer = make(capacity=6, schema=schema)
    ids = buffer.extend({"x": np.arange(6)})
    buffer.update(ids[::3], {"score": {"value": [7, 8]}})
    batch, expected = buffer.get(ids), [False, True, True, False, True, True]
    assert batch["score.value"].tolist() == [7, 0, 0, 8, 0, 0]
    for each in (batch, copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch.torch()):
        assert each.missing["score.value"].tolist() == expected
        assert each.select([3, 1]).missing["score", "value"].tolist() == [False, True]
        assert replayhub.concat([each, each]).missing["score.value"].tolist() == expected * 2
    assert isinstance(batch.torch().missing["score.value"], torch.Tensor)
    assert buffer.get(ids[::-1], fields="x").missing["score.value"].tolist() == expected[::-1]
    assert list(pickle.loads(pickle.dumps(batch.missing))) == ["score.value"]
    with pytest.raises(KeyError, match="no late field 'x'"):
        batch.missing["x"]

    other = make()
    full = other.get(other.add({"x": 9, "score": {"value": 1.0}}))
    assert full.missing == {}
    for parts in ([full, batch], [full.torch(), batch.torch()]):
        assert replayhub.concat(parts).missing["score.value"].tolist() == [False, *expected]


def test_repeated_samples_still_say_what_is_missing(make):
    """From the third on, like replies would be read by their skeleton."""
    buffer = make(schema={"x": Field("int64"), "reward": Field("float32", late=True)})
    buffer.extend({"x": np.arange(60), "reward": np.ones(60)})
    for _ in range(20):
        assert buffer.sample(3).missing["reward"].tolist() == [False] * 3
