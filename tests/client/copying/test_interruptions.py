"""A copy is whole or not done, whoever dies and whenever."""

import signal
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest

import replayhub
from copies import before_call, before_calls, values
from harness import contents, numbered, until
from programs import ROOT, source_environment
from replayhub import BufferNotFoundError, ConflictError, ServerUnavailableError
from replayhub._copying import calls

COUNT = 500
SOON_IDLE = "from replayhub.protocol import copying; copying.IDLE_SECONDS = 2"


class DeadError(BaseException):
    pass


@pytest.fixture
def source(on):
    buffer = on(1).create_buffer("a", capacity=COUNT, durability="none")
    buffer.extend(numbered(0, COUNT))
    return buffer


def client_of(servers, timeout=20):
    return replayhub.Client([server.url for server in servers], timeout=timeout)


def die_before(verb, source, target, skipping=0):
    """As if the client were killed there: it sends nothing more."""

    def die():
        patch.setattr(calls.Servers, "give_up", lambda *_: None)
        raise DeadError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeadError):  # noqa: PT012
        before_call(patch, verb, die, skipping)
        source.copy_to(target)


def reserved(server):
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    (line,) = [line for line in metrics if line.startswith("replayhub_memory_reserved_bytes ")]
    return float(line.split()[1])


@pytest.mark.parametrize("count", [1, 2])
def test_after_the_clients_death_the_copy_is_absent_and_can_be_made_again(
    source, start_server, count
):
    # There is room for only one copy at a time.
    servers = [start_server("--max-memory", f"{150 // count}kB") for _ in range(count)]
    target = client_of(servers)
    for verb, skipping in ("fill-draft", 2), ("seal-draft", 0), ("publish-draft", 0):
        die_before(verb, source, target, skipping)
        assert target.buffers() == []
        with pytest.raises(BufferNotFoundError):
            target.buffer("a", timeout=0)
    assert contents(source.copy_to(target)) == list(range(COUNT))
    assert all(len(server.files("a", "buffer.json")) == 1 for server in servers)
    with pytest.raises(replayhub.MemoryLimitError):
        source.copy_to(target, "b")


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_copy_to_shards_is_finished_by_whoever_looks_for_it(on, start_server, storage):
    servers = [start_server(prelude=SOON_IDLE, reimport=False) for _ in range(2)]
    source = on(1).create_buffer("a", capacity=COUNT, storage=storage)
    source.extend(numbered(0, COUNT) | {"wide": np.arange(COUNT * 40).reshape(COUNT, 40)})
    looks = [
        lambda client: client.buffer("a", timeout=0),
        lambda client: client.buffer(client.buffers()[0].size == COUNT and "a"),
        lambda client: client.create_buffer("a", capacity=COUNT, exist_ok=True),
    ]
    for number, look in enumerate([*looks, looks[0]]):
        die_before("publish-draft", source, client_of(servers), skipping=1)
        if number == 1:
            until(lambda: min(map(reserved, servers)) == 0)
        elif number == 3:
            for server in servers:
                server.crash()
        with client_of(servers) as client:
            assert values(look(client)) == values(source)
            client.delete_buffer("a")
    die_before("publish-draft", source, client_of(servers), skipping=1)
    client_of(servers).delete_buffer("a")
    assert not any(server.files("a") for server in servers)


def test_an_abandoned_draft_is_removed_in_time_and_at_a_restart(source, start_server):
    server = start_server(prelude=SOON_IDLE, reimport=False)
    die_before("fill-draft", source, server.client(), skipping=2)
    until(lambda: not server.files("a") and reserved(server) == 0)
    assert "its copy was abandoned" in server.log
    for restart in server.crash, server.restart:
        die_before("publish-draft", source, server.client())
        restart()
        assert (server.files("a"), server.client().buffers()) == ([], [])


def test_shards_that_were_sealed_and_never_published_are_removed_in_time(source, start_server):
    prelude = f"{SOON_IDLE}\nfrom replayhub_server.service.copies import drafts"
    prelude += "\ndrafts.SEALED_SECONDS = 1"
    servers = [start_server(prelude=prelude, reimport=False) for _ in range(2)]
    die_before("publish-draft", source, client_of(servers))
    servers[0].crash()
    until(lambda: not any(server.files("a") or reserved(server) for server in servers))


def test_shards_that_wait_for_their_turn_are_kept(start_server, monkeypatch):
    servers = [start_server(prelude=SOON_IDLE, reimport=False) for _ in range(2)]
    source = client_of(servers).create_buffer("a", capacity=8000)
    for start in 0, 4000:
        source.extend(numbered(start, start + 4000))
    monkeypatch.setattr(calls, "_RENEW_SECONDS", 0.1)
    # The first shard's 40 pages then take longer than the second may be idle.
    before_calls(monkeypatch, lambda verb: verb == "fill-draft" and time.sleep(0.09))
    assert contents(source.copy_to(client_of(servers), "b")) == list(range(8000))


@pytest.mark.parametrize("count", [1, 2])
def test_a_target_that_is_killed_has_the_whole_copy_or_nothing(source, start_server, count):
    servers = [start_server() for _ in range(count)]
    moments = [("fill-draft", 2), ("seal-draft", 0), ("publish-draft", 0), ("publish-draft", 1)]
    outcomes = []
    for verb, skipping in moments[: 2 + count]:
        with pytest.MonkeyPatch.context() as patch, client_of(servers) as target:
            before_call(patch, verb, lambda: [server.crash() for server in servers], skipping)
            try:
                source.copy_to(target)
                outcomes.append("whole")
            except ConflictError as error:
                outcomes.append(str(error))
                assert not any(server.files("a") for server in servers)
                source.copy_to(target)
        servers[0].crash()
        with client_of(servers) as target:
            assert contents(target.buffer("a")) == list(range(COUNT))
            target.delete_buffer("a")
    assert all("its server restarted" in outcome for outcome in outcomes[: 4 - count])
    assert outcomes[4 - count :] == ["whole"] * (2 * count - 2)


def test_a_shard_that_is_down_at_the_end_gets_its_part_when_it_is_back(
    source, start_server, monkeypatch
):
    servers = [start_server() for _ in range(2)]

    def kill_the_unpublished():
        next(server for server in servers if server.files("a", "draft.sealed")).kill()

    before_call(monkeypatch, "publish-draft", kill_the_unpublished, skipping=1)
    with pytest.raises(ServerUnavailableError, match="the copy is whole and saved"):
        source.copy_to(client_of(servers, timeout=0.5))
    next(server for server in servers if server.process.poll() is not None).start()
    assert contents(client_of(servers).buffer("a")) == list(range(COUNT))


def test_a_source_that_restarts_ends_the_copy(on, server, monkeypatch):
    source = server.client().create_buffer("a", capacity=COUNT, durability="journal")
    source.extend(numbered(0, COUNT))
    before_call(monkeypatch, "read-instant", server.crash, skipping=2)
    with pytest.raises(
        ConflictError, match="the instant of buffer 'a' is gone: its server restarted"
    ):
        source.copy_to(on(3))
    assert on(3).buffers() == []
    assert contents(source.copy_to(on(3))) == list(range(COUNT))


def test_the_journal_of_a_copy_goes_on_from_its_snapshot(source, server):
    copy = source.copy_to(server.client(), durability="journal", capacity=COUNT + 1)
    ids = np.append(copy.ids(), copy.add({"x": COUNT}))
    server.crash()
    assert (contents(copy), copy.ids().tolist()) == (list(range(COUNT + 1)), ids.tolist())
    assert copy.info().problems == []


def test_a_call_that_is_sent_twice_takes_effect_once(source, on, monkeypatch):
    call = calls.Servers.call
    monkeypatch.setattr(calls.Servers, "call", lambda *given: [call(*given), call(*given)][1])
    assert contents(source.copy_to(on(3))) == list(range(COUNT))


def test_ctrl_c_leaves_nothing(source, on, shared_shards, monkeypatch):
    before_call(monkeypatch, "fill-draft", lambda: signal.raise_signal(signal.SIGINT), skipping=2)
    with pytest.raises(KeyboardInterrupt):
        source.copy_to(on(3))
    assert not any(server.files("a") for server in shared_shards)


def test_copies_of_a_buffer_in_use_are_whole_or_absent_through_random_kills():
    command = [sys.executable, ROOT / "tests/run_copy_crashes.py", "--kills=6"]
    result = subprocess.run(command, capture_output=True, text=True, env=source_environment())
    assert result.returncode == 0, result.stderr
    assert "6 kills" in result.stdout
