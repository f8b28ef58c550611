"""Twelve steps with a field of every kind. All of a step's values follow from its number, `x`."""

import ml_dtypes
import numpy as np

from replayhub import Field

_OBS = {"camera": Field("uint8", (2, 8, 8)), "state": Field("float32", (3,))}
SCHEMA = {
    "x": Field("int64"),
    "obs": _OBS,
    "action": Field("int16", (2,)),
    "reward": Field("float32"),
    "next_obs": _OBS,
    "terminated": Field("bool"),
    "truncated": Field("bool"),
    "pair": (Field("bfloat16"), Field("uint64")),
    "tokens": Field("int32", (None,)),
    "text": Field("str"),
    "blob": Field("bytes"),
    "turns": Field("str", (None,)),
}
FRAMES = {"obs.camera": 0, "next_obs.camera": 0}
COUNT = 12
# Steps 10 and 11 are an episode that was cut.
EPISODES = [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9]]
LINKS = [[x, x + 1] for x in (0, 1, 3, 4, 5, 7, 8, 10)]


def _obs(x):
    camera = np.arange(64).reshape(8, 8) // 3 + np.stack([x, x + 1], axis=1)[..., None, None]
    return {"camera": camera.astype(np.uint8), "state": np.outer(x, [1, -1, 0.1]).astype("f4")}


def columns(numbers):
    """These steps, as `extend` takes them and as a batch gives them."""
    x = np.array(numbers, np.int64)
    return {
        "x": x,
        "obs": _obs(x),
        "action": np.outer(x, [1, -2]).astype(np.int16),
        "reward": x.astype(np.float32),
        "next_obs": _obs(x + 1),
        "terminated": np.isin(x, [2, 9]),
        "truncated": x == 6,
        "pair": ((x / 2).astype(ml_dtypes.bfloat16), np.uint64(2**64 - 1) - x.astype(np.uint64)),
        "tokens": [np.arange(n, n + n % 4, dtype=np.int32) for n in x],
        "text": ["é" * n for n in x],
        "blob": [bytes(range(n)) for n in x],
        "turns": [[f"turn {n}"] * (n % 3) for n in x],
    }


def create(client, name, **options):
    """A buffer of all the steps, from which step x is drawn in proportion to x + 1."""
    defaults = {"kind": "prioritized", "capacity": 64, "alpha": 1, "epsilon": 0, "seed": 0}
    buffer = client.create_buffer(name, schema=SCHEMA, frames=FRAMES, **defaults | options)
    write(buffer, range(COUNT))
    return buffer


def write(buffer, numbers):
    with buffer.writer() as writer:
        writer.extend(columns(numbers), np.array(numbers) + 1)


def read(buffer):
    """Every item, by `x`."""
    rows = buffer.get(buffer.ids())
    return buffer.get(rows.ids[np.argsort(rows["x"])])


def episodes(buffer):
    return sorted(episode["x"].tolist() for episode in buffer.episodes())


def links(buffer):
    """Every pair of steps that follow one another, whether or not their episode is whole."""
    windows = buffer.sample(2000, sequence_length=2, fields=["x"])
    return np.unique(windows["x"], axis=0).tolist()


def assert_same(found, expected, where="the value"):
    """Equal in nesting, dtypes and values."""
    assert type(found) is type(expected), f"{where} is {found!r}, not {expected!r}"
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), f"{where} has {list(found)}, not {list(expected)}"
        for key, part in expected.items():
            assert_same(found[key], part, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), f"{where} is {found!r}, not {expected!r}"
        for number, part in enumerate(expected):
            assert_same(found[number], part, f"{where}[{number}]")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, where, strict=True)
    else:
        assert found == expected, f"{where} is {found!r}, not {expected!r}"


def assert_steps(batch, numbers=None):
    """The batch holds these steps; by default, those that its `x` names."""
    assert_same(batch.data, columns(batch["x"] if numbers is None else numbers), "the batch")


def goal_steps():
    """One episode that achieves the goals 1, 2 and 3, but wants 9."""
    goals = {"achieved_goal": np.arange(4.0)[:, None], "desired_goal": np.full((4, 1), 9.0)}
    return {
        "obs": {name: goal[:-1] for name, goal in goals.items()},
        "next_obs": {name: goal[1:] for name, goal in goals.items()},
        "reward": np.full(3, -1.0),
    }


def goal_reward(achieved, desired, info):
    return (achieved == desired).all(axis=-1) - 1.0


def assert_final_goals(batch):
    """Every row of `goal_steps` was relabelled with the episode's last goal."""
    assert (batch["obs.desired_goal"] == 3).all()
    assert_same(batch["reward"], np.where(batch["next_obs.achieved_goal"][:, 0] == 3, 0.0, -1.0))
