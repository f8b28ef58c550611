"""`launch` on a real cluster of two nodes. test_ray.py runs this file, in a network namespace."""

import contextlib
import inspect
import itertools
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import replayhub
from harness import contents, until
from programs import ROOT, environment, run
from replayhub.integrations.ray import launch

# Ray leaves files open, and warns of its own future.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]

ADDRESSES = ["127.0.0.1", "127.0.0.2"]
MEMORY = 2**30


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"], "run test_ray.py"
    # Older releases of Ray have no token, and no such option.
    has_token = "enable_token_auth" in inspect.signature(Cluster).parameters
    cluster = Cluster(**{"enable_token_auth": False} if has_token else {})
    for address in ADDRESSES:
        add_node(cluster, address)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def add_node(cluster, address):
    cluster.add_node(node_ip_address=address, memory=MEMORY, include_dashboard=False)


def is_up(interface):
    return psutil.net_if_stats()[interface].isup


def servers():
    """Every server of this cluster, with the processes that run them for their actors."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_server = "replayhub_server.cli.private" in process.cmdline()
            if is_server and process.environ().get("TMPDIR") == tempfile.gettempdir():
                found.append(process)
    return found


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert servers() == []
    assert list(Path(tempfile.gettempdir()).glob("replayhub-*")) == []
    until(lambda: ray.available_resources().get("memory") == 2 * MEMORY)


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


def server_at(url):
    for connection in psutil.net_connections():
        if connection.status == psutil.CONN_LISTEN and connection.laddr == address_of(url):
            return psutil.Process(connection.pid)
    return None


def node_of(server):
    (raylet,) = [process for process in server.parents() if process.name() == "raylet"]
    return re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]


def kill_actor(server):
    """Its server holds the port and the folder until a successor has failed for want of them."""
    before = set(servers())
    server.suspend()
    try:
        server.parent().parent().kill()
        successors = until(lambda: set(servers()) - before, 120)
        assert not psutil.wait_procs(successors, 120)[1]
    finally:
        server.resume()


def actor_class():
    """Defined in a function, so that Ray sends the class itself: workers cannot import tests."""

    class Actor:
        def __init__(self, client, number):
            self.buffer = client.buffer("b")
            self.first = self.next = number * 1_000_000
            self.rng = np.random.default_rng(number)
            self.stopping = False

        def play(self):
            """Numbered episodes, until told to stop. Returns the numbers, all acknowledged."""
            while not self.stopping:
                # Each new writer draws a shard, so that both are being written to when they die.
                with self.buffer.writer(batch_size=16) as writer:
                    for _ in range(5):
                        writer.extend(self.episode())
                        time.sleep(0.01)
            return range(self.first, self.next)

        def episode(self):
            obs, x = self.rng.normal(size=(10, 2)), self.next + np.arange(10)
            self.next += 10
            return {"x": x, "obs": obs, "reward": obs @ [2, -3], "terminated": x == x[-1]}

        def stop(self):
            self.stopping = True

    return ray.remote(max_concurrency=2)(Actor)


class Learner:
    """A linear model of the reward."""

    def __init__(self, batches):
        self.batches, self.weights = batches, np.zeros(2)

    def step(self):
        """Returns the shards that it drew from."""
        batch = next(self.batches)
        error = batch["reward"] - batch["obs"] @ self.weights
        self.weights += 0.1 * (batch.weights * error) @ batch["obs"] / len(error)
        self.batches.update_priorities(batch.ids, np.abs(error) + 1)
        return set((batch.ids >> 53).tolist())

    def has_learnt(self):
        return np.allclose(self.weights, [2, -3], atol=0.01)


def test_training_outlives_its_shards_and_a_second_launch_finds_every_item(tmp_path, cluster):
    with launch(shards=2, max_memory="200MiB", data_dir=tmp_path) as client:
        urls = client.url.split(",")
        # server_at finds only what listens on that very address, and not on all of them.
        homes = [node_of(server_at(url)) for url in urls]
        assert set(homes) == {node["NodeID"] for node in ray.nodes()}
        assert sorted(address_of(url)[0] for url in urls) == ADDRESSES
        with replayhub.Client(urls) as stranger, pytest.raises(replayhub.AuthError):
            stranger.buffers()
        with pytest.raises(replayhub.MemoryLimitError, match="200 MiB"):
            client.create_buffer("large", capacity=10**7, schema={"x": replayhub.Field("int64")})

        buffer = client.create_buffer(
            "b", kind="prioritized", capacity=1_000_000, durability="journal", seed=0
        )
        actors = [actor_class().remote(client, number) for number in range(2)]
        playing = [actor.play.remote() for actor in actors]
        with buffer.batches(64) as batches:
            learner = Learner(batches)
            until(lambda: len(learner.step()) == 2 and writers_at_work(buffer) == {0, 1}, 120)
            for url, home, kill in zip(urls, homes, (psutil.Process.kill, kill_actor), strict=True):
                server = server_at(url)
                actor = server.parent().parent()
                kill(server)
                until(lambda: len(learner.step()) == 1 and buffer.info().problems)
                until(lambda: len(learner.step()) == 2 and not buffer.info().problems, 120)
                assert server_at(url) != server
                assert node_of(server_at(url)) == home
                # An actor that outlives its server keeps the memory that Ray gave it.
                assert (server_at(url).parent().parent() == actor) == (kill is not kill_actor)
            size = len(buffer)
            until(lambda: learner.step() and len(buffer) > size and learner.has_learnt())

        ray.get([actor.stop.remote() for actor in actors])
        acknowledged = Counter(itertools.chain(*ray.get(playing)))
        assert Counter(contents(buffer)) == acknowledged
        # No journal has these, and nobody flushes their writer but close().
        writer = client.create_buffer("late", capacity=10).writer(flush_interval=1000)
        writer.extend({"x": [1, 2, 3]})
    assert servers() == []
    with pytest.raises(replayhub.ServerUnavailableError, match=r"stopped by close\(\)$"):
        len(buffer)

    with pytest.raises(replayhub.ConflictError, match="pass shards=2"):
        launch(shards=3, data_dir=tmp_path)
    with socket.create_server(address_of(urls[1])):
        again = launch(shards=2, data_dir=tmp_path)
    assert [url in urls for url in again.url.split(",")] == [True, False]
    assert Counter(contents(again.buffer("b"))) == acknowledged
    assert contents(again.buffer("late")) == [1, 2, 3]

    # Ray ends the actors at once. Their servers must still save.
    again.buffer("late").add({"x": 4})
    saved = set(tmp_path.glob("*/buffers/late-*/*.snapshot"))
    ray.shutdown()
    again.close()
    assert not ray.is_initialized()
    ray.init(address=cluster.address)
    until(lambda: not servers())
    assert set(tmp_path.glob("*/buffers/late-*/*.snapshot")) - saved


def test_training_outlives_a_node(tmp_path, cluster):
    """Two launches share the death: one has a folder that every node sees, and one has not."""
    (head,) = [node for node in ray.nodes() if node["NodeManagerAddress"] == ADDRESSES[0]]
    (doomed,) = cluster.worker_nodes
    on_head = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
    try:
        with (
            launch(shards=2, max_memory="200MiB", data_dir=tmp_path) as shared,
            launch(shards=2, max_memory="200MiB") as separate,
            contextlib.ExitStack() as stack,
        ):
            options = {"kind": "prioritized", "capacity": 1_000_000, "durability": "journal"}
            buffers = [client.create_buffer("b", **options) for client in (shared, separate)]
            actors = [
                actor_class().options(num_cpus=0, scheduling_strategy=on_head).remote(client, 0)
                for client in (shared, separate)
            ]
            playing = [actor.play.remote() for actor in actors]
            learners = [Learner(stack.enter_context(buffer.batches(64))) for buffer in buffers]
            for learner in learners:
                until(lambda learner=learner: len(learner.step()) == 2, 120)
            (old_url,) = [url for url in separate.url.split(",") if ADDRESSES[1] in url]
            old_client = pickle.dumps(shared)

            # As with a machine that dies, no server has the time to save.
            dying = [server for server in servers() if node_of(server) == doomed.node_id]
            for server in dying:
                server.suspend()
            cluster.remove_node(doomed)
            for server in dying:
                with contextlib.suppress(psutil.NoSuchProcess):
                    server.kill()

            for learner in learners:
                until(lambda learner=learner: len(learner.step()) == 1)
                learner.weights[:] = 0
            for learner in learners:
                until(lambda one=learner: len(one.step()) == 2 and one.has_learnt(), 120)
            ray.get([actor.stop.remote() for actor in actors])
            acknowledged = ray.get(playing)
            stack.close()

            assert sorted(contents(pickle.loads(old_client).buffer("b"))) == list(acknowledged[0])
            assert buffers[0].info().replacements == []
            (replacement,) = buffers[1].info().replacements
            left = contents(buffers[1])
            assert len(set(left)) == len(left)
            assert replacement.lost_items == len(acknowledged[1]) - len(left) > 0
            assert replacement.old_url == old_url
            for client in (shared, separate):
                assert ADDRESSES[1] not in client.url
                assert len(client.create_buffer("later", capacity=4).extend({"x": range(4)})) == 4
    finally:
        # What the dead machine would have taken with it.
        for folder in Path(tempfile.gettempdir()).glob("replayhub-*"):
            shutil.rmtree(folder)
        if not cluster.worker_nodes:
            add_node(cluster, ADDRESSES[1])


def writers_at_work(buffer):
    return {x // 1_000_000 for x in contents(buffer)}


def test_the_end_of_the_driver_flushes_saves_and_stops(tmp_path, cluster):
    script = (
        "from replayhub.integrations.ray import launch\n"
        "buffer = launch(shards=1, data_dir='saved').create_buffer('b', capacity=9)\n"
        "writer = buffer.writer(flush_interval=1000)\n"
        "writer.add({'x': int.from_bytes(b'flushed', 'little')})\n"
    )
    run(sys.executable, "-c", script, cwd=tmp_path, env=environment(RAY_ADDRESS=cluster.address))
    assert servers() == []
    (snapshot,) = tmp_path.glob("saved/shard-0-of-1/buffers/b-*/*.snapshot")
    assert b"flushed" in snapshot.read_bytes()


def test_a_shard_that_fits_nowhere_is_an_error():
    with pytest.raises(replayhub.MemoryLimitError, match="shard-2-of-3 fits nowhere"):
        launch(shards=3, max_memory="600MiB")
    occupier = ray.util.placement_group([{"memory": MEMORY}] * 2)
    assert occupier.wait(30)
    with pytest.raises(replayhub.WaitTimeoutError, match=r"shard-0-of-2 .* needs 512 MiB"):
        launch(shards=2, timeout=0.2)
    ray.util.remove_placement_group(occupier)


def test_a_server_that_cannot_start_is_an_error_and_stops_the_others(tmp_path):
    (tmp_path / "shard-1-of-2").write_text("a file")
    with pytest.raises(replayhub.StorageError, match=r"shard-1-of-2 on .* as the data folder"):
        launch(shards=2, data_dir=tmp_path)


def test_a_single_servers_folder_is_refused(tmp_path):
    with replayhub.local(data_dir=tmp_path) as client:
        client.create_buffer("b", capacity=1)
    with pytest.raises(replayhub.ConflictError, match="the buffers of a single server"):
        launch(shards=1, data_dir=tmp_path)


@pytest.mark.parametrize(
    "wrong", [{"shards": 0}, {"max_memory": "lots"}, {"data_dir": 3}, {"token": "a b"}]
)
def test_arguments_are_checked(wrong):
    with pytest.raises(replayhub.InvalidRequestError, match=f"^{next(iter(wrong))} "):
        launch(**{"shards": 2, **wrong})


def test_the_example_trains_and_reports(tmp_path, cluster):
    """For a round only, which keeps these tests short."""
    flags = ["--actors", "1", "--shards", "1", "--steps", "30"]
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "ray_apex.py", *flags],
        cwd=tmp_path,
        env=environment(RAY_ADDRESS=cluster.address),
        capture_output=True,
        text=True,
    )
    score = re.search(r"mean return over 20 episodes: ([\d.]+)", done.stdout)
    assert score, done.stderr
    assert "buffer '" not in done.stderr
    assert done.returncode == (float(score[1]) < 195)
