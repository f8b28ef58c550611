"""The data folders and exports that a release's own code writes open whole.

The expected values are the release's input, arithmetic on it, or what the release read back.
tests/fixtures has a smaller folder of each storage format, which needs no git history.
"""

import contextlib
import json
import pickle
import shutil
import sys

import msgpack
import numpy as np
import pytest

import replayhub
from compatibility.portable import steps
from compatibility.portable.steps import assert_same, assert_steps
from compatibility.portable.write_data import EXPORTS, ROLES, describe, send_keyed
from harness import Server, contents
from programs import run

FOLDERS = {"one": ["one"], "shards": ["shard-0", "shard-1"]}


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    """Has the exports, and each server's folder as a crash leaves it and as a clean stop does."""
    folder = tmp_path_factory.mktemp("written")
    (folder / "stopped").mkdir()
    with contextlib.ExitStack() as stack:
        one, *shards = (
            stack.enter_context(release.serving(folder / "stopped" / name))
            for name in (*FOLDERS["one"], *FOLDERS["shards"])
        )
        release.run("write_data", one, ",".join(shards), cwd=folder)
        shutil.copytree(folder / "stopped", folder / "crashed")
    return folder


@pytest.fixture(scope="module")
def noted(written):
    return pickle.loads((written / "noted.pickle").read_bytes())


@pytest.fixture(params=["crashed", "stopped"])
def reopen(request, written, tmp_path):
    """Start today's servers on copies of the release's folders. Returns them and their client."""
    with contextlib.ExitStack() as stack:

        def reopen(layout):
            servers = [Server(tmp_path / name) for name in FOLDERS[layout]]
            for server, name in zip(servers, FOLDERS[layout], strict=True):
                shutil.copytree(written / request.param / name, server.data_dir)
                stack.callback(server.start().kill)
            client = replayhub.Client([server.url for server in servers], timeout=20)
            return servers, stack.enter_context(client)

        yield reopen


def assert_holds(client, expected):
    assert [info.name for info in client.buffers()] == list(expected)
    for name, held in expected.items():
        found = describe(client.buffer(name))
        # Later releases may have more options.
        found["config"] = {option: found["config"][option] for option in held["config"]}
        assert_same(found, held, name)


@pytest.mark.parametrize("layout", FOLDERS)
def test_a_data_folder_opens_with_all_that_it_held(reopen, noted, layout):
    _, client = reopen(layout)
    assert_holds(client, noted[layout])

    buffer = client.buffer("steps")
    rows = steps.read(buffer)
    assert buffer.info().schema == steps.SCHEMA
    assert_steps(rows, range(steps.COUNT))
    assert rows.times_sampled.tolist() == [2] * 5 + [0] * 7
    assert (steps.episodes(buffer), steps.links(buffer)) == (steps.EPISODES, steps.LINKS)
    batch = buffer.sample(200)
    np.testing.assert_allclose(batch.probabilities, (batch["x"] + 1) / 78)

    buffer.restore(noted[layout]["steps"]["snapshots"][0][0])
    rows = steps.read(buffer)
    assert_steps(rows, range(5))
    assert (rows.priorities.tolist(), rows.times_sampled.tolist()) == ([1] * 5, [2] * 5)
    assert (steps.episodes(buffer), steps.links(buffer)) == ([[0, 1, 2]], [[0, 1], [1, 2], [3, 4]])


@pytest.mark.parametrize("layout", FOLDERS)
def test_todays_changes_on_top_of_the_releases_files_survive_a_crash(reopen, noted, layout):
    servers, client = reopen(layout)
    steps.write(client.buffer("steps"), [12, 13])
    queued = contents(client.buffer("queue"))
    assert queued == {"one": [4, 5, 6, 7], "shards": [1, 2, 3, 4, 5]}[layout]
    assert client.buffer("queue").sample(2)["x"].tolist() == queued[:2]
    for server in servers:
        server.crash()
    rows = steps.read(client.buffer("steps"))
    assert_steps(rows, range(14))
    assert not set(rows.ids[12:]) & set(noted[layout]["steps"]["ids"])
    assert contents(client.buffer("queue")) == queued[2:]


def test_a_retry_gets_the_reply_that_the_release_kept(reopen, noted):
    def decoded(stored, packed, plain):
        return [json.loads(stored), msgpack.unpackb(packed), json.loads(plain)]

    _, client = reopen("one")
    replies = decoded(*send_keyed(client.url))
    for reply, first in zip(replies, decoded(*noted["replies"]), strict=True):
        # Later releases may add to a reply.
        assert {key: reply[key] for key in first} == first
    assert np.frombuffer(replies[1]["items"][0]["data"], "<i8").tolist() == [1, 2]
    assert contents(client.buffer("queue")) == [4, 5, 6, 7]


def test_samplers_eviction_and_the_limiter_go_on_where_they_were(reopen):
    _, client = reopen("one")
    ring, ranked, twice, limited = map(client.buffer, ["ring", "ranked", "twice", "limited"])
    for buffer in (ring, ranked):
        buffer.add({"x": 5}, 3)
    assert contents(ring) == [2, 3, 4, 5]
    assert ranked.sample(4)["x"].tolist() == [2, 4, 0, 5]
    # Item 0 was drawn twice and is gone, and item 1 was drawn once.
    assert twice.sample(2).times_sampled.tolist() == [2, 1]
    assert contents(twice) == [2]
    # The balance is 2 * (3 - 1) - 1 = 3, and samples pass until it is below -2.
    for _ in range(6):
        limited.sample(1, timeout=0)
    with pytest.raises(replayhub.WaitTimeoutError):
        limited.sample(1, timeout=0)


def import_command(path, client):
    """Unlike `datasets.load`, the command creates the buffer, with the options in the file."""
    arguments = ["import", path, "imported", "--url", client.url, "--json"]
    summary = json.loads(run(sys.executable, "-m", "replayhub_server", *arguments, cwd=path.parent))
    return summary, client.buffer("imported")


@pytest.mark.parametrize("format", EXPORTS)
def test_an_export_opens_whole(written, client, format):
    summary, buffer = import_command(written / EXPORTS[format], client)
    assert [summary[name] for name in ("format", "steps", "episodes")] == [format, 12, 4]
    assert (buffer.info().schema, buffer.info().config["frames"]) == (steps.SCHEMA, steps.FRAMES)
    assert_steps(buffer.get(buffer.ids()), range(steps.COUNT))
    assert (steps.episodes(buffer), steps.links(buffer)) == (steps.EPISODES, steps.LINKS)


def test_an_export_keeps_its_roles_and_its_ends_without_a_flag(written, client):
    _, buffer = import_command(written / "roles.npz", client)
    assert {role: buffer.info().config["roles"][role] for role in ROLES} == ROLES
    assert buffer.get(buffer.ids())["a/b"].tolist() == [3, 4, 5]
    assert [episode.returns(0.5).tolist() for episode in buffer.episodes()] == [[2, 2]]
