"""Sets that the minari package writes, and ours as it reads them."""

import json
import os
import shutil
import warnings
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import is_image_space
from minari.namespace import create_namespace, list_local_namespaces

from replayhub import Field, SchemaError, StorageError
from replayhub.datasets import load, save
from replayhub.protocol.data.tree import flatten

DOOR = Path(os.environ.get("MINARI_DOOR_HUMAN", ""))
PARTS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")

OBSERVATIONS = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(-1, 1, (2, 3), np.float64)]),
    goal=spaces.Text(5),
)


def episode(rng, length, *, terminated):
    rows, last = length + 1, np.arange(length) == length - 1
    return EpisodeBuffer(
        observations={
            "camera": rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8),
            "pair": (rng.integers(9, size=rows), rng.random((rows, 2, 3))),
            "goal": [f"go{n}" for n in range(rows)],
        },
        actions=rng.random((length, 2), np.float32),
        rewards=rng.random(length),
        terminations=last & terminated,
        truncations=last & (not terminated),
        infos={"force": rng.random((rows, 2, 2))},
    )


@pytest.fixture
def written(tmp_path, monkeypatch):
    """The folder of a set that minari wrote."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def written(**options):
        rng = np.random.default_rng(0)
        episodes = [episode(rng, 1 + n % 4, terminated=n % 2 == 0) for n in range(11)]
        with warnings.catch_warnings(action="ignore"):
            minari.create_dataset_from_buffers(
                "theirs-v0",
                episodes,
                observation_space=OBSERVATIONS,
                action_space=spaces.Box(0, 1, (2,)),
                **options,
            )
        return tmp_path / "theirs-v0"

    return written


def as_minari_reads(folder):
    return [
        {
            path: (np.asarray(column).dtype, np.asarray(column).tolist())
            for path, column in flatten({part: getattr(episode, part) for part in PARTS}).items()
        }
        for episode in minari.MinariDataset(folder / "data").iterate_episodes()
    ]


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_a_set_goes_through_a_buffer_unchanged(make, written, tmp_path, chunk_rows, form, jpeg):
    chunk_rows(3)
    folder, buffer = written(data_format=form, jpeg_encoding=jpeg), make()
    summary = load(folder, buffer)
    assert (summary.format, summary.episodes, summary.steps) == ("minari", 11, 26)
    assert " ".join(sorted(buffer.info().schema)) == (
        "action infos next_infos next_obs obs reward terminated truncated"
    )
    save(buffer, tmp_path / "ours-v1", format="minari")
    assert as_minari_reads(tmp_path / "ours-v1") == as_minari_reads(folder)
    ours = minari.load_dataset("ours-v1")
    assert (ours.spec.dataset_id, ours.total_steps) == ("ours-v1", 26)
    assert ours.observation_space["goal"].contains("go4")


def test_any_way_into_a_set_gives_the_same_and_builds_no_environment(make, written, tmp_path):
    folder = written()
    alone = shutil.copy(folder / "data/main_data.hdf5", tmp_path / "renamed.h5")
    (folder / "data/metadata.json").write_text(
        json.dumps({"env_spec": json.dumps({"id": "X-v0", "entry_point": "no_such_module:X"})})
    )
    for path in (folder, folder / "data", folder / "data/main_data.hdf5", alone):
        buffer = make()
        assert load(path, buffer).format == "minari"
        assert buffer.info().schema["obs"]["camera"] == Field("uint8", (32, 32, 3))


def test_a_set_that_lacks_an_episode_is_refused(make, written):
    folder = written(data_format="arrow")
    shutil.rmtree(folder / "data/4")
    with pytest.raises(StorageError, match=r"holds 10 episodes, .* total_episodes 11"):
        load(folder, make())


STEPS = {"obs": [0, 1, 2], "action": [0, 0, 0], "reward": [1, 1, 1], "next_obs": [1, 2, 3]}


def test_flags_that_a_buffer_lacks_are_supplied_for_minari(make, tmp_path):
    buffer = make()
    buffer.add_episode(STEPS | {"done": [False, False, True]})
    buffer.add_episode(STEPS | {"done": [False] * 3})
    save(buffer, tmp_path / "my set", format="minari")
    ours = minari.MinariDataset(tmp_path / "my set/data")
    assert ours.spec.dataset_id == "my_set-v0"
    assert [(e.terminations[-1], e.truncations[-1]) for e in ours] == [(True, False), (False, True)]


def exported(make, folder, obs=range(2)):
    buffer = make()
    obs = np.asarray(obs)
    buffer.add_episode({"obs": obs[:1], "action": [0], "reward": [1], "next_obs": obs[1:]})
    folder.parent.mkdir(parents=True, exist_ok=True)
    save(buffer, folder, format="minari")
    return json.loads((folder / "data/metadata.json").read_text())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((64, 64, 3), "uint8"),
        ((32, 32), "uint8"),
        ((31, 64, 3), "uint8"),
        ((4, 84, 84), "uint8"),
        ((32, 32, 3, 2), "uint8"),
        ((64,), "uint8"),
        ((64, 64, 3), "int16"),
    ],
)
def test_only_a_set_with_images_needs_a_minari_that_leaves_them_plain(make, tmp_path, shape, dtype):
    obs = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=dtype)
    version = exported(make, tmp_path / "pix-v0", obs)["minari_version"]
    ours = minari.MinariDataset(tmp_path / "pix-v0/data")
    assert version == ("0.5.4" if is_image_space(ours.observation_space) else "0.5.0")
    np.testing.assert_array_equal(ours[0].observations, obs)


def test_images_in_a_set_that_names_an_older_minari_still_import(make, stored, tmp_path):
    obs = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    metadata = exported(make, tmp_path / "pix-v0", obs) | {"minari_version": "0.5.0"}
    (tmp_path / "pix-v0/data/metadata.json").write_text(json.dumps(metadata))
    load(tmp_path / "pix-v0", buffer := make())
    np.testing.assert_array_equal(stored(buffer)["next_obs"], obs[1:])


@pytest.mark.parametrize("root", ["named", "linked", "default"])
@pytest.mark.parametrize("name", ["pix-v0", "me/pix-v0", "lab/arm/pix-v12"])
def test_minari_lists_a_set_under_its_namespace(make, tmp_path, monkeypatch, caplog, root, name):
    folder = tmp_path / ".minari/datasets"
    monkeypatch.setenv("HOME", str(tmp_path if root == "default" else tmp_path / "elsewhere"))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    if root == "linked":
        (tmp_path / "link").symlink_to(folder)
    if root != "default":
        given = folder if root == "named" else tmp_path / "link"
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(given))
    exported(make, folder / name)
    assert list(minari.list_local_datasets()) == [name]
    assert minari.load_dataset(name).spec.dataset_id == name
    assert list_local_namespaces() == sorted(map(str, Path(name).parents[:-1]))
    assert not caplog.text


def test_a_namespace_is_known_by_its_file_which_stays_as_it_is(make, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        create_namespace("me", "mine")
    assert exported(make, tmp_path / "me/pix-v0")["dataset_id"] == "me/pix-v0"
    assert "mine" in (tmp_path / "me/namespace_metadata.json").read_text()
    assert exported(make, tmp_path / "other/pix-v0")["dataset_id"] == "pix-v0"


@pytest.mark.parametrize("name", ["pix", "my sets/pix-v0", "a/pix-v0"])
def test_a_place_that_minari_cannot_list_is_named(make, tmp_path, monkeypatch, caplog, name):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    exported(make, tmp_path / name)
    assert f"{name!r} lies in Minari's folder, but is not a Minari id" in caplog.text
    assert minari.MinariDataset(tmp_path / name / "data").spec.dataset_id == "pix-v0"


LAST = np.array([False, False, True])
INFOS = {"infos": {"dead": np.zeros(3, bool)}, "next_infos": {"dead": LAST}}


@pytest.mark.parametrize(
    ("roles", "more", "expected"),
    [
        ({"terminated": "dead"}, {"dead": LAST}, (1, True, False)),
        ({"terminated": "next_infos.dead"}, INFOS, (1, True, False)),
        ({"truncated": "done"}, {"done": LAST}, (1, False, True)),
        ({"reward": "paid.sum"}, {"paid": {"sum": np.full((3, 1), 5.0)}}, (5, False, True)),
    ],
)
def test_minari_gets_the_reward_and_flags_that_roles_name(
    make, stored, tmp_path, roles, more, expected
):
    buffer, again = make(roles=roles), make(roles=roles)
    buffer.add_episode(STEPS | more)
    save(buffer, tmp_path / "set", format="minari")
    (ours,) = minari.MinariDataset(tmp_path / "set/data")
    assert (ours.rewards[-1], ours.terminations[-1], ours.truncations[-1]) == expected
    load(tmp_path / "set", again)
    np.testing.assert_equal(stored(again).data, stored(buffer).data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "needs the field 'reward'"),
        ({"next_obs": [1, 5, 3]}, "'obs' of step 2 is not the 'next_obs' of the step before"),
        ({"next_obs": [1.0, 2.0, 3.0]}, "'obs' and 'next_obs' differ"),
        ({"action": [[1], [], [2, 3]]}, "'action' is .* which Minari has no space for"),
        ({"action": ["a", "\0", "b"]}, "which Minari's text cannot"),
        ({"reward": np.ones((3, 2))}, "'reward' is not one number"),
    ],
)
def test_what_minari_cannot_hold_is_refused_by_name(make, tmp_path, chunk_rows, changes, message):
    chunk_rows(2)
    buffer = make()
    buffer.add_episode({k: v for k, v in (STEPS | changes).items() if v is not None})
    with pytest.raises(SchemaError, match=f"{message}.*use the format 'episodes'"):
        save(buffer, tmp_path / "out", format="minari")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not DOOR.name, reason="MINARI_DOOR_HUMAN names no copy of D4RL/door/human-v2")
def test_human_demonstrations_of_the_door_task(make, stored, tmp_path):
    buffer = make(capacity=6729)
    load(DOOR, buffer)
    assert (buffer.info().episodes, len(buffer)) == (25, 6729)
    assert stored(buffer)["reward"].sum() == pytest.approx(20_070.33, abs=0.005)
    save(buffer, tmp_path / "door-v0", format="minari")
    assert as_minari_reads(tmp_path / "door-v0") == as_minari_reads(DOOR)
