"""Other people's files with an end flag for each agent."""

import numpy as np
import pytest

from replayhub import InvalidRequestError, SchemaError
from replayhub.datasets import load

DONES = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 1], [1, 1]])
STEPS = {"obs": np.arange(6), "rewards": np.ones((6, 2))}


def episodes_of(buffer, field="obs"):
    return [episode[field].tolist() for episode in buffer.episodes()]


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("dones", [DONES, DONES[..., None] * 1.0])
def test_an_episode_ends_when_every_agent_has(make, stored, write, chunk_rows, rows, dones):
    chunk_rows(rows)
    load(path := write(STEPS | {"dones": dones}), buffer := make())
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4, 5]]
    assert stored(buffer)["terminated"].tolist() == DONES.tolist()
    assert buffer.get(buffer.ids()[:1], n_step=5, gamma=1)["reward"].tolist() == [[2, 3]]
    load(path, buffer := make(), fields=["obs"], episodes=[1])
    assert episodes_of(buffer) == [[3, 4, 5]]
    with pytest.raises(InvalidRequestError, match="axis of agents, so its rows cannot be shifted"):
        load(path, make(), alignment="arriving")


def test_a_shared_time_limit_terminates_no_agent(make, stored, write):
    arrays = STEPS | {"dones": DONES, "timeouts": np.arange(6) == 2}
    load(write(arrays), buffer := make())
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4, 5]]
    assert stored(buffer)["terminated"][[1, 2, 5]].tolist() == [[1, 0], [0, 0], [1, 1]]


def test_each_group_is_an_episode_of_all_agents(make, write):
    arrays = {}
    for name, rows in enumerate([slice(3), slice(3, 5)]):
        arrays |= {f"{name}/{key}": a[rows] for key, a in (STEPS | {"dones": DONES}).items()}
    load(write(arrays), buffer := make())
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4]]
    with pytest.raises(SchemaError, match="'dones' is true at step 2 of 6"):
        load(write({f"0/{key}": a for key, a in (STEPS | {"dones": DONES}).items()}), make())


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"dones": np.eye(6)[:, 1:3]}, "turns false again in row 2"),
        ({"dones": DONES * 0}, "never all true"),
        ({"dones": DONES * 2}, "not all 0 or 1"),
        ({"dones": DONES, "timeouts": np.zeros((6, 3))}, "differ in shape"),
        ({"dones": DONES, "terminals": DONES.all(axis=1)}, "terminates them all"),
    ],
)
def test_flags_that_are_not_those_of_agents(make, write, chunk_rows, flags, reason):
    chunk_rows(2)
    with pytest.raises(SchemaError, match=f"not the flags of agents, since .*{reason}"):
        load(path := write(STEPS | flags), make())
    assert load(path, make(), fields=["obs", "rewards"]).steps == 6
