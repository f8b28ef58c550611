"""Files as other people write them."""

import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest

from harness import chains, flip_byte
from replayhub import Field, InvalidRequestError, SchemaError, StorageError
from replayhub.datasets import Summary, load

BOTH = pytest.mark.parametrize("name", ["data.h5", "data.npz"])


def flags(count, *true):
    return np.isin(np.arange(count), true)


def d4rl(**changes):
    """Three episodes: 0-2 terminates, 3-6 times out, and 7-9 is unfinished."""
    x = np.arange(10)
    columns = {
        "observations": x.astype(np.float32),
        "actions": x,
        "rewards": x / 2,
        "terminals": flags(10, 2),
        "timeouts": flags(10, 6),
    }
    return {key: value for key, value in (columns | changes).items() if value is not None}


def episode(number, start, stop, **more):
    x = np.arange(start, stop)
    return {f"{number}/{k}": v for k, v in {"obs": x, "action": -x, **more}.items()}


def episodes_of(buffer, field="obs"):
    return [episode[field].tolist() for episode in buffer.episodes()]


@BOTH
@pytest.mark.parametrize("rows", [1, 2, 3, 100])
def test_without_next_observations_none_is_taken_across_an_end(
    make, write, stored, chunk_rows, caplog, name, rows
):
    chunk_rows(rows)
    buffer = make()
    summary = load(write(d4rl(), name), buffer)
    batch = stored(buffer)
    assert batch["obs"].tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
    assert batch["next_obs"].tolist() == [1, 2, 2, 4, 5, 6, 8, 9]
    assert batch["terminated"].tolist() == flags(8, 2).tolist()
    assert batch["truncated"].tolist() == flags(8, 5).tolist()
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4, 5]]
    assert buffer.info().recent_returns == [1.5, 6]
    assert (summary.steps, summary.episodes, summary.dropped) == (8, 3, 2)
    assert "drops 2 of the file's 10 rows" in caplog.text


@pytest.mark.parametrize("rows", [1, 3, 5])
def test_compressed_chunks_need_not_line_up_with_ours(make, write, chunk_rows, rows):
    chunk_rows(rows)
    buffer = make()
    load(write(d4rl(terminals=flags(10, 2, 9)), compression="gzip", chunks=(4,)), buffer)
    assert episodes_of(buffer, "next_obs") == [[1, 2, 2], [4, 5, 6], [8, 9, 9]]


@pytest.mark.parametrize("rows", [1, 100])
def test_an_episode_of_one_timed_out_row_goes_and_changes_no_other(
    make, write, stored, chunk_rows, rows
):
    chunk_rows(rows)
    buffer = make()
    load(write(d4rl(terminals=flags(10, 2, 9), timeouts=flags(10, 0, 3, 4, 9))), buffer)
    assert episodes_of(buffer) == [[1, 2], [5, 6, 7, 8, 9]]
    assert stored(buffer)["truncated"].tolist() == flags(7, 6).tolist()


@BOTH
def test_next_observations_are_preferred_and_metadata_is_skipped(make, write, stored, name, caplog):
    after = np.array([1, 2, 20, 4, 5, 6, 60, 8, 9, 10], np.float32)
    extras = {"infos/qpos": np.ones((10, 2), np.float16), "metadata/weights": np.ones(3), "seed": 7}
    buffer = make()
    summary = load(write(d4rl(next_observations=after, **extras), name), buffer)
    assert summary == Summary(
        format="npz" if "npz" in name else "flat",
        steps=10,
        episodes=3,
        skipped=["metadata/weights", "seed"],
    )
    assert stored(buffer)["next_obs"].tolist() == after.tolist()
    assert buffer.info().schema["infos"] == {"qpos": Field("float16", (2,))}
    assert buffer.info().schema["reward"] == Field("float64")
    assert not caplog.text


def test_rows_that_do_not_follow_on_are_pointed_out(make, write, caplog):
    load(write(d4rl(next_observations=np.arange(10, dtype=np.float32))), make())
    assert "at least 7 steps of the file, next_obs is not the obs" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        "Observations ACTIONS Rewards Next_Observations Terminals TimeOuts",
        "obs act rew obs_next terminations truncations",
        "states action reward nextStates terminated truncated",
        "observation acts rews next-obs dones timeouts",
    ],
)
@pytest.mark.parametrize("form", [lambda a: a.astype("f4"), lambda a: a.astype("u1")[:, None]])
def test_usual_spellings_and_forms_arrive_the_same(make, write, stored, names, form):
    x = np.arange(4)
    ends = flags(4, 1, 3) if "dones" in names else flags(4, 1)
    columns = [x, -x, form(x), x + 1, form(ends), form(flags(4, 3))]
    buffer = make()
    load(write(dict(zip(names.split(), columns, strict=True))), buffer)
    assert {key: column.tolist() for key, column in stored(buffer).items()} == {
        "obs": [0, 1, 2, 3],
        "action": [0, -1, -2, -3],
        "reward": [0, 1, 2, 3],
        "next_obs": [1, 2, 3, 4],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
    }
    assert buffer.info().schema["terminated"] == Field("bool")


def test_older_d3rlpy_marks_every_end_in_episode_terminals(make, write, stored):
    buffer = make()
    load(write(d4rl(timeouts=None, episode_terminals=flags(10, 2, 6, 9) * 1.0)), buffer)
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4, 5], [7, 8]]
    assert stored(buffer)["truncated"].tolist() == flags(8, 5, 7).tolist()
    assert "episode_terminals" not in stored(buffer)


def d3rlpy_2(*lengths):
    """As its `dump` writes episodes. The even ones terminate, and observations are pairs."""
    names = np.array([b"observations", b"actions", b"rewards", b"terminated"])
    arrays = {"columns": names, "num_episodes": len(lengths), "version": "2.1"}
    for n, length in enumerate(lengths):
        x = np.arange(length)[:, None] + 10.0 * n
        arrays |= {f"observations_{n}_0": x[:, 0], f"observations_{n}_1": -x}
        arrays |= {f"actions_{n}": x, f"rewards_{n}": x, f"terminated_{n}": n % 2 == 0}
    return arrays


@pytest.mark.parametrize("rows", [2, 100])
def test_d3rlpy_2_has_arrays_for_each_episode(make, write, stored, chunk_rows, rows):
    chunk_rows(rows)
    buffer = make()
    summary = load(write(d3rlpy_2(3, 3, 1, *[0] * 7, 2)), buffer)
    assert episodes_of(buffer, "reward") == [[0, 1, 2], [10, 11], [20], [100, 101]]
    batch = stored(buffer)
    assert batch["next_obs"][0].tolist() == [1, 2, 2, 11, 12, 20, 101, 101]
    assert batch["terminated"].tolist() == flags(8, 2, 5, 7).tolist()
    assert batch["truncated"].tolist() == flags(8, 4).tolist()
    assert (summary.dropped, summary.skipped) == (1, ["columns", "num_episodes", "version"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_episodes": 3}, "num_episodes is 3, but it holds 2"),
        ({"terminated_1": None}, "in episode 1: 'terminated' is either missing"),
        ({"terminated_1": np.ones(4)}, "'terminated_1' must be a scalar"),
        ({"rewards_1": np.ones((3, 1))}, "in episode 1: column 'rewards_1' has 3 rows"),
        ({"actions_1": np.ones((4, 2))}, "'actions_1' holds .* but in earlier episodes"),
    ],
)
def test_a_d3rlpy_2_file_that_does_not_add_up_is_refused(make, write, changes, message):
    arrays = {key: value for key, value in (d3rlpy_2(4, 4) | changes).items() if value is not None}
    with pytest.raises(SchemaError, match=message):
        load(write(arrays), make())


def test_flags_under_next_end_episodes(make, write):
    buffer, ends = make(), flags(4, 1, 3)[:, None]
    load(write({"obs": np.arange(4), "done": flags(4), "next/done": ends}), buffer)
    assert episodes_of(buffer) == [[0, 1], [2, 3]]


@BOTH
def test_rows_without_end_flags_stand_alone(make, write, stored, name):
    buffer = make()
    summary = load(write({"obs": np.arange(5), "states": np.ones(5)}, name), buffer)
    assert (summary.episodes, sorted(stored(buffer).keys())) == (0, ["obs", "states"])
    with pytest.raises(InvalidRequestError, match="stand alone"):
        buffer.sample(1, sequence_length=2)


def test_fields_pick_and_rename_and_the_flags_still_end_episodes(make, write, stored):
    path = write(d4rl(mean=np.ones(3), **{"infos/goal": np.arange(10) * 3}))
    buffer = make()
    load(path, buffer, fields=["actions", "reward", "infos.goal"])
    assert sorted(stored(buffer).keys()) == ["action", "infos", "reward"]
    assert episodes_of(buffer, "action") == [[0, 1, 2], [3, 4, 5, 6]]

    buffer = make()
    load(path, buffer, fields={"obs": "infos/goal", "next_obs": "next_obs", "x": "observations"})
    assert episodes_of(buffer, "next_obs") == [[3, 6, 6], [12, 15, 18]]
    assert episodes_of(buffer, "x") == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(SchemaError, match="no column 'rewrd'; did you mean 'reward'"):
        load(path, make(), fields=["rewrd"])
    with pytest.raises(InvalidRequestError, match="must be a list"):
        load(path, make(), fields="obs")


EITHER = flags(10, 2, 6)


@pytest.mark.parametrize(
    ("changes", "renames", "true_at"),
    [
        ({}, {"dead": "terminals"}, [2]),
        ({}, {"late": "timeouts"}, [5]),
        ({}, {"done": "terminals"}, [2]),
        ({"timeouts": None, "episode_terminals": EITHER}, {"done": "terminals"}, [2]),
        ({"terminals": None, "dones": EITHER}, {"done": "dones"}, [2, 5]),
        ({"terminals": None, "dones": EITHER}, {"over": "dones"}, [2, 5]),
        ({"terminals": None, "dones": flags(10, 2)}, {"done": "dones"}, [2]),
        ({"terminals": None, "dead": flags(10, 2)}, {"done": "dead"}, [2]),
    ],
)
def test_a_renamed_flag_keeps_its_meaning(make, write, stored, changes, renames, true_at):
    buffer = make()
    load(write(d4rl(**changes)), buffer, fields={"next_obs": "next_obs"} | renames)
    assert episodes_of(buffer, "next_obs") == [[1, 2, 2], [4, 5, 6]]
    assert np.flatnonzero(stored(buffer)[next(iter(renames))]).tolist() == true_at


def test_a_renamed_column_that_only_sounds_like_a_flag_ends_nothing(make, write):
    buffer, path = make(), write(d4rl(timeouts=np.arange(10.0), terminals=flags(10, 9)))
    load(path, buffer, fields={"obs": "obs", "seconds": "timeouts"})
    assert episodes_of(buffer) == [list(range(10))]


def test_a_flag_that_keeps_the_files_name_still_ends_episodes(make, write):
    buffer = make(schema={"next_obs": Field("float32"), "terminals": Field("bool")})
    load(write(d4rl()), buffer, fields=["next_obs", "terminals"])
    assert episodes_of(buffer, "next_obs") == [[1, 2, 2], [4, 5, 6]]


def test_a_done_that_roles_call_a_truncation_is_not_taken_for_a_termination(make, write, stored):
    buffer = make(roles={"truncated": "done"})
    load(write(d4rl(terminals=None, timeouts=None, done=EITHER)), buffer)
    assert episodes_of(buffer) == [[0, 1, 2], [3, 4, 5, 6]]
    assert "next_obs" not in stored(buffer)


def test_a_flag_for_each_agent_can_be_left_out_as_the_error_says(make, write):
    path = write(d4rl(terminals=np.zeros((10, 3))))
    with pytest.raises(SchemaError, match="an end flag is one number; to leave it out"):
        load(path, make())
    assert load(path, make(), fields=["obs"]) == Summary(format="flat", steps=10, episodes=0)


def test_files_that_are_easy_to_write_by_mistake_are_refused_with_the_cure(make, write):
    with pytest.raises(InvalidRequestError, match=r"only \['data'\].*savez\(path, \*\*columns"):
        load(write({"data": d4rl()}, "dict.npz"), make())
    with pytest.raises(SchemaError, match="if the group holds many episodes, copy its arrays"):
        load(write({f"train/{name}": array for name, array in d4rl().items()}), make())


def test_fields_settle_two_spellings_of_one_name(make, write, stored):
    path, buffer = write({"obs": np.zeros(2), "Observations": np.ones(2)}), make()
    with pytest.raises(SchemaError, match="'Observations' and 'obs' would both arrive as 'obs'"):
        load(path, buffer)
    load(path, buffer, fields=["Observations"])
    assert stored(buffer)["obs"].tolist() == [1, 1]


def test_the_buffers_own_names_and_roles_are_kept(make, write):
    buffer = make(roles={"terminated": "fell", "reward": "rew"})
    load(write({"x": np.arange(4), "rew": np.ones(4), "fell": flags(4, 1, 3)}), buffer)
    assert (episodes_of(buffer, "x"), buffer.info().recent_returns) == ([[0, 1], [2, 3]], [2, 2])

    schema = {"x": Field("int8"), "done": Field("float32", (1,)), "truncated": Field("bool")}
    buffer = make(schema=schema)
    load(write({"x": np.arange(4), "done": flags(4, 1, 3)}), buffer)
    assert episodes_of(buffer, "done") == [[[0], [1]], [[0], [1]]]


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("prefix", ["", "Episode_", "data/demo_", "run-"])
def test_episode_groups_arrive_by_number_and_empty_ones_are_skipped(
    make, write, chunk_rows, prefix, rows
):
    chunk_rows(rows)
    arrays = {"lengths": np.ones(7)} if "/" not in prefix else {"mask/train": np.ones(7)}
    for number, start, stop in [(10, 7, 8), (2, 2, 7), (3, 0, 0), (1, 0, 2)]:
        arrays |= episode(f"{prefix}{number}", start, stop, next_obs=np.arange(start, stop) + 1)
    path, buffer = write(arrays), make()
    with h5py.File(path, "a") as file:
        file.create_group(f"{prefix}4")
    summary = load(path, buffer)
    assert (summary.format, summary.episodes) == ("episodes", 3)
    assert summary.skipped[0] in ("lengths", "mask")
    assert episodes_of(buffer) == [[0, 1], [2, 3, 4, 5, 6], [7]]
    assert episodes_of(buffer, "next_obs") == [[1, 2], [3, 4, 5, 6, 7], [8]]


def test_an_extra_observation_is_the_last_next_one_and_dtypes_widen(make, write, chunk_rows):
    chunk_rows(2)
    arrays = episode(0, 0, 3, obs=np.arange(4), reward=np.array([0, 0, 1]))
    arrays |= episode(1, 0, 1, obs=np.array([7, 8]), reward=np.array([0.5], np.float32))
    buffer = make()
    load(write(arrays), buffer)
    assert episodes_of(buffer, "next_obs") == [[1, 2, 3], [8]]
    assert episodes_of(buffer, "reward") == [[0, 0, 1], [0.5]]


@BOTH
def test_compressed_transposed_and_big_endian_arrays(make, write, stored, chunk_rows, name):
    chunk_rows(3)
    cube = np.arange(7 * 2 * 3, dtype=">i4").reshape(7, 2, 3)
    arrays = {"a": cube, "b": np.asfortranarray(cube), "c": np.asfortranarray(cube[:, 0])}
    buffer = make()
    load(write(arrays, name, compression="gzip"), buffer)
    assert all(np.array_equal(stored(buffer)[key], array) for key, array in arrays.items())


def test_text_and_rows_of_any_length(make, write, stored):
    words, rows = ["", "a", "café"], [[], [1], [2, 3]]
    path = write({"blob": np.array([b"x", b"\xff", b"yz"])})
    with h5py.File(path, "a") as file:
        file.create_dataset("word", data=words, dtype=h5py.string_dtype())
        tokens = file.create_dataset("tokens", (3,), h5py.vlen_dtype("int32"))
        tokens[1], tokens[2] = rows[1:]
    buffer, other = make(), make()
    load(path, buffer)
    load(write({"word": np.array(words)}, "words.npz"), other)
    assert stored(buffer)["word"] == stored(other)["word"] == words
    assert stored(buffer)["blob"] == [b"x", b"\xff", b"yz"]
    assert [row.tolist() for row in stored(buffer)["tokens"]] == rows


def test_appended_files_are_not_linked_to_each_other(make, write):
    path, buffer = write({"x": np.arange(2), "terminals": flags(2)}), make()
    load(path, buffer)
    load(path, buffer, append=True)
    assert chains(buffer, sequence_length=2, cross_episodes=True) == [[0, 1]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (d4rl(rewards=np.ones(9)), "'rewards' has 9 rows, but 'actions' has 10"),
        (d4rl(timeouts=flags(3)), "'timeouts' has 3 rows"),
        (d4rl(terminals=np.full(10, 0.99)), "'terminals' has the value 0.99, but an end flag"),
        (d4rl(terminals=np.zeros((10, 4))), "'terminals' holds .* an end flag is one number"),
        (d4rl(rewards=1.0), "'rewards' is a scalar"),
        (d4rl(z=np.ones(10, complex)), "'z' has dtype 'complex128'.*fields="),
        (d4rl(z=np.ones(10, "i4,f4")), "'z' has dtype"),
        (d4rl() | episode(0, 0, 10), "ambiguous: '0' looks like an episode.*format="),
        (episode(0, 0, 3) | episode(1, 0, 3, obs=np.ones(5)), "episode '1'.*'obs' has 5 rows"),
        (episode(0, 0, 3) | episode(1, 0, 3, z=np.ones(3)), "episode '1': field 'z' is new"),
        (episode(0, 0, 3) | episode(1, 0, 3, obs=np.ones((3, 2))), "but in earlier episodes"),
        (episode(0, 0, 3, dones=flags(3, 1, 2)), "'dones' is true at step 1 of 3"),
        (episode(0, 0, 0), "holds no steps"),
        ({"seed": 1}, "no array with a row for each step"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(make, write, chunk_rows, arrays, message):
    chunk_rows(2)
    buffer = make()
    with pytest.raises(InvalidRequestError, match=f"cannot import '.*data.h5': .*{message}"):
        load(write(arrays), buffer)
    assert (buffer.info().inserted, buffer.info().schema) == (0, None)


def test_format_settles_an_ambiguous_layout(make, write, stored):
    path, flat, grouped = write(d4rl() | episode(0, 0, 10)), make(), make()
    load(path, flat, format="flat")
    load(path, grouped, format="episodes")
    assert "0.obs" in stored(flat)
    assert sorted(stored(grouped).keys()) == ["action", "obs"]
    with pytest.raises(InvalidRequestError, match="format is 'npz', but it can only be"):
        load(path, make(), format="npz")
    with pytest.raises(InvalidRequestError, match="format is 'hdf5', but must be one of"):
        load(path, make(), format="hdf5")


def test_the_content_tells_the_format_whatever_the_name(make, write, tmp_path):
    assert load(write(d4rl(), "a.npz").rename(tmp_path / "a.h5"), make()).format == "npz"
    assert load(write(d4rl(), "b.h5").rename(tmp_path / "b.npz"), make()).format == "flat"


@BOTH
@pytest.mark.parametrize("damage", ["truncated", "a late byte"])
def test_damage_is_found_before_anything_is_stored(make, write, chunk_rows, name, damage):
    chunk_rows(100)
    noise = np.random.default_rng(0).random((1000, 8))
    path, buffer = (
        write({"x": noise}, name, compression="gzip", chunks=(100, 8)),
        make(capacity=1000),
    )
    if damage == "truncated":
        os.truncate(path, path.stat().st_size - 1000)
    else:
        flip_byte(path, path.stat().st_size - 3000)
    with pytest.raises(StorageError, match="truncated or damaged"):
        load(path, buffer)
    assert buffer.info().inserted == 0


def test_an_npz_member_that_is_too_short_is_refused(make, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(10))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", (tmp_path / "x.npy").read_bytes()[:-8])
    with pytest.raises(StorageError, match=r"72 bytes are not int64 of shape \(10,\)"):
        load(tmp_path / "a.npz", make())


def test_what_is_no_data_set_is_named(make, tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"obs": [1]}))
    (tmp_path / "empty").touch()
    for name, message in [("a.pkl", "neither HDF5"), ("empty", "is empty"), (".", "is a folder")]:
        with pytest.raises(InvalidRequestError, match=message):
            load(tmp_path / name, make())
    with pytest.raises(StorageError, match="No such file"):
        load(tmp_path / "missing.h5", make())


class Tripwire:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_object_arrays_are_never_unpickled(make, write, tmp_path):
    wire = Tripwire(str(tmp_path / "unpickled"))
    path = write({"x": np.arange(2), "infos": np.array([wire, wire]), "config": wire}, "a.npz")
    with pytest.raises(
        SchemaError, match="'infos' holds Python objects, which are never unpickled"
    ):
        load(path, make())
    assert load(path, make(), fields=["x"]).skipped == ["config"]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("way", ["link", "soft link", "virtual", "storage", "episode"])
def test_nothing_is_read_from_another_file(make, write, way):
    other = write({"g/x": np.arange(3)}, "other.h5")
    path = write(episode(0, 0, 3) if way == "episode" else {"a": np.arange(3)})
    with h5py.File(path, "a") as file:
        if way == "virtual":
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(other, "g/x", (3,))
            file.create_virtual_dataset("x", layout)
        elif way == "storage":
            file.create_dataset("x", (3,), "i8", external=[(other, 0, 24)])
        elif way == "soft link":
            file["metadata/out"] = h5py.ExternalLink(other, "g")
            file["x"] = h5py.SoftLink("/metadata/out/x")
        else:
            file["1" if way == "episode" else "x"] = h5py.ExternalLink(other, "g")
    with pytest.raises(InvalidRequestError, match="lies in another file"):
        load(path, make())


def test_links_inside_the_file_are_followed_but_not_in_circles(make, write, stored):
    buffer = make()
    load(write({"metadata/a": np.arange(3), "x": h5py.SoftLink("/metadata/a")}), buffer)
    assert stored(buffer)["x"].tolist() == [0, 1, 2]
    with pytest.raises(SchemaError, match="nested more than"):
        load(write({"x": np.arange(3), "infos/up": h5py.SoftLink("/")}), make())
    with pytest.raises(StorageError, match="circle"):
        load(write({"x": h5py.SoftLink("/y"), "y": h5py.SoftLink("/x")}), make())
