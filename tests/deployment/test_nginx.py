import contextlib
import itertools
import logging
import math
import re

import numpy as np
import pytest

import replayhub
from harness import contents, numbered
from nginx import Nginx, plain_config
from programs import ROOT
from replayhub import Field, InvalidRequestError, datasets

pytestmark = pytest.mark.also_on_shards

NAMES_THE_LIMIT = r"proxy.*client_max_body_size"


@pytest.fixture
def proxied(client, tmp_path, caplog):
    """Gives nginx, and the same buffer through it. No test here may log a warning."""
    with contextlib.ExitStack() as stack:

        def proxied(buffer, directives="", timeout=20):
            urls = client._backend.context.urls
            nginx = Nginx(tmp_path / "nginx", plain_config(urls, directives))
            stack.callback(nginx.stop)
            outside = replayhub.Client(
                [f"{nginx.url}/{n}" for n in range(len(urls))], timeout=timeout
            )
            return nginx, stack.enter_context(outside).buffer(buffer.name)

        yield proxied
    logged = [r.message for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert [message for message in logged if not message.startswith("waiting: ")] == []


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def episodes(buffer):
    return sorted(episode["x"].tolist() for episode in buffer.episodes())


def test_a_writer_splits_its_batches_and_remembers_the_size(make, proxied):
    nginx, buffer = proxied(make("prioritized", 12_000))
    wide = noise(4096, 2048)
    with buffer.writer(flush_interval=math.inf) as writer:
        for x in range(4096):
            writer.add({"x": x, "wide": wide[x]}, float(x))
            if x % 700 == 699:
                writer.end_episode()
            if x == 2047:
                writer.flush()
                refusals = nginx.count(413)
    assert 0 < refusals == nginx.count(413) <= 3
    stored = buffer.get(buffer.ids())
    assert stored["x"].tolist() == stored.priorities.tolist() == list(range(4096))
    assert np.array_equal(stored["wide"], wide)
    assert episodes(buffer) == [list(range(x, x + 700)) for x in range(0, 3500, 700)]


def test_split_batches_keep_the_episodes_and_frames_of_a_vector_environment(make, proxied):
    nginx, buffer = proxied(make(capacity=3000, frames={"obs": 0}))
    frames, lengths = noise(153, 4, 64, 64), np.array([10, 25, 50, 75])
    with buffer.writer(num_envs=4, flush_interval=math.inf) as writer:
        for t in range(150):
            x = 1000 * np.arange(4) + t
            obs = frames[t : t + 4].swapaxes(0, 1)
            writer.add({"x": x, "obs": obs, "terminated": (t + 1) % lengths == 0})
    assert nginx.count(413)
    assert episodes(buffer) == [
        list(range(1000 * env + t, 1000 * env + t + length))
        for env, length in enumerate(lengths)
        for t in range(0, 150, length)
    ]
    stored = buffer.get(buffer.ids())
    assert len(stored["x"]) == 600
    for x, obs in zip(stored["x"], stored["obs"], strict=True):
        assert np.array_equal(obs, frames[x % 1000 : x % 1000 + 4, x // 1000])


def test_a_refusal_that_comes_before_the_body_is_sent_is_heard(make, proxied):
    nginx, buffer = proxied(make(), "lingering_close off;", timeout=5)
    with buffer.writer(flush_interval=math.inf) as writer:
        writer.extend({"x": np.arange(30), "wide": noise(30, 400_000)})
    assert nginx.count(413)
    assert contents(buffer) == list(range(30))
    with pytest.raises(InvalidRequestError, match=NAMES_THE_LIMIT):
        buffer.extend({"x": np.arange(30), "wide": np.zeros((30, 400_000), np.uint8)})


@pytest.mark.parametrize("flushes", [False, True])
def test_only_an_item_that_is_too_large_by_itself_is_dropped(make, proxied, flushes):
    schema = {"x": Field("int64"), "blob": Field("bytes")}
    nginx, buffer = proxied(make(capacity=3000, schema=schema))
    with buffer.writer(flush_interval=math.inf) as writer:
        for x in range(12):
            writer.add({"x": x, "blob": bytes(1_500_000 if x in (3, 7) else 1)})
            if x == 2 and flushes:
                writer.flush()
            if x % 3 == 2:
                writer.end_episode()
        with pytest.raises(InvalidRequestError, match=f"{NAMES_THE_LIMIT}.*dropped 2 such items"):
            writer.flush()
        assert contents(buffer) == [0, 1, 2, 4, 5, 6, 8, 9, 10, 11]
        assert episodes(buffer) == [[0, 1, 2], [9, 10, 11]]
        before = nginx.count(200)
        writer.extend({"x": np.arange(500), "blob": [b"small"] * 500})
        writer.flush()
        assert nginx.count(200) - before < 20


def test_calls_that_cannot_split_name_the_limit_and_store_nothing(make, proxied):
    _, buffer = proxied(make())
    items = {"x": np.arange(30), "wide": noise(30, 200_000)}
    for call in (buffer.extend, buffer.add_episode, lambda v: buffer._client.publish("w", v)):
        with pytest.raises(InvalidRequestError, match=NAMES_THE_LIMIT):
            call(items)
    assert len(buffer) == 0
    buffer.extend({name: column[:3] for name, column in items.items()})
    assert buffer.sample(64)["wide"].shape == (64, 200_000)


@pytest.mark.parametrize("options", [{}, {"max_times_sampled": 1000}])
def test_a_learners_updates_are_sent_in_requests_that_fit(make, proxied, options):
    direct = make(capacity=300, **options)
    ids = direct.extend({"h": np.zeros((60, 12_000), np.uint8)})
    nginx, buffer = proxied(direct)
    with buffer.batches(2) as batches:
        for step in range(1, 11):
            next(batches)
            for rows in (ids[:30], ids[30:]) * 3:
                batches.update(rows, {"h": np.full((30, 12_000), step, np.uint8)})
    assert nginx.count(413) < 20
    assert (direct.get(ids)["h"] == 10).all()


def test_an_update_that_is_too_large_by_itself_does_not_stop_the_learner(make, proxied):
    direct = make("prioritized")
    ids = direct.extend({"h": np.zeros((2, 1_500_000), np.uint8)})
    _, buffer = proxied(direct)
    with buffer.batches(1, fields=[]) as batches:
        batches.update(ids[:1], {"h": np.ones((1, 1_500_000), np.uint8)})
        batches.update_priorities(ids, [3, 3])
        with pytest.raises(InvalidRequestError, match=f"update was dropped.*{NAMES_THE_LIMIT}"):
            list(itertools.islice(batches, 50))
        assert len(list(itertools.islice(batches, 5))) == 5
    stored = direct.get(ids)
    assert (stored.priorities.tolist(), stored["h"].any()) == ([3, 3], False)


def test_a_dataset_is_imported_in_pieces_that_fit(make, proxied, tmp_path):
    source, (nginx, buffer) = make(), proxied(make(capacity=300))
    source.add_episode({"x": np.arange(30), "wide": noise(30, 200_000)})
    datasets.save(source, tmp_path / "steps.npz")
    datasets.load(tmp_path / "steps.npz", buffer)
    assert nginx.count(413)
    assert episodes(buffer) == [list(range(30))]


@pytest.mark.parametrize("call", ["sample", "batches"])
def test_a_learner_waits_through_the_proxys_timeouts(make, proxied, background, call):
    queue = make("queue")
    _, buffer = proxied(queue, "proxy_read_timeout 700ms;", timeout=2)

    def learn():
        if call == "sample":
            return [buffer.sample(3, timeout=60)["x"].tolist() for _ in range(2)]
        with buffer.batches(3) as batches:
            return [batch["x"].tolist() for batch in itertools.islice(batches, 2)]

    learner = background(learn)
    with pytest.raises(TimeoutError):
        learner.result(3)
    queue.extend(numbered(0, 6))
    assert learner.result() == [[0, 1, 2], [3, 4, 5]]


def test_a_blocked_writer_waits_through_the_proxys_timeouts(make, proxied, background):
    queue = make("queue", 6)
    _, buffer = proxied(queue, "proxy_read_timeout 700ms;", timeout=2)
    with buffer.writer() as writer:
        writer.extend(numbered(0, 12))
        flushing = background(writer.flush)
        with pytest.raises(TimeoutError):
            flushing.result(3)
        assert sorted(x for _ in range(4) for x in queue.sample(3)["x"]) == list(range(12))
        flushing.result()
    assert len(queue) == 0


def test_a_writer_splits_a_store_that_the_server_refuses(start_server):
    server = start_server("--max-memory", "256MiB", "--max-in-flight", "4MiB")
    with server.client() as client:
        buffer, wide = client.create_buffer("b", capacity=2000), noise(2000, 8000)
        with pytest.raises(InvalidRequestError, match="max-in-flight"):
            buffer.extend({"x": np.arange(1000), "wide": wide[:1000]})
        with buffer.writer() as writer:
            writer.extend({"x": np.arange(2000), "wide": wide})
        assert buffer.get(buffer.ids(), fields="x")["x"].tolist() == list(range(2000))


def test_the_configuration_in_the_docs_takes_large_bodies(shared_server, tmp_path):
    [config] = re.findall(r"(?s)```nginx\n(.*?)```", (ROOT / "docs/server.md").read_text("utf-8"))
    config = config.replace("127.0.0.1:8000", f"127.0.0.1:{shared_server.port}")
    nginx = Nginx(tmp_path / "nginx", config.replace("listen 8080", "listen ADDRESS"))
    try:
        with replayhub.Client(f"{nginx.url}/replay") as client:
            buffer = client.create_buffer("documented", capacity=30)
            buffer.extend({"x": noise(30, 200_000)})
            assert np.array_equal(buffer.get(buffer.ids())["x"], noise(30, 200_000))
            client.delete_buffer("documented")
    finally:
        nginx.stop()
