import math
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

from replayhub import InvalidRequestError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


def test_a_state_dict_comes_back_as_tensors_that_load(client):
    def network():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    trained, fresh = network(), network()
    client.publish("weights", trained.state_dict())
    fresh.load_state_dict(client.fetch("weights").value)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_each_leaf_comes_back_as_the_kind_of_thing_it_was(client):
    client.publish("mixed", {"step": 2**53 + 1, "rate": 0.1, "done": False, "w": (np.ones(2),)})
    value = client.fetch("mixed").value
    assert value.pop("w")[0].tolist() == [1, 1]
    assert repr(value) == repr({"step": 2**53 + 1, "rate": 0.1, "done": False})
    client.publish("bare", np.arange(3))
    assert client.fetch("bare").value.tolist() == [0, 1, 2]


def test_large_arrays_come_back_whole(client):
    rng = np.random.default_rng(0)
    value = {f"w{size}": rng.random(size) for size in (5, 300_000, 7, 1_000_000)}
    client.publish("large", value)
    np.testing.assert_equal(client.fetch("large").value, value)


def test_fetch_waits_for_a_newer_version(client, background):
    # Values outlive their tests on a shared server, so no other test may use this name.
    assert client.fetch("newer", timeout=0) is None
    first = client.publish("newer", {"w": 1})
    assert client.fetch("newer", newer_than=first, timeout=0) is None
    with pytest.raises(
        WaitTimeoutError, match=f"'newer' has not been published again since version {first}"
    ):
        client.fetch("newer", newer_than=first, timeout=0.01)
    pending = background(client.fetch, "newer", newer_than=first)
    second = client.publish("newer", {"w": 2})
    assert (pending.result().version, pending.result().value) == (second, {"w": 2})
    assert second > first


def test_a_bad_name_or_value_is_refused(client):
    with pytest.raises(InvalidRequestError, match=r"published name '\.\./w'"):
        client.publish("../w", {"w": 1})
    endless = []
    endless.append(endless)
    for value, message in [
        ({"w": [None, {1, 2}]}, r"field 'w\.1' is \{1, 2\}"),
        ({"w": {1.5: 1}}, r"key 1\.5 in field 'w' is not allowed"),
        ({"w": [np.ones(1, complex)]}, r"field 'w\.0' has dtype 'complex128'"),
        ([None, endless], "nested more than 64 deep"),
        ([np.ones(1)] * 4096, "4,096 arrays, but the limit is 4,095"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            client.publish("refused", value)
    assert client.fetch("refused", timeout=0) is None


@pytest.mark.parametrize(
    "tree",
    [
        *(None, {}, (), {0: 1, 1: 2}, {"": 2**70}, [1, "a", b"b", True, -0.0, math.nan]),
        [np.ones(2, np.float32), np.ones(2, np.int64)],
        [[np.ones((2, 2)), np.ones(2)], [torch.ones(1), None]],
        {"norms": [[np.ones(2, np.float32), np.zeros(2, np.int32)]], "rows": [[np.ones(1)]] * 2},
        *([[torch.ones(1)], [torch.ones(1)]], [[np.ones(1), np.ones(2)]], [[(1, 2)]], [[()]]),
        {"none": [], "rows": [[], []]},
        {1: [(), [], {}], "1": ([1, 2.5],), -7: {"leaf": 0, "tuple": [], "._metadata": "\ud800"}},
        {"structure": "null", "leaves": (1,)},
        {f"k{n}": n for n in range(5000)},
    ],
)
def test_any_tree_comes_back_with_its_structure(client, tree):
    client.publish("tree", tree)
    assert repr(client.fetch("tree").value) == repr(tree)


def test_named_tuples_and_mappings_come_back_plain(client):
    state, empty = namedtuple("State", "count mu"), namedtuple("Empty", "")
    client.publish("tree", (state(1, OrderedDict({np.int64(2): 3})), empty()))
    assert repr(client.fetch("tree").value) == "((1, {2: 3}), ())"


def test_the_numbers_of_a_list_share_a_type_as_in_the_first_release(client):
    client.publish("tree", {"mixed": [1, 2.5]})
    assert repr(client.fetch("tree").value) == repr({"mixed": [1.0, 2.5]})
