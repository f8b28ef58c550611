"""An empty shard takes the place of one that is gone."""

import asyncio
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import replayhub
from harness import contents, numbered, steps, until
from programs import source_environment
from replayhub import (
    AuthError,
    BufferNotFoundError,
    Client,
    ConflictError,
    Field,
    InvalidRequestError,
    ServerUnavailableError,
)
from replayhub._backends.sharded.state import replacing
from replayhub._backends.sharded.state.shard_map import ShardMap
from replayhub.protocol import commands, members, messages


def connect(servers, timeout=20, **options):
    return Client([server.url for server in servers], timeout=timeout, **options)


def own_info(server):
    with server.client() as client:
        return client._backend.infos()[0]


def empty(server):
    server.kill()
    shutil.rmtree(server.data_dir)
    server.start()


@pytest.fixture
def spare(start_server):
    return start_server()


@pytest.fixture
def buffer(servers):
    """Full, with 100 items on each shard."""
    with connect(servers) as client:
        buffer = client.create_buffer("b", kind="prioritized", capacity=300, durability="journal")
        buffer.extend(numbered(0, 300))
        yield buffer


def test_old_and_new_lists_follow_and_the_loss_is_counted(servers, spare, buffer, caplog):
    buffer.configure(alpha=0.3)
    before, pickled = buffer.ids(), pickle.dumps(buffer)
    buffer.delete(before[::10])
    buffer._client.close()
    held = own_info(servers[0]).size
    servers[0].kill()
    done = connect(servers).buffer("b").replace_shard(servers[0].url, spare.url)
    assert (done.old_url, done.new_url, done.lost_items) == (servers[0].url, spare.url, held)
    assert (own_info(spare).config, own_info(spare).schema) == (
        own_info(servers[1]).config,
        own_info(servers[1]).schema,
    )
    new_list = [spare, *servers[1:]]
    handles = [connect(servers).buffer("b"), connect(new_list).buffer("b"), pickle.loads(pickled)]
    for handle in (buffer, *handles):
        assert len(contents(handle)) == 270 - held
        assert (handle.info().replacements, handle.info().problems) == ([done], [])
        assert handle._client.url == connect(new_list).url
    assert f"held {held} items when it was last seen" in caplog.text
    assert "acknowledged 100 items to this client" in caplog.text
    buffer.extend(numbered(300, 330 + held))
    assert [own_info(server).size for server in new_list] == [100] * 3
    # The options at creation count for this, also on the new shard.
    connect(new_list).create_buffer("b", capacity=300, alpha=0.6, exist_ok=True)
    connect(servers).create_buffer("other", capacity=30).extend(numbered(0, 30))
    assert [info.size for info in connect(servers).buffers()] == [300, 30]
    assert contents(buffer.copy_to(connect(servers), "copy")) == contents(buffer)
    connect(servers).delete_buffer("copy")
    for server in new_list:
        server.crash()
    assert connect(servers).buffer("b").info().replacements == [done]
    connect(servers).delete_buffer("b")
    assert [info.name for info in connect(new_list).buffers()] == ["other"]


def test_a_clock_that_repeats_repeats_no_id(start_server):
    stopped = "import replayhub_server.persistence.serials as s; s._clock = lambda: 1 << 40"
    old, other, new = (start_server(prelude=stopped) for _ in range(3))
    buffer = connect([old, other]).create_buffer("b", kind="prioritized", capacity=20)
    ids = buffer.extend(numbered(0, 20))
    old.kill()
    buffer.replace_shard(old.url, new.url)
    lost = np.setdiff1d(ids, buffer.ids())
    assert not np.isin(buffer.extend(numbered(20, 30)), ids).any()
    assert buffer.update_priorities(lost, np.full(10, 9.0)).stale == buffer.get(lost).stale == 10
    assert buffer.get(buffer.ids()).priorities.tolist() == [1] * 20


@pytest.mark.parametrize("shards", [2, 3, 100, 512])
def test_each_generation_of_each_shard_has_ids_of_its_own(shards):
    generations = range(1024 // shards)
    prefixes = {members.id_prefix(n, g, shards): n for n in range(shards) for g in generations}
    assert len(prefixes) == shards * len(generations)
    assert all(prefix % shards == n and prefix < 1024 for prefix, n in prefixes.items())


def test_what_must_not_be_replaced_is_refused_by_name(servers, spare, buffer):
    a, b, _ = (server.url for server in servers)
    for old, new, error, message in [
        (a, spare.url, ConflictError, f"{a} is alive and has its data"),
        (a, a, ConflictError, f"{a} is alive and has its data"),
        (spare.url, a, InvalidRequestError, f"{spare.url} is not a shard of buffer 'b'"),
        (a, "no url", InvalidRequestError, "url 'no url' is not allowed"),
        (None, a, InvalidRequestError, "url None is not allowed"),
    ]:
        with pytest.raises(error, match=message):
            buffer.replace_shard(old, new)
    servers[0].kill()
    with pytest.raises(ConflictError, match=f"{b} already holds buffer 'b', as shard"):
        buffer.replace_shard(a, b)
    alone = spare.client().create_buffer("b", capacity=5)
    with pytest.raises(ConflictError, match=f"{spare.url} already holds buffer 'b', as another"):
        buffer.replace_shard(a, spare.url)
    with pytest.raises(InvalidRequestError, match="has no shard to replace"):
        alone.replace_shard(spare.url, a)
    spare.kill()
    with pytest.raises(ServerUnavailableError, match=spare.url):
        connect(servers, timeout=0.2).buffer("b").replace_shard(a, spare.url)
    servers[0].start()
    assert (contents(buffer), buffer.info().replacements) == (list(range(300)), [])


@pytest.mark.parametrize("how", ["restarts", "wakes"])
def test_the_old_shard_is_not_used_when_it_comes_back(servers, spare, buffer, how):
    old, idle = servers[0], [connect(servers).buffer("b") for _ in range(3)]
    ids = [handle.ids() for handle in idle][-1]
    old.kill() if how == "restarts" else old.process.send_signal(signal.SIGSTOP)
    connect(servers, timeout=1).buffer("b").replace_shard(old.url, spare.url)
    old.start() if how == "restarts" else old.process.send_signal(signal.SIGCONT)
    assert own_info(old).size == 100
    # None of these has noticed that it was ever away.
    assert idle[0].get(ids).stale == 100
    assert len(set(idle[1].sample(5000)["x"])) == 200
    idle[2].extend(numbered(300, 900))
    assert (own_info(old).inserted, own_info(old).sampled) == (100, 0)
    assert len(connect(servers).buffer("b")) == 300
    # That client has told it, so now it refuses by itself.
    assert f"replaced by the one at '{spare.url}'" in own_info(old).problems[0]
    for server in (spare, *servers[1:]):
        server.kill()
    with pytest.raises(ServerUnavailableError, match=f"{old.url} is not in use"):
        connect(servers, timeout=0.2).buffer("b")


def test_the_same_url_with_an_emptied_folder_twice(servers, buffer):
    url = servers[1].url
    with buffer.batches(32) as batches, buffer.writer() as writer:
        for turn in (1, 2):
            batch = next(batches)
            empty(servers[1])
            batches.update_priorities(batch.ids, np.ones(32))
            writer.extend(numbered(0, 60))
            writer.flush()
            assert len(next(batches)) == 32
            assert f"{url} has no shard of buffer 'b'" in buffer.info().problems[0]
            fresh = connect(servers).buffer("b")
            done = fresh.replace_shard(url, url)
            assert fresh.replace_shard(url, url) == done
            writer.extend(numbered(0, 100))
            writer.flush()
            until(lambda: next(batches) and own_info(servers[1]).sampled)
            assert [own.lost_items for own in buffer.info().replacements] == [100] * turn
            assert (len(buffer), buffer.info().problems) == (300, [])


def test_a_held_batch_and_an_open_episode_go_on_and_nothing_is_doubled(
    servers, spare, start_proxy, background
):
    proxies = [start_proxy(server) for server in servers]
    buffer = connect(proxies).create_buffer("b", capacity=3000, durability="journal")
    with buffer.writer(batch_size=10) as writer:
        writer.extend(steps(0, 10))
        writer.flush()
        (home,) = [n for n, server in enumerate(servers) if own_info(server).size]
        proxies[home].drop(b"/store", then=servers[home].kill)
        writer.extend(steps(10, 35, "terminated"))
        writer.extend(steps(35, 50, "terminated"))
        until(lambda: len(buffer) == 30 and buffer.info().problems)
        flushed, listed = background(writer.flush), background(buffer.ids)
        done = connect(proxies).buffer("b").replace_shard(proxies[home].url, spare.url)
        flushed.result()
        assert len(listed.result()) in (30, 40)
    assert (done.lost_items, sorted(contents(buffer))) == (10, list(range(10, 50)))
    assert [episode["x"].tolist() for episode in buffer.episodes()] == [list(range(35, 50))]
    assert (np.diff(buffer.sample(500, sequence_length=2)["x"]) == 1).all()


def test_an_extend_that_waits_for_the_lost_shard_goes_to_another(
    servers, spare, start_proxy, background
):
    proxies = [start_proxy(server) for server in servers]
    buffer = connect(proxies).create_buffer("b", capacity=30, schema={"x": Field("int64")})
    proxies[0].drop(b"/store", then=servers[0].kill)
    stored = background(buffer.extend, numbered(0, 30))
    until(lambda: servers[0].process.poll() is not None)
    connect(proxies).buffer("b").replace_shard(proxies[0].url, spare.url)
    assert buffer.get(stored.result())["x"].tolist() == list(range(30))


def test_a_taker_acks_what_is_left_and_consumed_items_are_not_counted(servers, spare):
    queue = connect(servers).create_buffer("q", kind="queue", capacity=30)
    with queue.writer() as writer:
        writer.extend(numbered(0, 30))
    queue.sample(3)
    queue.take(4).ack()
    batch = queue.take(20)
    held = own_info(servers[2]).size
    servers[2].kill()
    admin = connect(servers).buffer("q")
    admin.replace_shard(servers[2].url, spare.url)
    batch.ack()
    assert queue.info().replacements[0].lost_items == held
    assert queue.info().leased_items == 0
    with queue.writer() as writer:
        writer.extend(numbered(100, 100 + 30 - len(queue)))
    whole = queue.take(30)
    pickle.loads(pickle.dumps(whole)).ack()
    assert len(queue) == 0


def test_the_new_shard_has_the_new_capacity_and_the_added_fields(servers, spare, buffer):
    buffer.configure(capacity=601)
    buffer.add_field("version", Field("int64"), 7)
    buffer.add_field("info.note", Field("str"), "none")
    buffer.configure(min_version=5)
    old = own_info(servers[0])
    servers[0].kill()
    buffer.replace_shard(servers[0].url, spare.url)
    buffer.extend(numbered(300, 701))
    spare.crash()
    new = own_info(spare)
    assert (new.size, new.config, new.schema) == (old.capacity, old.config, old.schema)
    items = buffer.get(buffer.ids())
    assert (len(items), set(items["version"]), set(items["info"]["note"])) == (601, {7}, {"none"})
    assert buffer.info().problems == []
    connect([spare, *servers[1:]]).create_buffer("b", capacity=300, exist_ok=True)


def test_the_limiter_goes_on_from_its_balance(servers, spare):
    buffer = connect(servers).create_buffer("b", capacity=300, samples_per_insert=1, tolerance=20)
    for start in range(0, 300, 10):
        buffer.extend(numbered(start, start + 10))
        buffer.sample(10)
    servers[0].kill()
    buffer.replace_shard(servers[0].url, spare.url)
    for start in range(0, 100, 10):
        buffer.extend(numbered(start, start + 10), timeout=5)
        buffer.sample(10, timeout=5)
    buffer.extend(numbered(0, 30), timeout=5)
    with pytest.raises(replayhub.WaitTimeoutError, match="samples_per_insert"):
        buffer.add({"x": 0}, timeout=0)


def test_the_balance_that_a_new_shard_took_over_outlasts_its_crash(servers, spare):
    buffer = connect(servers).create_buffer("b", capacity=300, samples_per_insert=1, tolerance=400)
    buffer.extend(numbered(0, 300))
    buffer.sample(1)
    buffer.sample(1)
    servers[0].kill()
    buffer.replace_shard(servers[0].url, spare.url)
    buffer.sample(1)
    spare.crash()
    until(lambda: not buffer.info().problems)
    # The balance is about 296, of which 100 was the old shard's.
    buffer.extend(numbered(0, 150), timeout=5)
    with pytest.raises(replayhub.WaitTimeoutError, match=r"sampling is 44\d items behind"):
        buffer.add({"x": 0}, timeout=0)


def test_snapshots_from_before_are_refused_by_cause_and_can_be_deleted(servers, spare, buffer):
    names = buffer.snapshot(name="step-1").name, buffer.snapshot().name
    servers[0].kill()
    buffer.replace_shard(servers[0].url, spare.url)
    for name in names:
        with pytest.raises(InvalidRequestError, match="from before a shard was replaced"):
            buffer.restore(name)
        buffer.delete_snapshot(name)
        with pytest.raises(InvalidRequestError, match="has no snapshot named"):
            buffer.delete_snapshot(name)
    assert (len(buffer), servers[1].files("b", "*-manual-*")) == (200, [])


def test_a_shard_that_is_alive_at_another_url_is_not_replaced(servers, spare, buffer, start_proxy):
    old, proxy = servers[0].url, start_proxy(servers[0])
    detour = connect([proxy, *servers[1:]]).buffer("b")
    assert len(detour) == 300
    proxy.close()
    for url in (old, proxy.url):
        with pytest.raises(ConflictError, match=f"{old} is alive and has its data"):
            detour.replace_shard(url, spare.url)
    servers[0].kill()
    servers[0].port = 0
    with pytest.raises(ConflictError, match=f"give clients that url in place of {old}"):
        buffer.replace_shard(old, servers[0].start().url)
    assert contents(connect(servers).buffer("b")) == list(range(300))


@pytest.mark.parametrize("order", [1, -1])
def test_a_replaced_shards_url_replaces_another(servers, spare, buffer, order):
    first, second, third = sorted(servers, key=lambda own: own_info(own).shard.number)[::order]
    idle = connect(servers).buffer("b")
    assert len(idle) == 300
    first.kill()
    buffer.replace_shard(first.url, spare.url)
    shutil.rmtree(first.data_dir)
    first.start()
    second.kill()
    buffer.replace_shard(second.url, first.url)
    for handle in (buffer, idle, connect(servers).buffer("b")):
        assert len(handle) == 100
        assert set(handle._client.url.split(",")) == {spare.url, first.url, third.url}
    assert len(connect(servers).create_buffer("other", capacity=30)) == 0


def test_url_files_as_old_and_new_url(start_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, _, new = (start_server("--url-file", tmp_path / name) for name in "abc")
    buffer = Client("file:a,file:b").create_buffer("b", capacity=20, durability="journal")
    buffer.extend(numbered(0, 20))
    old.kill()
    assert buffer.replace_shard("file:a", "file:c").lost_items == 10
    buffer.extend(numbered(20, 30))
    new.kill()
    new.port = 0
    new.start()
    for handle in (buffer, Client("file:a,file:b").buffer("b")):
        assert sorted(contents(handle))[10:] == list(range(20, 30))


def test_a_shard_on_disk_whose_files_cannot_be_read(servers, spare):
    buffer = connect(servers).create_buffer("b", capacity=30, storage="disk")
    buffer.extend({"x": np.arange(30), "image": np.ones((30, 64, 64), np.uint8)})
    servers[0].stop()
    for path in servers[0].files("b", "*.snapshot"):
        path.write_bytes(b"damaged")
    servers[0].start()
    with pytest.raises(ConflictError, match="needs a server without it"):
        buffer.replace_shard(servers[0].url, servers[0].url)
    assert buffer.replace_shard(servers[0].url, spare.url).lost_items == 10
    buffer.extend({"x": np.arange(10), "image": np.ones((10, 64, 64), np.uint8)})
    assert (own_info(spare).config["storage"], own_info(spare).size) == ("disk", 10)
    assert buffer.get(buffer.ids())["image"].sum() == 30 * 64 * 64


ACTOR = """
import itertools, os, sys, time
import numpy as np, replayhub

urls, first, stop = sys.argv[1], int(sys.argv[2]), sys.argv[3]
buffer = replayhub.Client(urls).buffer("b")
with buffer.writer(num_envs=4, batch_size=16) as writer, buffer.batches(8) as batches:
    for step in itertools.count():
        x = first + 4 * step + np.arange(4)
        # The episodes never end, so each shard has one that is open.
        writer.add({"x": x, "terminated": np.zeros(4, bool)}, np.ones(4))
        if step % 8 == 7:
            time.sleep(0.01)
            writer.flush()
            batch = next(batches)
            batches.update_priorities(batch.ids, 2 + batch["x"] % 5)
        if os.path.exists(stop):
            break
print(4 * (step + 1))
"""


def test_other_processes_follow_and_the_count_is_what_they_miss(servers, spare, tmp_path):
    client, stop = connect(servers), tmp_path / "stop"
    buffer = client.create_buffer("b", kind="prioritized", capacity=300_000)
    programs = [[sys.executable, "-c", ACTOR, client.url, str(n * 10**8), stop] for n in range(2)]
    actors = [
        subprocess.Popen(command, env=source_environment(), stdout=subprocess.PIPE)
        for command in programs
    ]
    try:
        until(lambda: len({x // 10**8 for x in contents(buffer)}) == 2, 120)
        until(lambda: own_info(servers[0]).size > 200)
        servers[0].kill()
        buffer.replace_shard(servers[0].url, spare.url)
        until(lambda: own_info(spare).size > 200 and own_info(spare).priority_updates)
    finally:
        stop.touch()
        counts = [actor.communicate(timeout=60)[0] for actor in actors]
    held = contents(buffer)
    assert len(set(held)) == len(held)
    assert buffer.info().replacements[0].lost_items == sum(map(int, counts)) - len(held) > 200
    everything = buffer.get(buffer.ids())
    updated = everything.priorities != 1
    assert updated.any()
    assert (everything.priorities[updated] == 2 + everything["x"][updated] % 5).all()


def test_a_program_that_has_ended_has_left_its_count(servers, spare):
    script = (
        "import sys, replayhub\n"
        "buffer = replayhub.Client(sys.argv[1]).create_buffer('b', capacity=300)\n"
        "buffer.extend({'x': list(range(290))})\n"
    )
    command = [sys.executable, "-c", script, connect(servers).url]
    subprocess.run(command, env=source_environment(), check=True)
    held = own_info(servers[0]).size
    servers[0].kill()
    done = connect(servers).buffer("b").replace_shard(servers[0].url, spare.url)
    assert done.lost_items == held


class Killed(BaseException):
    pass


def test_a_call_that_dies_at_any_step_can_be_repeated(servers, spare, buffer, monkeypatch):
    """The caller dies after each of its changes in turn, and every server is killed with it."""
    old, rest = servers[0], [spare, *servers[1:]]
    old.kill()

    def die_after(owner, name, when=lambda *arguments: True):
        real = getattr(owner, name)

        def dying(*arguments, **options):
            result = real(*arguments, **options)
            if when(*arguments):
                raise Killed
            return result

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, dying)
            with pytest.raises(Killed):
                connect(servers).buffer("b").replace_shard(old.url, spare.url)
        for server in rest:
            server.crash()

    die_after(replacing, "_make_shard")
    for listed in (servers, rest):
        info = connect(listed).buffer("b").info()
        assert (info.replacements, info.size, old.url in info.problems[0]) == ([], 200, True)
    die_after(ShardMap, "ask", lambda _, command, *rest: command is commands.TELL_MEMBERS)
    assert sorted(len(own_info(server).members.changes) for server in rest) == [0, 0, 1]
    # The change is decided, and any client carries it to the others.
    assert len(connect(rest).buffer("b").extend(numbered(0, 100))) == own_info(spare).size
    assert [len(own_info(server).members.changes) for server in rest] == [1, 1, 1]
    assert buffer.replace_shard(old.url, spare.url).lost_items == 100
    assert len(buffer) == 300


def test_of_callers_who_come_at_once_one_wins(servers, spare, buffer, start_server, background):
    rival = start_server()
    servers[0].kill()
    calls = {
        background(connect(servers).buffer("b").replace_shard, servers[0].url, new.url): new
        for new in (spare, spare, rival, rival)
    }
    (winner,) = {new for call, new in calls.items() if call.exception() is None}
    for call, new in calls.items():
        assert (call.exception() is None) == (new is winner)
        assert new is winner or f"replaced, by the one at '{winner.url}'" in str(call.exception())
    assert (rival if winner is spare else spare).client().buffers() == []
    assert [own.new_url for own in buffer.info().replacements] == [winner.url]


def test_two_shards_go_at_once_and_one_that_was_away_learns_it(servers, spare, buffer):
    servers[0].kill()
    servers[1].kill()
    buffer.replace_shard(servers[0].url, spare.url)
    servers[1].start()
    until(lambda: len(buffer) == 200 and own_info(servers[1]).members.changes)
    servers[2].kill()
    assert connect(servers).buffer("b").info().replacements[0].new_url == spare.url


def test_a_shard_that_moves_with_its_folder_stores_a_held_batch_once(servers, start_proxy):
    """As under Ray with shared storage."""
    proxies = [start_proxy(server) for server in servers]
    buffer = connect(proxies).create_buffer("b", capacity=3000, durability="journal")
    with buffer.writer(batch_size=10) as writer:
        writer.extend(steps(0, 10))
        writer.flush()
        (home,) = [n for n, server in enumerate(servers) if own_info(server).size]
        proxies[home].drop(b"/store", then=servers[home].kill)
        writer.extend(steps(10, 50, "terminated"))
        until(lambda: len(buffer) == 30 and buffer.info().problems)
        proxies[home].close()
        proxies[home] = servers[home].start()
        replacing.announce_moves(connect(proxies)._backend.shard_map("b"))
    assert (sorted(contents(buffer)), buffer.info().replacements) == (list(range(50)), [])
    assert buffer._client.url == connect(proxies).url


def test_only_the_buffers_own_shards_can_send_a_client_elsewhere(start_server, start_proxy):
    flags = "--token", "full", "--read-token", "read"
    a, b, new, stranger = (start_server(*flags) for _ in range(4))
    elsewhere = start_proxy(new)
    buffer = connect([a, b], token="full").create_buffer("b", capacity=20)
    buffer.extend(numbered(0, 20))
    reader = connect([a, b], token="read").buffer("b")
    other = connect([stranger, new], token="full").create_buffer("b", capacity=20)
    changes = tuple(members.Member(number, 1, "ab", 0, elsewhere.url) for number in range(2))
    told = messages.TellMembers(members.Members(changes))
    with pytest.raises(AuthError):
        reader._client._backend.shard_map("b").ask_all(commands.TELL_MEMBERS, told)
    other._client._backend.shard_map("b").ask_all(commands.TELL_MEMBERS, told)
    with pytest.raises(ConflictError, match="a shard of another of that name"):
        connect([a, b, stranger], token="full").buffer("b")
    assert elsewhere.sent_bytes == 0
    new.client(token="full").delete_buffer("b")
    a.kill()
    with pytest.raises(AuthError):
        reader.replace_shard(a.url, new.url)
    buffer.replace_shard(a.url, new.url)
    buffer.extend(numbered(20, 30))
    assert len(contents(reader)) == 20


def test_a_client_of_https_urls_follows_to_no_plain_one(spare):
    client = Client([f"https://127.0.0.1:{spare.port}", f"https://localhost:{spare.port}"])
    for url in (spare.url, "file:/run/url"):
        with pytest.raises(AuthError, match="will not send its token"):
            client._backend.server_list.at(url)


def test_a_deleted_buffer_is_not_taken_for_one_with_lost_shards(servers, buffer):
    with buffer.batches(8) as batches:
        next(batches)
        connect(servers).delete_buffer("b")
        for call in (lambda: list(batches), lambda: len(buffer), buffer.ids):
            with pytest.raises(BufferNotFoundError):
                call()


def test_the_async_twin(servers, spare, buffer):
    async def main():
        async with replayhub.AsyncClient([server.url for server in servers]) as client:
            twin = await client.buffer("b")
            servers[0].kill()
            waiting = asyncio.ensure_future(twin.ids())
            done = await twin.replace_shard(servers[0].url, spare.url)
            return done.new_url, len(await waiting)

    assert asyncio.run(main()) == (spare.url, 200)
