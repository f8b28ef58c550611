"""A call that works, but very likely does not do what was meant, is named once."""

import re

import httpx
import numpy as np
import pytest

import replayhub
from replayhub_server.cli import main

pytestmark = pytest.mark.also_on_shards

N_STEP = {"n_step": 3, "gamma": 0.5}
READERS = {
    "n_step": lambda buffer: buffer.sample(8, **N_STEP),
    "windows": lambda buffer: buffer.sample(8, sequence_length=2),
    "padded": lambda buffer: buffer.sample(8, sequence_length=2, pad=True),
    "batches": lambda buffer: next(buffer.batches(8, sequence_length=2)),
    "sample_episodes": lambda buffer: buffer.sample_episodes(1),
    "hindsight": lambda buffer: buffer.sample(
        8, hindsight=replayhub.Hindsight(lambda achieved, desired, info: achieved)
    ),
}


def steps(times):
    """One episode, in which the observation is the time."""
    times = np.asarray(times, np.float32)
    return {
        "obs": {"achieved_goal": times, "desired_goal": times * 0},
        "next_obs": {"achieved_goal": times + 1, "desired_goal": times * 0},
        "reward": times * 0 + 1,
        "terminated": times == times[-1],
    }


def episode_of(obs, next_obs, **others):
    ends = np.arange(len(obs)) == len(obs) - 1
    return {"obs": obs, "next_obs": next_obs, "reward": ends * 1.0, "done": ends, **others}


@pytest.fixture
def named(caplog):
    """The one warning so far, which must also be the buffer's one problem."""

    def named(buffer):
        (warning,) = caplog.messages
        (problem,) = buffer.info().problems
        # Each shard has examples of its own.
        assert re.sub(r"\d+", "", problem) == re.sub(r"\d+", "", warning)
        assert repr(buffer.name) in warning
        return warning

    return named


@pytest.fixture
def quiet(caplog):
    return lambda buffer: (caplog.messages, buffer.info().problems) == ([], [])


@pytest.mark.parametrize("reader", [*READERS, "episodes"])
def test_stand_alone_items_among_linked_steps_are_counted(make, named, quiet, reader):
    buffer = make(capacity=1200)
    ids = np.concatenate([buffer.extend(steps(range(250))) for _ in range(4)])
    buffer.add_episode(steps(range(10)))
    buffer.sample(8, gamma=0.5)
    assert quiet(buffer)
    for _ in range(5):
        READERS.get(reader, replayhub.Buffer.episodes)(buffer)
    assert "1,000 stand-alone items" in named(buffer)
    assert "add_episode()" in named(buffer)
    assert "1,000 stand-alone items" in buffer.info().problems[0]
    buffer.delete(ids)
    assert buffer.info().problems == []


def test_a_problem_is_heard_in_the_middle_of_a_run_and_only_by_its_caller(
    make, client, named, caplog
):
    buffer = make()
    buffer.add_episode(steps(range(10)))
    for _ in range(5):
        buffer.sample(8, sequence_length=2)
    buffer.extend(steps([0]))
    buffer.sample(8, sequence_length=2)
    assert "1 stand-alone item," in named(buffer)
    with replayhub.Client(client.url) as other:
        other.buffer(buffer.name).sample(8)
    assert len(caplog.messages) == 1
    buffer.clear()
    assert buffer.info().problems == []


@pytest.mark.parametrize("reader", [*READERS, "episodes"])
def test_linked_steps_that_do_not_follow_on_are_named(make, named, reader):
    buffer = make()
    ids = buffer.add_episode(steps([3, 4, 20, 21]))
    for _ in range(3):
        READERS.get(reader, replayhub.Buffer.episodes)(buffer)
    assert "at 1 of 3 links" in named(buffer)
    assert f"{ids[1]} and {ids[2]}" in named(buffer)
    buffer.delete(ids)
    assert buffer.info().problems == []


@pytest.mark.parametrize(
    ("state", "after", "options"),
    [
        ("obs", "next_obs", {"frames": {"obs": 0, "next_obs": 0}}),
        ("s", "next_s", {}),
        ("observation", "next_obs", {}),
        ("state", "end_state", {"roles": {"next": ["end_state"]}}),
        ("s", "s2", {"roles": {"next": ["s2"]}}),
        ("image", "new_image", {"roles": {"next": ["new_image"]}}),
    ],
)
def test_a_jump_is_found_in_frames_and_under_other_names(make, named, quiet, state, after, options):
    frames = np.random.default_rng(0).integers(256, size=(24, 8, 8), dtype=np.uint8)
    stacks = np.stack([frames[t : t + 4] for t in range(21)])
    buffer = make(**options)

    def store(times):
        ends = times == times[-1]
        buffer.add_episode(
            {state: stacks[times], after: stacks[times + 1], "reward": ends * 1.0, "done": ends}
        )
        buffer.sample(8, **N_STEP)

    store(np.arange(20))
    assert quiet(buffer)
    store(np.array([0, 1, 2, 4, 5]))
    assert f"{after!r} is not the next step's {state!r}" in named(buffer)


def test_any_difference_between_numbered_states_is_a_jump(make, named):
    buffer = make()
    buffer.add_episode(episode_of(np.array([0, 40, 1, 41]), np.array([40, 0, 41, 1])))
    buffer.sample(8, **N_STEP)
    assert "at 1 of 3 links" in named(buffer)


def test_resets_without_an_end_are_found_among_more_steps_than_are_checked(make, named):
    buffer = make(capacity=90_000)
    obs = np.arange(30_000) % 200
    buffer.add_episode(episode_of(obs, obs + 1))
    buffer.sample(8, **N_STEP)
    assert "end_episode() at each reset" in named(buffer)


def normalised(walk):
    """Each step is scaled by the mean and deviation so far."""
    counts = np.arange(1, len(walk) + 1)[:, None]
    mean = walk.cumsum(0) / counts
    deviation = np.sqrt((walk**2).cumsum(0) / counts - mean**2 + 1e-2)
    return episode_of(*((part - mean[1:]) / deviation[1:] for part in (walk[:-1], walk[1:])))


def not_finite(walk):
    walk[::3, 0], walk[::5, 1] = np.nan, np.inf
    return episode_of(walk[:-1], walk[1:])


def read_twice(walk):
    noise = np.random.default_rng(1).integers(-2, 3, (2, *walk.shape))
    before, after = (100 * walk + noise).astype(np.int16)
    return episode_of(before[:-1], after[1:])


@pytest.mark.parametrize(
    "build",
    [
        read_twice,
        lambda walk: read_twice(walk[:, 0]),
        normalised,
        not_finite,
        lambda walk: episode_of(walk[:-1].astype(np.float16), walk[1:]),
        lambda walk: episode_of((walk[:-1] > 0).astype(np.uint8) * 255, (walk[1:] > 0) * 1.0),
        lambda walk: episode_of(walk[:-1], walk[1:], h=walk[1:] * 0, next_h=walk[1:]),
        lambda walk: episode_of(walk[:-1] * 0, walk[1:] * 0),
        lambda walk: episode_of(list(map(str, walk[:-1])), list(map(str, walk[1:]))),
    ],
    ids=[
        "sensors",
        "one sensor",
        "normalised",
        "not finite",
        "rounded",
        "scaled",
        "recurrent",
        "still",
        "text",
    ],
)
def test_steps_that_follow_on_give_no_warning(make, quiet, build):
    buffer = make(capacity=1500)
    buffer.add_episode(build(np.random.default_rng(0).normal(size=(300, 4)).cumsum(0)))
    buffer.sample(8, **N_STEP)
    assert quiet(buffer)


def test_a_next_field_is_not_compared_with_one_that_merely_starts_alike(make, quiet):
    buffer, times = make(roles={"next": ["s2", "discount"]}), np.arange(9.0)
    ends = times == 8
    buffer.add_episode(
        {"s": times, "s2": times + 1, "reward": times, "done": ends, "d": -times, "discount": times}
    )
    buffer.sample(8, **N_STEP)
    assert quiet(buffer)


def test_ends_cuts_and_streams_are_no_jumps(make, quiet):
    buffer = make()
    for start in (0, 50):
        with buffer.writer(num_envs=2) as writer:
            for t in (0, 1, 2, 10, 11, 20, 21):
                obs = np.array([t, 100 + t]) + start
                writer.add({"obs": obs, "next_obs": obs + 1, "reward": obs, "done": [t == 2] * 2})
                if t == 11:
                    writer.end_episode()
    buffer.sample(8, sequence_length=3, cross_episodes=True, **N_STEP)
    assert quiet(buffer)


@pytest.mark.parametrize("role", ["all_done", "terminateds.__all__"])
def test_every_end_flag_is_the_last_steps(make, quiet, role):
    last = np.array([False, False, True])
    each = np.array([[0, 0], [1, 0], [1, 1]], bool)
    flags = {"terminated": each, "done": each, "truncated": last, "all_done": last}
    flags["terminateds"] = {"__all__": last, "red": last}
    buffer = make(roles={"terminated": role})
    times = np.arange(3)
    buffer.add_episode({"obs": times, "next_obs": times + 1, "reward": times, **flags})
    batch = buffer.sample(3, replace=False, **N_STEP)
    assert sorted(batch["obs"]) == [0, 1, 2]
    assert batch["next_obs"].tolist() == [3, 3, 3]
    assert all(batch[flag].all() for flag in ("terminated", "done", "truncated"))
    assert batch["terminateds"]["red"].all() == (role != "all_done")
    assert quiet(buffer)


def deferred(buffer, ids, then):
    with buffer.batches(4) as batches:
        for _ in range(5):
            next(batches)
        batches.update_priorities(ids, np.ones(len(ids)))
        for _ in range(then):
            next(batches)


BY_ID = {
    "update_priorities": lambda buffer, ids: buffer.update_priorities(ids, np.ones(len(ids))),
    "update": lambda buffer, ids: buffer.update(ids, {"x": ids * 0}),
    "get": lambda buffer, ids: buffer.get(ids),
    "delete": lambda buffer, ids: buffer.delete(ids),
    "flushed": lambda buffer, ids: deferred(buffer, ids, then=0),
    "dropped reply": lambda buffer, ids: deferred(buffer, ids, then=1),
    "with a sample": lambda buffer, ids: deferred(buffer, ids, then=20),
}


@pytest.mark.parametrize("call", BY_ID)
@pytest.mark.parametrize(
    ("dtype", "word"), [("int32", "int32"), ("uint32", "int32"), ("float32", "float32")]
)
def test_ids_that_were_narrowed_and_cast_back_are_named(make, named, call, dtype, word):
    buffer = make("prioritized")
    ids = buffer.extend({"x": np.arange(50)})
    for _ in range(2):
        BY_ID[call](buffer, ids.astype(dtype).astype(np.int64))
    assert f"to {word}" in named(buffer)
    assert "JAX" in named(buffer)


@pytest.mark.parametrize("call", ["update_priorities", "update", "flushed"])
def test_a_run_of_stale_updates_is_named_until_it_ends(make, named, call):
    buffer, other = make("prioritized"), make()
    for _ in range(6):
        buffer.extend({"x": np.arange(10)})
    foreign = other.extend({"x": np.arange(50)})
    for _ in range(12):
        BY_ID[call](buffer, foreign)
    assert "in 10 updates in a row, while only 0 items were evicted" in named(buffer)
    BY_ID[call](buffer, buffer.ids())
    assert buffer.info().problems == []


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "prioritized", "capacity": 6},
        {"kind": "queue", "capacity": 3000},
        {"kind": "prioritized", "capacity": 3000, "max_times_sampled": 1},
        {"sampler": "oldest", "capacity": 900},
    ],
    ids=["small ring", "queue", "used once", "oldest first"],
)
def test_updates_of_items_that_were_just_removed_give_no_warning(make, quiet, options):
    buffer = make(**options)
    buffer.extend({"x": np.arange(min(options["capacity"], 1000))})
    stale = 0
    for _ in range(60):
        ids = buffer.sample(4).ids
        buffer.extend({"x": np.arange(12)})
        stale += buffer.update_priorities(ids, np.ones(4)).stale
    assert stale > 50
    assert quiet(buffer)


@pytest.mark.parametrize("event", ["clear", "restore"])
def test_batches_that_were_fetched_before_a_clear_or_restore_give_no_warning(make, quiet, event):
    buffer = make("prioritized", 900)
    buffer.snapshot()
    buffer.extend({"x": np.arange(300)})
    fetched = [buffer.sample(32).ids for _ in range(33)]
    getattr(buffer, event)()
    buffer.extend({"x": np.arange(300)})
    for ids in fetched:
        assert buffer.update_priorities(ids, np.ones(32)).stale == 32
    buffer.update_priorities([-1, -1], [0, 0])
    assert quiet(buffer)


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer, names: buffer.sample(2, sequence_length=2, first_only=names),
        lambda buffer, names: next(buffer.batches(2, sequence_length=2, first_only=names)),
        lambda buffer, names: buffer.sample(2, fields=names),
        lambda buffer, names: buffer.sample_episodes(1, fields=names)[0],
        lambda buffer, names: next(buffer.episodes(fields=names)),
        lambda buffer, names: next(buffer.epoch(2, fields=names)),
        lambda buffer, names: buffer.get(buffer.ids(), fields=names),
    ],
)
def test_values_beside_the_names_of_fields_are_said_to_be_ignored(make, named, quiet, call):
    buffer = make()
    buffer.add_episode(episode_of(np.arange(2), np.arange(2) + 1))
    for names in (["obs"], {"obs"}, {"obs": 2}.keys()):
        call(buffer, names)
    assert quiet(buffer)
    for _ in range(2):
        assert call(buffer, {"obs": 2})["obs"].shape == (2,)
    assert "{'obs': 2}, whose values are ignored: it means ['obs']" in named(buffer)


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("option", [{"alpha": 0.5}, {"journal_sync": "always"}])
def test_an_option_that_the_buffer_does_not_use_is_named(make, named, option, later):
    buffer = make(**{} if later else option)
    if later:
        buffer.configure(**option)
    assert f"ignores {next(iter(option))}" in named(buffer)


def test_max_deliveries_is_named_where_nothing_can_be_leased(make, named, quiet):
    late = {"x": replayhub.Field("int64"), "reward": replayhub.Field("float32", late=True)}
    assert quiet(make("queue", max_deliveries=2))
    assert quiet(make(schema=late, max_deliveries=2))
    assert "ignores max_deliveries" in named(make(max_deliveries=2))


def test_a_missing_end_is_a_problem_until_an_episode_ends(make, named):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend({"x": [0, 1]})
        writer.flush()
        buffer.sample(1, sequence_length=2)
        assert "one endless episode" in named(buffer)
        writer.end_episode()
    assert buffer.info().problems == []


def test_a_seed_repeats_the_draws_of_a_thread_that_flushes_first(make):
    def run():
        buffer, drawn = make(seed=7), []
        with buffer.writer() as writer:
            for x in range(30):
                writer.add({"x": x})
                writer.flush()
                drawn += buffer.sample(4)["x"].tolist()
        return drawn

    assert run() == run()


def test_the_command_line_and_the_status_line_show_problems(shared_server, make, capsys):
    buffer = make(alpha=0.5)
    (problem,) = buffer.info().problems
    for arguments in (["ls"], ["info", buffer.name]):
        assert main.run([*arguments, "--url", shared_server.url]) == 0
        words = " ".join(capsys.readouterr().out.split())
        assert problem in words
        assert "100" in words
    url = f"{shared_server.url}/watch/buffers/{buffer.name}"
    summary = httpx.get(url, trust_env=False).json()["summary"]
    assert (summary["state"], summary["sentence"].endswith(problem)) == ("problem", True)


def test_reports_are_bounded_and_cannot_control_a_terminal(shared_server, make):
    buffer = make()
    with httpx.Client(trust_env=False) as http:

        def report(cause, sentence):
            url = f"{shared_server.url}/v1/buffers/{buffer.name}/report"
            return http.post(url, json={"cause": cause, "sentence": sentence}).status_code

        assert {report(str(n), f"\x1b[2J{n}") for n in range(40)} == {200}
        assert report("long", "x" * 2001) in (400, 422)
    assert buffer.info().problems == [f"?[2J{n}" for n in range(8, 40)]


def test_a_reader_that_may_not_report_is_still_warned(start_server, caplog):
    server = start_server("--token", "writing-token", "--read-token", "reading-token")
    with server.client(token="writing-token") as client:
        ids = client.create_buffer("b", capacity=5).extend({"x": [1]})
    with server.client(token="reading-token") as client:
        assert client.buffer("b").get(ids, fields={"x": 1})["x"].tolist() == [1]
        assert client.buffer("b").info().problems == []
    assert "values are ignored" in caplog.text
