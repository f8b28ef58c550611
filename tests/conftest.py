import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings

import replayhub
from harness import ALL_ON_DISK, Server
from proxy import Proxy
from replayhub._backends.sharded.state.shard_map import ShardMap

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name in ("REPLAYHUB_URL", "REPLAYHUB_TOKEN")]:
    del os.environ[variable]

# A shell's background jobs ignore SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_numbers = itertools.count()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left with one after the others have finished."""

    def is_long(item):
        return item.path.name in ("test_example.py", "test_ray.py") or item.get_closest_marker(
            "packaging"
        )

    items.sort(key=lambda item: not is_long(item))


@pytest.fixture(autouse=True)
def seeded_choice_of_shards():
    """A test's clients choose shards the same way in every run, also if the buffer has no seed."""
    new_generator, seeds, pid = ShardMap.new_generator, itertools.count(), os.getpid()

    def seeded(shard_map):
        # Forked children would all get the same seed.
        if shard_map.config["seed"] is None and os.getpid() == pid:
            return np.random.default_rng(next(seeds))
        return new_generator(shard_map)

    # Not `monkeypatch`, which would then be undone only after every other fixture has ended.
    with mock.patch.object(ShardMap, "new_generator", seeded):
        yield


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("shared"), "--max-memory", "8GiB").start()
    yield server
    server.kill()
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def shared_shards(tmp_path_factory):
    servers = [Server(tmp_path_factory.mktemp("shard"), "--max-memory", "8GiB") for _ in range(3)]
    yield [server.start() for server in servers]
    for server in servers:
        server.kill()
    assert not any("Traceback" in server.log for server in servers)


@pytest.fixture(scope="session")
def shared_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    server = Server(folder, "--max-memory", "8GiB", prelude=ALL_ON_DISK, reimport=False).start()
    yield server
    server.kill()
    assert "Traceback" not in server.log


def pytest_generate_tests(metafunc):
    """Tests that are marked `also_on_shards` run in memory, on three shards and on disk."""
    node = metafunc.definition
    names = set(metafunc.fixturenames)
    if "client" not in names or names & {"shared_server", "start_server"}:
        return
    others = []
    if node.get_closest_marker("also_on_shards"):
        others = ["disk"] if node.get_closest_marker("one_server") else ["shards", "disk"]
    elif node.get_closest_marker("also_on_disk"):
        others = ["disk"]
    if node.get_closest_marker("in_memory"):
        others.remove("disk")
    if others:
        metafunc.parametrize("client", ["one", *others], indirect=True)


@pytest.fixture
def client(request):
    if (where := getattr(request, "param", "one")) == "shards":
        servers = request.getfixturevalue("shared_shards")
    else:
        servers = [request.getfixturevalue("shared_disk" if where == "disk" else "shared_server")]
    with replayhub.Client([server.url for server in servers], timeout=20) as client:
        yield client
        for info in client.buffers():
            client.delete_buffer(info.name)


@pytest.fixture
def make(client):
    """Create a buffer under a fresh name."""

    def make(kind="uniform", capacity=100, **options):
        if "prioritized" in (kind, options.get("sampler")):
            options = {"alpha": 1, "epsilon": 0, **options}
        options.setdefault("seed", 0)
        return client.create_buffer(f"b{next(_numbers)}", kind=kind, capacity=capacity, **options)

    return make


@pytest.fixture
def start_server(tmp_path):
    """Start a server of the test's own."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", *flags, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()
    assert not any("Traceback" in server.log for server in servers), [s.log for s in servers]


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def start_proxy():
    proxies = []

    def start(server):
        proxies.append(Proxy(server.port))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


@pytest.fixture
def background():
    """Run a call in a thread, and return its future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
