"""A shard goes, and comes back."""

import gc
import re
import signal
from collections import Counter

import numpy as np
import pytest

from harness import contents, numbered, steps, until
from replayhub import (
    Buffer,
    Client,
    ConflictError,
    ServerUnavailableError,
    WaitTimeoutError,
)


def connect(servers, **options):
    return Client([server.url for server in servers], **options)


def number_of(server):
    return server.client()._backend.infos()[0].shard.number


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_learners_and_writers_go_on_with_one_warning_and_the_shard_rejoins(servers, caplog):
    client = connect(servers, timeout=20)
    buffer = client.create_buffer(
        "b", kind="prioritized", capacity=900, durability="journal", min_size=300
    )
    ids = buffer.extend(numbered(0, 900))
    buffer.delete(ids[np.arange(900) % 3 > 0])
    lost = number_of(servers[0])
    theirs = buffer.ids()[buffer.ids() >> 53 == lost]
    with buffer.batches(64) as batches, buffer.writer() as writer:
        next(batches)
        servers[0].kill()
        until(lambda: lost not in next(batches).ids >> 53 and warnings(caplog))
        for _ in range(5):
            batch = next(batches)
            batches.update_priorities([*batch.ids, *theirs], np.ones(164))
        assert lost not in batch.ids >> 53
        np.testing.assert_allclose(batch.probabilities, 1 / 200)
        writer.extend(numbered(1000, 1100))
        writer.flush()
        assert (len(buffer), buffer.update_priorities(theirs, np.ones(100)).stale) == (300, 100)
        assert servers[0].url in buffer.info().problems[0]
        assert len(connect(servers).create_buffer("b", capacity=900, exist_ok=True).sample(9)) == 9
        servers[0].start()
        until(lambda: lost in next(batches).ids >> 53)
    assert contents(buffer) == [*range(0, 900, 3), *range(1000, 1100)]
    # One for each of the two clients.
    assert [servers[0].url in warning for warning in warnings(caplog)] == [True, True]


def test_what_needs_every_shard_waits_and_then_names_the_lost_one(servers):
    buffer = connect(servers, timeout=0.2).create_buffer("b", capacity=30, durability="journal")
    ids = buffer.extend(numbered(0, 30))
    servers[1].kill()
    client = buffer._client
    for call in (
        *(buffer.ids, buffer.clear, buffer.snapshot, lambda: buffer.get(ids)),
        *(lambda: buffer.configure(min_size=5), lambda: buffer.delete(ids)),
        *(lambda: client.delete_buffer("b"), lambda: client.create_buffer("c", capacity=9)),
    ):
        with pytest.raises(ServerUnavailableError, match=servers[1].url):
            call()
    servers[1].start()
    assert (contents(buffer), buffer.info().config["min_size"]) == (list(range(30)), 1)
    for server in servers:
        server.kill()
    for call in (lambda: buffer.sample(1), lambda: buffer.add({"x": 1}), buffer.info):
        with pytest.raises(ServerUnavailableError, match=servers[2].url):
            call()


@pytest.fixture
def faulty(servers, start_proxy):
    """Proxies. The server whose reply to the next such request is due is killed instead."""
    proxies, killed = [start_proxy(server) for server in servers], []

    def kill_at(request):
        for proxy, server in zip(proxies, servers, strict=True):

            def kill(server=server):
                for other in proxies:
                    other._rules.clear()
                server.kill()
                killed.append(server)

            proxy.drop(request, then=kill)
        return killed

    return proxies, kill_at


def test_a_batch_whose_outcome_is_unknown_waits_for_its_shard_and_is_stored_once(faulty):
    proxies, kill_at = faulty
    buffer = connect(proxies, timeout=20).create_buffer("b", capacity=3000, durability="journal")
    with buffer.writer(batch_size=10) as writer:
        writer.extend(steps(0, 10))
        writer.flush()
        killed = kill_at(b"/store")
        writer.extend(steps(10, 35, "terminated"))
        writer.extend(steps(35, 50, "terminated"))
        until(lambda: killed and len(buffer) == 30)
        with pytest.raises(WaitTimeoutError, match="holds 10 items: they were on their way"):
            writer.flush(timeout=0.3)
        killed[0].start()
    assert sorted(contents(buffer)) == list(range(50))
    assert [episode["x"].tolist() for episode in buffer.episodes()] == [list(range(35, 50))]
    assert not np.isin(buffer.sample(2000, sequence_length=2)["x"][:, 0], [19, 34, 49]).any()


def test_a_store_that_never_left_goes_to_another_shard(servers):
    buffer = connect(servers, timeout=1).create_buffer("b", capacity=3000, durability="journal")
    with buffer.writer() as writer:
        for turn in range(2):
            writer.extend(steps(10 * turn, 10 * turn + 10))
            writer.flush()
            if not turn:
                (home,) = [server for server in servers if server.client().buffers()[0].size]
                home.kill()
    home.start()
    assert contents(buffer) == list(range(20))


def test_rows_that_a_lost_shard_gave_up_come_in_a_later_batch(faulty):
    proxies, kill_at = faulty
    queue = connect(proxies, timeout=20).create_buffer(
        "q", kind="queue", capacity=30, durability="journal"
    )
    for start in (0, 10, 20):
        queue.extend(numbered(start, start + 10))
    killed = kill_at(b"/sample")
    taken = queue.sample(5)["x"].tolist()
    assert taken == list(range(10, 15))
    killed[0].start()
    for _ in range(5):
        taken += queue.sample(5)["x"].tolist()
    assert Counter(taken) == Counter(range(30))


def test_a_shard_that_hangs_is_given_up(servers, caplog):
    buffer = connect(servers, timeout=1).create_buffer("b", capacity=30)
    buffer.extend(numbered(0, 30))
    servers[2].process.send_signal(signal.SIGSTOP)
    assert len(set(buffer.sample(500)["x"])) == 20
    servers[2].process.send_signal(signal.SIGCONT)
    until(lambda: len(set(buffer.sample(500)["x"])) == 30)
    assert len(warnings(caplog)) == 1


def test_published_values_outlive_any_one_server(servers):
    learner, actor = connect(servers), connect(servers[::-1])
    versions = []
    for step, server in enumerate(servers):
        versions.append(learner.publish("policy", {"step": step}))
        server.kill()
        assert actor.fetch("policy").version == versions[-1]
        versions.append(learner.publish("policy", {"step": -step}))
        server.start()
        assert actor.fetch("policy", newer_than=versions[-2]).value == {"step": -step}
        assert actor.fetch("policy", newer_than=versions[-1], timeout=0) is None
        for client in (learner, actor):
            until(lambda client=client: not any(s.lost for s in client._backend._servers))
    assert versions == sorted(set(versions))


def test_a_shard_that_lost_the_schema_in_a_crash_takes_no_other(servers):
    buffer = connect(servers, timeout=20).create_buffer("b", capacity=30)
    buffer.extend({"x": np.zeros(30, np.float32)})
    servers[0].crash()
    buffer.extend(numbered(0, 30))
    assert sorted(contents(buffer)) == list(range(30))
    assert buffer.sample(99)["x"].dtype == np.float32
    # Someone who goes round the SDK can still give it another.
    servers[0].crash()
    Buffer(servers[0].client(), "b").extend({"x": np.arange(10, dtype=np.int32)})
    # Also once the skeletons of the shards' replies are known.
    for _ in range(20):
        with pytest.raises(ConflictError, match="different schemas"):
            buffer.sample(20)


def test_a_shard_that_starts_without_its_folder_for_a_while_doubles_nothing(servers):
    buffer = connect(servers, timeout=20).create_buffer("b", capacity=30, durability="journal")
    with buffer.writer() as writer:
        writer.extend(numbered(0, 1))
        writer.flush()
        server = next(server for server in servers if not server.client().buffers()[0].size)
        server.kill()
        folder, server.data_dir = server.data_dir, server.data_dir.with_name("empty")
        server.start()
        writer.extend(numbered(1, 30))
        writer.flush()
        assert re.search(f"{server.url} .* lost its data folder", buffer.info().problems[0])
        server.data_dir = folder
        server.crash()
    until(lambda: not buffer.info().problems)
    assert buffer.info().inserted == 30


def test_rows_that_filled_no_batch_suit_any_size_and_their_loss_is_told(faulty, caplog):
    proxies, kill_at = faulty
    queue = connect(proxies, timeout=20).create_buffer(
        "q", kind="queue", capacity=30, durability="journal"
    )
    queue.extend(numbered(0, 10))
    killed = kill_at(b"/sample")
    with pytest.raises(WaitTimeoutError):
        queue.sample(10, timeout=0)
    killed[0].start()
    taken = [queue.sample(n, timeout=5)["x"].tolist() for n in (3, 4)]
    assert taken == [[0, 1, 2], [3, 4, 5, 6]]
    queue._client.close()
    del queue
    until(lambda: (gc.collect(), "3 consumed items from 'q'" in caplog.text)[1])


def test_a_writer_that_began_without_a_shard_cuts_nothing_when_it_is_back(servers):
    client = connect(servers, timeout=20)
    buffer = client.create_buffer("b", capacity=600, durability="journal", seed=0)
    buffer.extend(steps(0, 600))
    servers[0].kill()
    with buffer.writer(batch_size=3) as writer:
        writer.extend(steps(0, 3))
        writer.flush()
        servers[0].start()
        until(lambda: not any(s.lost for s in client._backend._servers))
        writer.extend(steps(3, 30, "terminated"))
        for start in range(30, 150, 30):
            writer.extend(steps(start, start + 30, "terminated"))
    assert [len(episode) for episode in buffer.episodes()] == [30] * 5


def test_a_server_that_missed_a_publish_serves_no_old_value(client, shared_shards):
    client.publish("missed", {"step": 0})
    for step in range(1, 4):
        others = [server for n, server in enumerate(shared_shards, 1) if n != step]
        connect(others).publish("missed", {"step": step})
        assert client.fetch("missed").value == {"step": step}


def test_servers_that_swap_their_urls_are_found_again(servers):
    buffer = connect(servers, timeout=20).create_buffer("b", capacity=30, durability="journal")
    ids = buffer.extend(numbered(0, 30))
    first, second, _ = servers
    first.kill()
    second.kill()
    first.port, second.port = second.port, first.port
    first.start()
    second.start()
    assert buffer.get(ids)["x"].tolist() == list(range(30))
    assert (len(buffer), buffer.info().problems) == (30, [])
