"""What `replayhub ls` and `replayhub info` say, where it is easy to say what is not so."""

import math
import re
import time
import types

import numpy as np
import pytest

from harness import numbered, steps, waiting
from replayhub import Client, Field
from replayhub_server.cli import main, report

NO_RETURNS = "; no returns, which need a reward field that is not late"


@pytest.fixture
def lines(client, capsys):
    def lines(*arguments, url=client.url):
        assert main.run([*arguments, "--url", url]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return lines


@pytest.fixture
def fact(lines):
    def fact(buffer, name):
        (line,) = [line for line in lines("info", buffer.name) if line.startswith(f"{name} ")]
        return line.removeprefix(f"{name} ")

    return fact


@pytest.mark.parametrize(("size", "full"), [(0, "0%"), (1, "<1%"), (999, "99%"), (1000, "100%")])
def test_only_an_empty_buffer_has_0_percent_and_only_a_full_one_100(make, lines, fact, size, full):
    buffer = make(capacity=1000)
    if size:
        buffer.extend(numbered(0, size))
    assert fact(buffer, "items") == f"{size:,} of 1,000 ({full})"
    assert lines("ls")[1].split()[4] == full


def test_a_buffer_can_be_full_by_its_bytes(make, lines, fact):
    buffer = make(capacity=1000, max_bytes=800)
    buffer.extend(numbered(0, 200))
    assert " 100 1,000 100% of max_bytes " in lines("ls")[1]
    assert fact(buffer, "values") == "800 bytes of 800 bytes (100%)"


@pytest.mark.also_on_disk
def test_compression_is_told_of_the_values_and_not_of_the_memory(make, fact):
    buffer, noise = make(capacity=5000, frames={"obs": None}), make(frames={"obs": None})
    buffer.extend({"obs": np.zeros((4000, 64, 64), np.uint8)})
    ratio = buffer.info().compression_ratio
    assert ratio > 1000
    assert fact(buffer, "values").endswith(f", compressed {ratio:,.0f} to 1 from 15.62 MiB")
    assert "compressed" not in fact(buffer, "memory")
    noise.extend({"obs": np.random.default_rng(0).integers(0, 256, (4, 4, 4), np.uint8)})
    assert "compressed" not in fact(noise, "values")


@pytest.mark.also_on_shards
def test_it_says_why_there_are_no_episodes_or_no_returns(make, fact):
    alone, unrewarded, faulty = make(), make(), make()
    assert fact(alone, "episodes") == "0 whole now, 0 ended in all"
    alone.extend(numbered(0, 60))
    assert fact(alone, "episodes") == (
        "0 whole now, 0 ended in all; 60 items stand alone, as only writer() and add_episode() "
        "store steps of episodes"
    )
    unrewarded.add_episode(numbered(0, 3))
    assert fact(unrewarded, "episodes").endswith(NO_RETURNS)
    faulty.add_episode(steps(0, 1, "terminated") | {"reward": [math.nan]})
    assert fact(faulty, "episodes").endswith("; NaN or infinite return in the last one")


def test_a_reward_that_comes_late_is_not_taken_for_nan(make, fact):
    buffer = make(schema={"x": Field("int64"), "reward": Field("float32", late=True)})
    buffer.add_episode(numbered(0, 2))
    assert fact(buffer, "episodes").endswith(NO_RETURNS)


def test_episodes_are_told_after_a_restart_a_clear_and_a_restore(server, lines):
    def episodes():
        return [line for line in lines("info", "b", url=server.url) if line.startswith("episodes")]

    buffer = server.client().create_buffer("b", capacity=9)
    buffer.add_episode(steps(0, 3, "terminated"))
    saved = buffer.snapshot("one")
    server.restart()
    assert episodes() == ["episodes 1 whole now, 1 ended in all; mean return 3 in the last one"]
    buffer.add_episode(steps(0, 2, "terminated"))
    buffer.clear()
    assert episodes() == ["episodes 0 whole now, 2 ended in all"]
    buffer.restore(saved.name)
    assert episodes() == ["episodes 1 whole now, 1 ended in all; mean return 3 in the last one"]


@pytest.mark.also_on_shards
def test_ages_go_by_the_servers_clock(make, lines, monkeypatch):
    buffer = make()
    assert lines("ls")[1].endswith(" none")
    buffer.snapshot("saved")
    monkeypatch.setattr(report, "time", types.SimpleNamespace(time=lambda: time.time() + 86400))
    assert lines("ls")[1].endswith(" s ago")
    assert [line[-6:] for line in lines("info", buffer.name) if line[:6] == "saved "] == [" s ago"]


def test_a_buffer_that_saves_nothing_promises_no_snapshot(make, lines):
    assert lines("info", make(durability="none").name)[-1] == (
        "There is no snapshot. With durability=none, a restart loses the items unless you take one."
    )


@pytest.mark.parametrize("client", ["shards"], indirect=True)
def test_one_shard_does_not_pass_for_the_buffer(make, lines, shared_shards):
    buffer, url = make(capacity=30, max_bytes=120), shared_shards[1].url
    for x in range(60):
        buffer.add({"x": x})
    assert f"{buffer.name} uniform 15 30 100% of max_bytes " in lines("ls")[1]
    assert re.search(r"uniform, shard \d of 3 5 10 100% of max_bytes ", lines("ls", url=url)[1])
    told = lines("info", buffer.name, url=url)
    assert "the counts are this shard's alone, and the options are the whole buffer's" in told


@pytest.mark.parametrize("client", ["shards"], indirect=True)
def test_one_lease_of_three_shards_does_not_pass_for_three(make, fact):
    queue = make("queue", capacity=3)
    for x in range(3):
        queue.add({"x": x})
    with queue.take(3):
        told = fact(queue, "leases")
    assert told == "3 (a lease counts once on each of its shards), with 3 items"


def test_one_of_a_thing_is_singular(make, lines, background):
    buffer = make("queue", schema={"x": Field("int64"), "y": Field("float32", late=True)})
    ids = buffer.extend(numbered(0, 1))
    buffer.update_priorities(ids, [1.0])
    with buffer.take(1, missing="y"):
        learner = background(buffer.sample, 1)
        waiting(buffer)
        told = lines("info", buffer.name)
        buffer.update(ids, {"y": [0.0]})
    learner.result()
    assert set(told) >= {
        "updates 1 priority set, 0 stale ids skipped",
        "missing y in 1 item",
        "leases 1, with 1 item",
    }
    assert any(" for 1 request (of " in line for line in told)
    assert any("; 1 item stands alone" in line for line in told)


def test_info_tells_of_a_lost_shard_and_does_not_wait_for_its_snapshots(lines, start_server):
    servers = [start_server() for _ in range(2)]
    url = ",".join(server.url for server in servers)
    with Client(url) as client:
        buffer = client.create_buffer("b", capacity=10)
        while len(buffer) < 10:
            buffer.extend(numbered(0, 5))
    servers[1].kill()
    shown = lines("info", "b", url=url)
    assert shown[1].startswith("problem a shard is lost")
    assert "items 5 of 10 (50%)" in shown
    assert "The snapshots cannot be listed: no answer from" in " ".join(shown)
