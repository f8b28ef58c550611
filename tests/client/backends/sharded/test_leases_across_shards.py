"""What can happen to a lease only because it has parts on several shards."""

import signal

import pytest

import replayhub
from harness import contents, until
from replayhub import ConflictError, InvalidRequestError, ServerUnavailableError, WaitTimeoutError
from replayhub._backends.sharded.state.stats import StatsCache
from replayhub.protocol import commands, rollouts

LONG = 3600


def filled(queue):
    """It is full, so each shard has a third of the items."""
    for x in range(6):
        queue.add({"x": x})
    return queue


def journaled(client):
    return filled(client.create_buffer("q", kind="queue", capacity=6, durability="journal"))


def test_groups_and_steps_are_refused_by_name(client, make):
    with pytest.raises(InvalidRequestError, match=r"group_by.*shards|shards.*group_by"):
        make("queue", group_by="prompt", group_size=2)
    assert client.buffers() == []
    queue = filled(make("queue", 6))
    with pytest.raises(InvalidRequestError, match=r"take_step cannot .* shards"):
        queue.take_step(0, 2)
    with pytest.raises(InvalidRequestError, match=r"commit_step cannot .* shards"):
        queue.commit_step(0)


def test_a_take_that_another_forestalls_gives_back_what_it_got_unseen(make, monkeypatch):
    queue = filled(make("queue", 6, max_deliveries=1))
    for_take = StatsCache.for_take

    def forestalled(self, request):
        stats = for_take(self, request)
        monkeypatch.undo()
        queue.sample(1)
        return stats

    monkeypatch.setattr(StatsCache, "for_take", forestalled)
    with pytest.raises(WaitTimeoutError, match="5"):
        queue.take(6, lease=LONG, timeout=0)
    assert queue.take(5, timeout=0)["x"].tolist() == [1, 2, 3, 4, 5]


def test_a_lease_that_has_ended_on_one_shard_is_acked_on_none(make):
    queue = filled(make("queue", 6))
    batch = queue.take(6, lease=LONG)
    name = batch._lease._renewal.name.partition(".")[0]
    queue._backend.call(commands.RELEASE, rollouts.Release(f"{name}.2"))
    with pytest.raises(ConflictError, match="none of its items was acked"):
        batch.ack()
    assert queue.take(6, timeout=0)["x"].tolist() == list(range(6))


def test_takes_go_on_without_a_lost_shard_and_an_ack_waits_for_it(servers):
    with replayhub.Client([server.url for server in servers], timeout=0.3) as client:
        queue = journaled(client)
        batch = queue.take(6, lease=LONG)
        servers[0].kill()
        with pytest.raises(ServerUnavailableError, match="not released yet"):
            batch.release()
        with queue.take(6, partial=True) as rest:
            assert len(rest) == 4
        servers[0].start()
        batch = queue.take(2, timeout=20)
        servers[0].kill()
        with pytest.raises(ServerUnavailableError):
            batch.ack()
        servers[0].start()
        batch.ack()
        assert contents(queue) == []


def test_what_a_shard_leased_as_it_was_lost_is_released_once_it_is_back(servers, start_proxy):
    proxy = start_proxy(servers[0])
    with replayhub.Client([proxy.url, servers[1].url, servers[2].url]) as client:
        queue = journaled(client)
        proxy.drop(b"/take?", then=servers[0].kill)
        batch = queue.take(6, lease=LONG, partial=True)
        assert len(batch) == 4
        servers[0].start()
        until(lambda: not queue.info().problems)
        assert sorted([*batch["x"], *queue.take(2, timeout=20)["x"]]) == list(range(6))


def test_the_log_of_drops_is_in_order_although_a_shards_clock_is_behind(start_server):
    slow = "import time; time_ns = time.time_ns; time.time_ns = lambda: time_ns() - 300_000_000"
    with replayhub.Client([start_server().url, start_server(prelude=slow).url]) as client:
        buffer, seen = client.create_buffer("b", capacity=2), []
        for version in range(3):
            ids = buffer.extend({"version": [version] * 2})
            buffer.configure(min_version=version + 1)
            drops = buffer.dropped(seen[-1].number if seen else 0)
            assert sorted(drop.key for drop in drops) == sorted(ids)
            seen += drops
        assert buffer.dropped() == seen


@pytest.mark.parametrize("work", ["renewal", "release"])
def test_a_hung_shard_does_not_hold_up_the_renewals_of_the_others(servers, work):
    with replayhub.Client([server.url for server in servers], timeout=1) as client:
        queue = journaled(client)
        held = [queue.take(1, lease=1) for _ in range(5)]
        shard = int(held[0]._lease._renewal.name.partition(".")[2])
        healthy = [b for b in held if not b._lease._renewal.name.endswith(f".{shard}")]
        seen = queue._backend._cache.current().shard_map.servers[shard]
        [hung] = [server.process for server in servers if server.url == seen.url]
        hung.send_signal(signal.SIGSTOP)
        try:
            if work == "release":
                with pytest.raises(ZeroDivisionError), held[0]:
                    _ = 1 / 0
            until(lambda: seen.lost)
            assert len(healthy) >= 3
            for batch in healthy:
                batch.ack()
        finally:
            hung.send_signal(signal.SIGCONT)
