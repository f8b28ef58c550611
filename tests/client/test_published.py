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
    assert client.fetch("policy", timeout=0) is None
    first = client.publish("policy", {"w": 1})
    assert client.fetch("policy", newer_than=first, timeout=0) is None
    with pytest.raises(
        WaitTimeoutError, match=f"'policy' has not been published again since version {first}"
    ):
        client.fetch("policy", newer_than=first, timeout=0.01)
    pending = background(client.fetch, "policy", newer_than=first)
    second = client.publish("policy", {"w": 2})
    assert (pending.result().version, pending.result().value) == (second, {"w": 2})
    assert second > first


def test_a_bad_name_or_value_is_refused(client):
    with pytest.raises(InvalidRequestError, match=r"published name '\.\./w'"):
        client.publish("../w", {"w": 1})
    with pytest.raises(InvalidRequestError, match="field 'w' is None"):
        client.publish("w", {"w": None})


def test_a_list_of_arrays_is_refused_instead_of_being_stacked(client):
    with pytest.raises(InvalidRequestError, match="in a tuple or a dict"):
        client.publish("layers", [np.ones(2, np.float32), np.ones(2, np.int64)])
