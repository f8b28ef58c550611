"""A release's SDK against today's servers, and today's SDK against the release's."""

import asyncio
import functools
import json
import re

import httpx
import pytest

import replayhub
from awaiting import waits_at_server
from harness import contents, steps, until
from replayhub import Field
from replayhub.datasets._walking import Walker

CHANGEABLE = (
    *("min_size", "samples_per_insert", "tolerance", "alpha", "beta", "epsilon", "max_priority"),
    *("initial_priority", "stratified", "durability", "journal_sync"),
)


@pytest.mark.parametrize("client", ["one", "shards"], indirect=True)
def test_the_releases_sdk_works_against_todays_servers(release, client, tmp_path):
    unused = json.loads(release.run("use_sdk", client.url, cwd=tmp_path))
    # The program has to run on the first release, so it cannot make the calls of later ones.
    assert unused == [] or not release.is_first


@pytest.mark.parametrize("client", ["one", "shards"], indirect=True)
def test_the_releases_sdk_reads_frames_that_are_kept_as_patches(release, client, tmp_path):
    assert float(release.run("use_patched_frames", client.url, cwd=tmp_path)) > 40


@pytest.mark.parametrize("client", ["one", "shards"], indirect=True)
def test_the_releases_sdk_lists_buffers_with_late_or_json_fields_but_does_not_misread_them(
    release, client, tmp_path
):
    if not release.is_first:
        pytest.skip("later releases know these fields")
    new_fields = {"late": Field("float32", late=True), "json": Field("json")}
    for name, field in new_fields.items():
        client.create_buffer(name, capacity=9, schema={"x": Field("int64"), "y": field})
    client.create_buffer("plain", capacity=9).extend({"x": [1, 2, 3]})
    if "," not in client.url:
        grouped = client.create_buffer("grouped", capacity=9, group_by="x", group_size=2)
        grouped.extend({"x": [1, 2, 1]})

    release.run("use_beside_new_fields", client.url, *new_fields, cwd=tmp_path)
    for name, field in new_fields.items():
        info = client.buffer(name).info()
        assert (info.schema["y"], info.size, info.config["alpha"]) == (field, 0, 0.6)
        assert info.problems == []


@pytest.mark.parametrize("client", ["shards"], indirect=True)
def test_the_releases_sdk_is_refused_by_shards_with_a_limiter(release, client, tmp_path):
    if not release.is_first:
        pytest.skip("later releases apply the limiter")
    release.run("use_limited_shards", client.url, cwd=tmp_path)


def test_the_releases_sdk_is_refused_once_a_shard_was_replaced(release, start_server, tmp_path):
    if not release.is_first:
        pytest.skip("later releases follow a replacement")
    old, other, new = (start_server() for _ in range(3))
    with replayhub.Client([old.url, other.url]) as client:
        buffer = client.create_buffer("b", capacity=10)
        old.kill()
        buffer.replace_shard(old.url, new.url)
    old.start()
    release.run("use_replaced_shards", f"{old.url},{other.url}", client.url, cwd=tmp_path)


# Other calls are served between a job's end and the moment when its caller hears of that.
LATE_NEWS = """
    import asyncio
    from replayhub_server.service.waiting import WaitQueues

    async def exclusively(self, job, at_once=WaitQueues.exclusively):
        result = await at_once(self, job)
        await asyncio.sleep(0.2)
        return result

    WaitQueues.exclusively = exclusively
"""


@pytest.mark.parametrize("client", ["one", "shards"], indirect=True)
def test_the_releases_sdk_goes_on_while_fields_are_added(release, client, tmp_path, background):
    add_fields_under(release, client, tmp_path, background)


def test_the_releases_sdk_sees_no_field_before_add_field_returns(
    release, start_server, tmp_path, background
):
    add_fields_under(release, start_server(prelude=LATE_NEWS).client(), tmp_path, background)


def add_fields_under(release, client, tmp_path, background):
    if not release.is_first:
        pytest.skip("later releases see these fields")
    buffer = client.create_buffer("b", capacity=300)
    program = background(release.run, "use_while_fields_are_added", client.url, cwd=tmp_path)
    for name, field in (("weight", Field("float32")), ("meta", Field("json"))):
        sampled = buffer.info().sampled
        until(lambda: buffer.info().sampled > sampled + 100 or program.done())  # noqa: B023
        buffer.add_field(name, field, 2)
    while not program.done():
        buffer.extend({"x": [-1] * 30})
    program.result()
    assert set(buffer.sample(100)["meta"]) == {2}


def test_the_releases_sdk_never_misreads_a_tree_with_a_structure(release, client, tmp_path):
    if not release.is_first:
        pytest.skip("later releases know these trees")
    client.publish("plain", {"w": (1, [2, 3])})
    client.publish("structured", {"w": {0: None}})
    plain, refusal = release.run("fetch_values", client.url, cwd=tmp_path).splitlines()
    assert plain == "{'w': (1, [2, 3])}"
    assert refusal.endswith("too old for: upgrade it")


def test_a_tree_with_a_structure_needs_a_newer_server(release, release_urls):
    if not release.is_first:
        pytest.skip("later releases know these trees")
    with (
        replayhub.Client(release_urls[0]) as client,
        pytest.raises(replayhub.InvalidRequestError, match="upgrade the server"),
    ):
        client.publish("structured", {"w": {0: None}})


def test_todays_sdk_asks_for_no_patches_if_one_shard_is_of_the_release(
    today, release_urls, shared_server, tmp_path
):
    urls = f"{shared_server.url},{release_urls[0]}"
    try:
        today.run("use_patched_frames", urls, cwd=tmp_path)
    finally:
        with replayhub.Client(urls) as client:
            client.delete_buffer("film")


def test_the_releases_sdk_sends_its_token_and_its_retries_take_effect_once(
    release, start_server, start_proxy, tmp_path
):
    server = start_server("--token", "writing-token", "--read-token", "reading-token")
    proxy = start_proxy(server)
    for request in (b"/store", b"/store", b"/update-priorities", b"/sample", b"/sample"):
        proxy.drop(request)
    release.run("use_guarded_queue", proxy.url, "writing-token", "reading-token", cwd=tmp_path)
    with server.client(token="writing-token") as client:
        assert (proxy.faults, contents(client.buffer("queue"))) == (5, [4, 5])


@pytest.mark.parametrize("count", [1, 2], ids=["one", "shards"])
def test_todays_sdk_works_against_the_releases_servers(today, release_urls, count, tmp_path):
    url = ",".join(release_urls[:count])
    unused = json.loads(today.run("use_sdk", url, "--older-server", cwd=tmp_path))
    assert "Buffer.sample" not in unused


@pytest.mark.parametrize("count", [1, 2], ids=["one", "shards"])
def test_what_the_releases_server_lacks_asks_for_an_upgrade(release, release_urls, count):
    if not release.is_first:
        pytest.skip("only the first release has no rollouts")
    with replayhub.Client(release_urls[:count]) as client:
        queue = client.create_buffer("lacking", kind="queue", capacity=10)
        queue.extend({"x": [1, 2]})
        create = functools.partial(client.create_buffer, "new", capacity=4)
        x, late = replayhub.Field("int8"), replayhub.Field("int8", late=True)
        calls = {
            "call 'take": lambda: queue.take(1),
            "call 'dropped'": queue.dropped,
            "call 'add-field'": lambda: queue.add_field("y", x, 0),
            "call 'delete-snapshot'": lambda: queue.delete_snapshot("a"),
            "names for snapshots": lambda: queue.snapshot("a"),
            "way to change a capacity": lambda: queue.configure(capacity=20),
            "option 'min_version'": lambda: queue.configure(min_version=1),
            "option 'group_by'": lambda: create(group_by="x", group_size=2),
            "option 'max_deliveries'": lambda: create(max_deliveries=2),
            "role 'version'": lambda: create(roles={"version": "x"}),
            "late fields": lambda: create(schema={"x": x, "y": late}),
            "option 'offsets'": lambda: queue.sample(1, offsets={"x": [0]}),
            "option 'gamma' for get": lambda: queue.get([1], gamma=0.5),
            "option 'sequence_length' for epoch": lambda: queue.epoch(1, sequence_length=1),
            "json fields": lambda: create(schema={"x": replayhub.Field("json")}),
        }
        if count == 1:
            calls["call 'take-step'"] = lambda: queue.take_step(0, 1)
            calls["call 'commit-step'"] = lambda: queue.commit_step(0)
        for lack, call in calls.items():
            with pytest.raises(
                replayhub.InvalidRequestError, match=f"no {lack}.*upgrade the server$"
            ):
                call()
        with pytest.raises(replayhub.InvalidRequestError, match="did you mean 'min_size'"):
            queue.configure(min_sise=1)
        info = queue.info()
        client.delete_buffer("lacking")
    assert info.dropped == {"stale": 0, "timeout": 0, "equal": 0, "undeliverable": 0}
    assert (info.size, info.ready_groups, info.leases) == (2, 2, 0)


@pytest.mark.parametrize("count", [1, 2], ids=["one", "shards"])
def test_a_cancelled_sample_from_the_releases_server_goes_to_the_next(
    release, release_urls, count, caplog
):
    if not release.is_first:
        pytest.skip("only the first release has no leases")

    async def main():
        async with replayhub.AsyncClient(release_urls[:count]) as client:
            queue = await client.create_buffer("unleased", kind="queue", capacity=10)
            drawing = asyncio.create_task(queue.sample(2))
            await waits_at_server(queue)
            # With the loop blocked, so that the reply is sent but not read.
            with replayhub.Client(client.url) as other:
                other.buffer("unleased").extend({"x": [1, 2, 3, 4]})
            drawing.cancel()
            await asyncio.wait([drawing])
            async with queue.batches(2) as batches:
                drawn = [await anext(batches), await queue.sample(2)]
            await client.delete_buffer("unleased")
        return replayhub.concat(drawn)["x"].tolist()

    assert asyncio.run(main()) == [1, 2, 3, 4]
    assert "its server is too old to take rows back" in caplog.text


@pytest.mark.parametrize("count", [1, 2], ids=["one", "shards"])
def test_the_releases_server_can_be_exported_from_but_not_copied(
    release, release_urls, client, tmp_path, caplog, monkeypatch, count
):
    if not release.is_first:
        pytest.skip("later releases have instants")
    with replayhub.Client(release_urls[:count]) as old:
        buffer, new = (
            old.create_buffer("old", capacity=99),
            client.create_buffer("new", capacity=99),
        )
        for start in (0, 5, 10):
            buffer.add_episode(steps(start, start + 5, "terminated"))
        assert replayhub.datasets.save(buffer, tmp_path / "a.npz").episodes == 3
        assert "one instant only if nothing updates its items" in caplog.text
        replayhub.datasets.load(tmp_path / "a.npz", new)
        assert (contents(new), new.info().episodes) == (list(range(15)), 3)
        for source, target in (buffer, client), (new, old):
            with pytest.raises(replayhub.InvalidRequestError, match="upgrade the server"):
                source.copy_to(target)

        get = Walker._get
        monkeypatch.setattr(Walker, "_get", lambda *a: (buffer.delete(a[1][:1]), get(*a))[1])
        with pytest.raises(replayhub.ConflictError, match="evicted, consumed or deleted meanwhile"):
            replayhub.datasets.save(buffer, tmp_path / "a.npz")
        old.delete_buffer("old")


def test_a_timeout_from_the_releases_server_shows_its_message(release_urls):
    with replayhub.Client(release_urls[0]) as client:
        buffer = client.create_buffer("slow", capacity=100, min_size=17)
        buffer.extend({"x": [1, 2, 3]})
        url = f"{release_urls[0]}/v1/buffers/slow/sample?timeout=0.05"
        sent = httpx.post(url, json={"n": 1}, trust_env=False).json()["error"]["message"]
        with pytest.raises(replayhub.WaitTimeoutError) as caught:
            buffer.sample(1, timeout=0.05)
        client.delete_buffer("slow")
    assert "17" in sent
    assert str(caught.value) == sent


@pytest.mark.parametrize("kind", ["uniform", "fifo", "random_replace", "prioritized", "queue"])
def test_the_options_of_a_buffer_keep_their_names_and_defaults(release_urls, client, kind):
    with replayhub.Client(release_urls[0]) as old:
        config = old.create_buffer(kind, kind=kind, capacity=10).info().config
        old.delete_buffer(kind)
    by_default = client.create_buffer("by-default", kind=kind, capacity=10)
    spelled_out = client.create_buffer("spelled-out", **config)
    by_default.configure(**{name: config[name] for name in CHANGEABLE})
    for buffer in (by_default, spelled_out):
        assert {name: buffer.info().config[name] for name in config} == config


@pytest.mark.parametrize("count", [1, 2], ids=["one", "shards"])
def test_the_releases_sdk_does_not_notice_that_idle_connections_are_closed(
    release, start_server, tmp_path, count
):
    prelude = """
        from replayhub_server.api import listener
        listener.IDLE_SECONDS, listener.SWEEP_SECONDS = 0.3, 0.05
    """
    urls = ",".join(start_server(prelude=prelude).url for _ in range(count))
    release.run("use_after_pauses", urls, cwd=tmp_path)


def test_the_wait_of_the_releases_sdk_goes_on_through_a_retry(
    release, server, start_proxy, background, tmp_path
):
    queue, proxy = server.client().create_buffer("q", kind="queue", capacity=1), start_proxy(server)
    learner = background(release.run, "use_through_a_cut", proxy.url, cwd=tmp_path)

    def seconds():
        found = re.search(r"after (\d+) s", "".join(queue.info().waiting))
        return int(found[1]) if found else 0

    until(lambda: seconds() >= 3, 90)
    sent = proxy.sent_bytes
    proxy.hang_up()
    until(lambda: proxy.sent_bytes > sent)
    assert until(seconds) >= 3
    queue.add({"x": 7})
    assert learner.result().strip() == "7"
