"""What `replayhub top` says when it sees less, or more, than one healthy buffer."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from harness import numbered
from replayhub import Client
from replayhub_server.cli import main
from replayhub_server.cli.top import _row, _whole
from replayhub_server.monitoring.reports import BufferSummary


@pytest.fixture
def top(capsys):
    def top(urls, *flags):
        assert main.run(["top", "--url", ",".join(urls), *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    return top


def test_every_warning_is_shown_once(top, client, make):
    buffer = make("prioritized")
    ids = buffer.extend({"x": np.arange(50)}, [1] * 49 + [1e12])
    buffer.get(ids, fields={"x": 2})
    shown = top([client.url])
    assert shown.count(f"collapsed: item {ids[-1]} has over 99%") == 1
    assert shown.count("fields={'x': 2}") == 1


def test_it_says_when_a_shard_is_missing_from_the_figures(top, start_server):
    servers = [start_server() for _ in range(2)]
    urls = [server.url for server in servers]
    with Client(urls) as client:
        buffer = client.create_buffer("b", capacity=1000)
        for _ in range(4):
            buffer.extend(numbered(0, 100))
    assert "b 400 40%" in top(urls)
    assert "of its 2 shards" not in top(urls)
    servers[1].kill()
    assert "b: The figures are of only 1 of its 2 shards." in top(urls)


def test_a_writer_that_is_quiet_on_one_shard_may_be_storing_to_another():
    def writers(*shards):
        idle = BufferSummary(*["b"] * 2, *[0] * 5, None, None, 0, "idle", "", True)
        parts = [replace(idle, writers=active, quiet_writers=quiet) for active, quiet in shards]
        return _row(_whole(parts), parts)[-1]

    assert writers((1, 0), (0, 1)) == "1, 0 to 1 quiet"
    assert writers((1, 1), (1, 0)) == "1 to 2, 0 to 1 quiet"
    assert writers((0, 3), (1, 0)) == "1, 2 to 3 quiet"
    assert writers((2, 1)) == "2, 1 quiet"


def test_a_writer_counts_once_on_a_shard_whichever_connections_it_takes(top, shared_shards):
    urls = [server.url for server in shared_shards]
    with Client(urls) as client:
        buffer, held = client.create_buffer("pooled", capacity=1000), []
        try:
            with buffer.writer() as writer:
                for _ in range(3):
                    writer.add({"x": 1})
                    writer.flush()
                    # As another thread's call would, take the connection that the writer used.
                    held += [server.transport.acquire() for server in client._backend._servers]
            (seen,) = [b for b in json.loads(top(urls, "--json")) if b["name"] == "pooled"]
            assert seen["writers"] + seen["quiet_writers"] == 1
        finally:
            for channel in held:
                channel.close()
            client.delete_buffer("pooled")


def test_buffers_that_only_share_a_name_are_not_added_up(top, shared_shards):
    urls = [server.url for server in shared_shards[:2]]
    with Client(urls[0]) as one, Client(urls[1]) as other:
        for client, size in ((one, 3), (other, 5)):
            client.create_buffer("twin", capacity=10).extend(numbered(0, size))
        try:
            assert sorted(b["size"] for b in json.loads(top(urls, "--json"))) == [3, 5]
        finally:
            one.delete_buffer("twin")
            other.delete_buffer("twin")
