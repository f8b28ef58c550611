"""Flat files in the layouts of other libraries."""

import pickle

import h5py
import numpy as np
import pytest

from harness import chains
from replayhub import InvalidRequestError, SchemaError, StorageError
from replayhub.datasets import load, save

BOTH = pytest.mark.parametrize("name", ["data.h5", "data.npz"])
MARKS = {"is_first": [1, 0, 0, 0], "is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
DREAMER = {"obs": [0, 1, 2, 3], "action": [0, 7, 8, 9], "reward": [0, 10, 20, 30], **MARKS}
RLDS = {"obs": [0, 1, 2, 3], "action": [7, 8, 9, 0], "reward": [10, 20, 30, 0], **MARKS}
DREAMER_3 = RLDS | {"reward": [0, 10, 20, 30]}
THREE_STEPS = {
    "obs": [0, 1, 2],
    "action": [7, 8, 9],
    "reward": [10, 20, 30],
    "next_obs": [1, 2, 3],
    "terminated": [False, False, True],
    "truncated": [False] * 3,
}


@pytest.fixture
def imported(make, stored):
    def imported(path, **options):
        buffer = make()
        summary = load(path, buffer, **options)
        return summary, {key: c.tolist() for key, c in stored(buffer).items()}, buffer

    return imported


def episodes_of(buffer, field="obs"):
    return [episode[field].tolist() for episode in buffer.episodes()]


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@BOTH
@pytest.mark.parametrize(
    ("arrays", "layout", "alignment"),
    [
        (DREAMER, "Dreamer", "arriving"),
        (without(DREAMER, "is_last"), "Dreamer", "arriving"),
        (
            without(DREAMER, *MARKS) | {"reset": [1, 0, 0, 0], "terminal": [0, 0, 0, 1]},
            "Dreamer",
            "arriving",
        ),
        (RLDS, "RLDS", "leaving"),
        (DREAMER_3, "DreamerV3", "arriving"),
    ],
)
def test_a_row_for_the_final_observation(imported, write, caplog, name, arrays, layout, alignment):
    summary, steps, buffer = imported(write(arrays, name))
    assert steps == THREE_STEPS
    assert (summary.layout, summary.alignment, summary.dropped) == (layout, alignment, 0)
    assert episodes_of(buffer) == [[0, 1, 2]]
    assert "alignment='stored'" in caplog.text
    assert "does not tell" not in caplog.text
    assert imported(write(arrays, name), alignment=alignment)[1] == THREE_STEPS


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("alignment", ["arriving", "leaving"])
def test_random_episodes_match_the_steps_that_they_were_written_from(
    imported, write, chunk_rows, caplog, rows, alignment
):
    chunk_rows(rows)
    rng, written, expected = np.random.default_rng(rows), [], []
    for number in range(12):
        count, terminal = rng.integers(0, 6), rng.random() < 0.5
        obs, action, reward = (rng.integers(1, 99, count + more).tolist() for more in (1, 0, 0))
        padded = [[0, *x] if alignment == "arriving" else [*x, 0] for x in (action, reward)]
        for t, row in enumerate(zip(obs, *padded, strict=True)):
            written.append((*row, t == 0, t == count, t == count and terminal))
        for t in range(count):
            ends = [t == count - 1 and flag for flag in (terminal, not terminal)]
            expected.append((number, obs[t], action[t], reward[t], obs[t + 1], *ends))
    path = write(dict(zip(DREAMER, zip(*written, strict=True), strict=True)), "a.npz")
    for options in ({}, {"episodes": [1, 4, 5, 11]}):
        _, steps, _ = imported(path, alignment=alignment, **options)
        wanted = [step[1:] for step in expected if step[0] in options.get("episodes", range(12))]
        assert list(zip(*(steps[key] for key in THREE_STEPS), strict=True)) == wanted
    assert not caplog.text
    assert imported(path)[0].alignment == alignment


def test_stored_keeps_every_row_and_our_exports_are_never_shifted(
    imported, write, tmp_path, caplog
):
    summary, steps, buffer = imported(write(DREAMER), alignment="stored")
    assert (steps, summary.alignment, episodes_of(buffer)) == (DREAMER, "stored", [[0, 1, 2, 3]])
    for format in ("npz", "episodes"):
        save(buffer, tmp_path / "out", format=format)
        assert imported(tmp_path / "out")[1] == DREAMER
        assert imported(tmp_path / "out", alignment="arriving", episodes=[0])[1] == DREAMER
    assert not caplog.text


def test_where_the_data_cannot_tell_the_option_does(imported, write, caplog):
    path = write(DREAMER | {"action": [0, 7, 8, 0], "reward": [0, 10, 20, 0]})
    imported(path)
    assert "does not tell" in caplog.text
    assert "give alignment='leaving' or 'arriving'" in caplog.text
    caplog.clear()
    assert imported(path, alignment="leaving")[1]["action"] == [0, 7, 8]
    assert imported(path, alignment="arriving")[1]["action"] == [7, 8, 0]
    assert not caplog.text


def test_rewards_that_rlds_calls_invalid_are_not_lost_in_silence(imported, write, caplog):
    path = write(RLDS | {"action": [7, 8, 9, 6], "reward": [0, 0, 0, 1]})
    assert imported(path)[1]["reward"] == [0, 0, 0]
    assert "last rows hold rewards, which are lost" in caplog.text
    assert imported(path, alignment="stored")[1]["reward"] == [0, 0, 0, 1]
    caplog.clear()
    imported(write(RLDS | {"action": [7, 8, 9, 6]}))
    assert "does not tell" in caplog.text


TWO_MARKED = {"obs": [0, 1, 5, 6], "action": [6, 7, 8, 9], "reward": [1.0, 2, 10, 20]}
TWO_MARKED |= {"is_first": [1, 0, 1, 0]}
MARK_ROLES = {"terminated": "is_terminal", "truncated": "is_last"}
WHOLE_STEPS = {"next_obs": [1, 2, 6, 7], "is_last": [0, 1, 0, 1], "is_terminal": [0, 1, 0, 0]}


@pytest.mark.parametrize("in_folder", [False, True])
def test_marks_count_beside_next_observations(make, imported, write, caplog, in_folder):
    path = write(TWO_MARKED | WHOLE_STEPS, "e0.npz")
    path = path.parent if in_folder else path
    _, steps, buffer = imported(path)
    assert (steps, episodes_of(buffer)) == (TWO_MARKED | WHOLE_STEPS, [[0, 1], [5, 6]])
    load(path, buffer := make(roles=MARK_ROLES))
    batch = buffer.get(buffer.ids(), n_step=2, gamma=1)
    assert (batch["reward"].tolist(), batch.discounts.tolist()) == ([3, 2, 30, 20], [0, 0, 1, 1])
    assert not caplog.text


def test_marked_episodes_are_cut_where_next_observations_jump(imported, write, caplog):
    arrays = TWO_MARKED | {"next_obs": [1, 2, 6, 7], "is_first": [1, 0, 0, 0]}
    buffer = imported(write(arrays))[2]
    assert buffer.get(buffer.ids(), n_step=2, gamma=1)["reward"].tolist() == [3, 2, 30, 20]
    assert "next_obs is not the obs of the row after" in caplog.text


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("alignment", [None, "leaving", "stored"])
@pytest.mark.parametrize("changes", [{}, {"action": [6, 0, 8, 0], "reward": [1, 0, 10, 0]}])
def test_marks_count_where_no_alignment_fits(
    imported, write, caplog, in_folder, alignment, changes
):
    path = write(TWO_MARKED | changes, "e0.npz")
    _, steps, buffer = imported(path.parent if in_folder else path, alignment=alignment)
    assert episodes_of(buffer) == [[0, 1], [5, 6]]
    assert steps == TWO_MARKED | changes
    assert ("alignment='arriving'" in caplog.text) == (alignment is None)


def test_an_is_terminal_that_discounts_ignore_is_named(make, write, caplog):
    path = write(RLDS | {"reward": [0, 0, 0, 1.0]})

    def discounts(**options):
        load(path, buffer := make(**options), alignment="stored")
        return buffer.get(buffer.ids(), gamma=0.5).discounts.tolist()

    assert discounts(roles=MARK_ROLES) == [0.5] * 3 + [0]
    assert not caplog.text
    assert discounts() == [0.5] * 4
    assert 'roles={"terminated": "is_terminal", "truncated": "is_last"}' in caplog.text


def test_dreamers_own_names_each_get_a_next_one(imported, write):
    arrays = without(DREAMER, "obs") | {"image": [0, 1, 2, 3], "log_score": [5, 6, 7, 8]}
    arrays |= {"discount": [1, 1, 1, 0], "logprob": [0, -1, -2, -3]}
    _, steps, _ = imported(path := write(arrays))
    assert (steps["image"], steps["next_image"]) == ([0, 1, 2], [1, 2, 3])
    assert (steps["discount"], steps["logprob"]) == ([1, 1, 0], [-1, -2, -3])
    assert "next_log_score" not in steps
    _, steps, _ = imported(path, fields={"obs": "image", "next_obs": "next_obs", "a": "action"})
    assert steps == {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "a": [7, 8, 9]}
    renames = {"obs": "image", "next_obs": "next_image", "a": "action"}
    assert imported(path, fields=renames)[1] == steps


def test_images_with_time_as_their_last_axis(imported, write):
    images = np.arange(4 * 2 * 5 * 3, dtype=np.uint8).reshape(4, 2, 5, 3)
    arrays = without(DREAMER, "obs", *MARKS) | {"reset": [1, 0, 0, 0]}
    arrays["image_t"] = np.ascontiguousarray(images.transpose(1, 2, 3, 0))
    assert imported(write(arrays, "a.npz"))[1]["next_image"] == images[1:].tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        DREAMER | {"next_obs": [1, 2, 3, 4]},
        DREAMER | {"is_first": [1, 5, 0, 0]},
        without(DREAMER, *MARKS) | {"reset": [0, 0, 0, 0], "is_last": [0, 0, 0, 1]},
        without(DREAMER, *MARKS) | {"reset": [1, 5, 0, 0]},
    ],
)
def test_a_name_alone_shifts_nothing(imported, write, arrays, caplog):
    assert imported(write(arrays))[1] == arrays
    assert not caplog.text


@pytest.mark.parametrize("marks", [{}, {"step_type": [0, 1, 1, 2]}])
def test_an_unmarked_file_is_shifted_only_as_its_warning_advises(imported, write, caplog, marks):
    arrays = without(DREAMER, *MARKS) | {"discount": [1, 1, 1, 0]} | marks
    path = write(arrays)
    assert imported(path)[1] == arrays
    assert "give alignment='arriving'" in caplog.text
    assert imported(path, alignment="arriving")[1] == THREE_STEPS | {"discount": [1, 1, 0]}
    summary, steps, _ = imported(path, alignment="stored")
    assert (steps, summary.episodes) == (arrays, len(marks))


def test_old_d3rlpy_keeps_its_rewards_unless_asked(imported, write, caplog):
    arrays = {"observations": [0, 1, 2, 3], "actions": [7, 8, 9, 6], "rewards": [0, 10, 20, 30]}
    arrays |= {"terminals": [0, 0, 0, 1], "episode_terminals": [0, 0, 0, 1], "create_mask": False}
    assert imported(write(arrays | {"version": "1.0"}))[0].layout == "plain"
    assert imported(path := write(arrays), alignment="leaving")[1]["reward"] == [0, 10, 20, 30]
    assert imported(path, alignment="arriving")[1] == THREE_STEPS
    assert not caplog.text
    assert imported(path)[1]["reward"] == [0, 10, 20, 30]
    assert "alignment='arriving'" in caplog.text


@pytest.mark.parametrize("rows", [1, 3, 100])
def test_episodes_are_cut_where_next_observations_jump(imported, write, chunk_rows, caplog, rows):
    chunk_rows(rows)
    obs = np.array([0, 1, 2, 10, 11, 12])
    path = write({"obs": obs, "next_obs": obs + 1, "x": obs, "terminals": obs == 12})
    for options in ({}, {"fields": ["x"]}):
        summary, _, buffer = imported(path, **options)
        assert chains(buffer, sequence_length=3) == [[0, 1, 2], [10, 11, 12]]
    assert summary.episodes == 2
    assert "at least 1 step of" in caplog.text
    assert imported(path, alignment="stored")[0].episodes == 1


@BOTH
def test_starts_instead_of_ends(imported, write, name):
    arrays = {"obs": np.arange(6), "actions": np.arange(6), "rewards": np.ones(6)}
    arrays |= {"episode_starts": [1, 0, 0, 1, 0, 0], "episode_returns": [3, 3]}
    summary, steps, buffer = imported(path := write(arrays, name))
    assert summary.reasons == {"episode_returns": "one row for each episode"}
    assert (episodes_of(buffer), buffer.info().recent_returns) == ([[0, 1, 2], [3, 4, 5]], [3, 3])
    assert (steps["terminated"], steps["truncated"]) == ([0] * 6, [0, 0, 1, 0, 0, 1])
    assert imported(path, episodes=[1])[1]["obs"] == [3, 4, 5]
    summary, steps, _ = imported(path, fields=["obs", "next_obs", "truncated"])
    assert (steps["next_obs"], steps["truncated"]) == ([1, 2, 4, 5], [0, 1, 0, 1])
    assert (summary.episodes, summary.dropped) == (2, 2)


@BOTH
@pytest.mark.parametrize(
    ("prefix", "key", "values", "layout"),
    [
        ("", "episode_ends", [2, 2, 6], "diffusion policy"),
        ("data/", "meta/episode_ends", [2, 6], "diffusion policy"),
        ("", "traj_lengths", [2, 4], "DPPO"),
    ],
)
def test_ends_or_lengths_of_episodes(imported, write, name, prefix, key, values, layout):
    arrays = {f"{prefix}state": np.arange(6), f"{prefix}action": np.ones(6)}
    summary, _, buffer = imported(path := write(arrays | {key: values}, name))
    assert (summary.layout, episodes_of(buffer)) == (layout, [[0, 1], [2, 3, 4, 5]])
    assert imported(path, episodes=[1], fields=["obs"])[1] == {"obs": [2, 3, 4, 5]}
    with pytest.raises(SchemaError, match=r"is \[2, 5\], but must .* 6, the number of steps"):
        imported(path := write(arrays | {key: [2, 5]}, name))
    assert imported(path, fields=["obs"])[0].steps == 6


def test_a_folder_of_files_that_list_the_ends_of_their_episodes(imported, write, tmp_path):
    for number in range(2):
        write({"obs": np.arange(4), "action": np.ones(4), "episode_ends": [1, 4]}, f"{number}.npz")
    assert episodes_of(imported(tmp_path)[2]) == [[0], [1, 2, 3]] * 2


IMITATION = {"obs": [0, 1, 2, 10, 11, 12, 13], "acts": np.arange(5), "infos": np.full(5, {})}
IMITATION |= {"indices": [2], "terminal": [True, False]}


def test_split_points(imported, write):
    summary, steps, buffer = imported(path := write(IMITATION, "a.npz"))
    assert (summary.layout, summary.skipped) == ("imitation", ["infos"])
    assert episodes_of(buffer, "next_obs") == [[1, 2], [11, 12, 13]]
    assert (steps["terminated"], steps["truncated"]) == ([0, 1, 0, 0, 0], [0, 0, 0, 0, 1])
    _, steps, _ = imported(path, fields=["obs", "acts"], episodes=[1])
    assert steps == {"obs": [10, 11, 12], "action": [2, 3, 4]}
    with pytest.raises(SchemaError, match="never unpickled"):
        imported(path, fields=["infos"])
    one = {"obs": [0, 1, 2], "acts": [5, 6], "indices": np.cumsum([]), "terminal": [True]}
    assert imported(write(one, "b.npz"))[1]["next_obs"] == [1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [6]}, "ascending whole numbers from 0 to 5"),
        ({"indices": [1.5]}, "ascending whole numbers"),
        ({"obs": np.arange(6)}, "'obs' has 6 rows, but the episodes have 7"),
    ],
)
def test_split_points_that_do_not_add_up(imported, write, changes, message):
    with pytest.raises(SchemaError, match=message):
        imported(write(IMITATION | changes, "a.npz"))


@pytest.mark.parametrize("flag", [[1, 0], [0, 0.5, 0, 1], np.full(4, {})])
def test_a_flag_that_is_left_out_is_no_reason_to_refuse(imported, write, flag, caplog):
    path = write({"obs": np.arange(4), "terminals": flag}, "a.npz")
    with pytest.raises(SchemaError, match="'terminals'"):
        imported(path)
    assert imported(path, fields=["obs"])[1] == {"obs": [0, 1, 2, 3]}
    assert "do not divide its rows into episodes" in caplog.text


def test_two_spellings_of_a_flag_can_both_be_left_out(imported, write):
    path = write({"obs": np.arange(4), "terminal": [0, 1, 0, 0], "terminals": [0, 0, 0, 1]})
    assert episodes_of(imported(path, fields=["obs"])[2]) == [[0, 1], [2, 3]]


def tianshou(write, x, attributes, after=True, **root):
    x = np.array(x)
    slots = {"obs/x": x, "act": x, "rew": x * 1.0, "terminated": x == 4, "truncated": x < 0}
    slots |= {"done": x == 4, "info/note": np.frombuffer(pickle.dumps([None]), np.byte)}
    slots |= {"obs_next/x": x + 1} if after else {}
    path = write(
        {f"_meta/{k}": v for k, v in slots.items()} | {"_indices": np.arange(len(x))} | root
    )
    with h5py.File(path, "a") as file:
        file.attrs.update(attributes, maxsize=len(x))
        file["_meta/info/note"].attrs["__data_type__"] = "pickled_ndarray"
    return path


@pytest.mark.parametrize("index", ["_index", "_insertion_idx"])
@pytest.mark.parametrize(
    ("slots", "size", "at", "expected"),
    [
        ([1, 2, 3, 4, 5, 0, 0, 0], 5, 5, range(1, 6)),
        ([9, 10, 3, 4, 5, 6, 7, 8], 8, 2, range(3, 11)),
    ],
)
def test_tianshous_ring_arrives_oldest_first(make, stored, write, index, slots, size, at, expected):
    summary = load(tianshou(write, slots, {"_size": size, index: at}), buffer := make())
    assert stored(buffer)["obs"]["x"].tolist() == list(expected)
    assert (summary.layout, summary.episodes) == ("Tianshou", 2)
    assert summary.skipped == ["info/note", "_indices"]


def test_tianshous_rings_for_each_environment_are_not_joined(make, stored, write):
    root = {"_offset": [0, 4, 8], "_lengths": [4, 0, 3], "last_index": [0, 4, 10]}
    slots = [15, 12, 13, 14, 0, 0, 0, 0, 2, 3, 4, 0]
    load(tianshou(write, slots, {"_size": 0, "_index": 0}, after=False, **root), buffer := make())
    assert stored(buffer)["obs"]["x"].tolist() == [12, 13, 14, 2, 3, 4]
    assert stored(buffer)["next_obs"]["x"].tolist() == [13, 14, 15, 3, 4, 4]
    with pytest.raises(InvalidRequestError, match="it holds no steps"):
        load(tianshou(write, [], {"_size": 0, "_index": 0}), make())
    with pytest.raises(SchemaError, match="9 of 4 slots"):
        load(tianshou(write, slots, {}, **root | {"_lengths": [9, 0, 3]}), make())


def test_episodes_of_a_flat_file_are_numbered_from_0(imported, write):
    x = np.arange(10)
    path = write({"obs": x, "terminals": np.isin(x, [2, 9]), "timeouts": x == 6})
    summary, steps, _ = imported(path, episodes=np.array([2, 1]))
    assert (steps["next_obs"], summary.dropped) == ([4, 5, 6, 8, 9, 9], 1)
    assert imported(path, alignment="stored")[1]["obs"] == x.tolist()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (DREAMER, {"episodes": [1]}, "no episode 1: its 1 are numbered from 0 to 0"),
        ({"x": [1]}, {"episodes": [0]}, "no episode 0: it has no episodes"),
        (DREAMER, {"episodes": "train"}, "it has no splits"),
        *((DREAMER, {"episodes": bad}, "must be a list") for bad in ([], 3, [-1], [0.5], [True])),
        (DREAMER, {"alignment": "left"}, "must be 'leaving', 'arriving' or 'stored'"),
        (DREAMER | {"next_obs": [1, 2, 3, 4]}, {"alignment": "arriving"}, "a whole step already"),
        ({"x": [1, 2]}, {"alignment": "arriving"}, "no action or reward to align"),
    ],
)
def test_options_that_do_not_fit_are_refused(write, arrays, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        load(write(arrays), None, dry_run=True, **options)


def test_the_checksum_covers_rows_that_are_left_out(write):
    x = np.arange(40_000)
    path = write({"obs": x + 0.5, "terminals": x % 100 == 99}, "a.npz")
    path.write_bytes(path.read_bytes().replace(np.float64(3.5).tobytes(), bytes(8), 1))
    with pytest.raises(StorageError, match="damaged"):
        load(path, None, dry_run=True, episodes=[0])
