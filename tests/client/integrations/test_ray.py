"""Ray looks up outside addresses as it starts, so it runs in a network with only loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import replayhub
from programs import ROOT, environment, require
from replayhub.integrations._ray.nodes import Node, check_folders, deal, new_home, to_bytes
from replayhub.integrations._ray.shard import Folder
from replayhub_server.service.settings import parse_settings


def isolated():
    """What goes before a command to give it a network namespace of its own."""
    up = ["sh", "-c", '"$0" link set lo up && exec "$@"', require("ip")]
    prefix = [require("unshare"), "--map-root-user", "--net", *up]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(f"network namespaces are not available: {trial.stderr}")
    return prefix


@pytest.mark.timeout(900)
def test_on_a_cluster_of_two_nodes(tmp_path):
    """One test here, so that one worker starts one cluster for all of those in the other file."""
    tests = Path(__file__).with_name("on_ray_cluster.py")
    command = [*isolated(), sys.executable, "-m", "pytest", tests, "-p", "no:cacheprovider"]
    output = tmp_path / "output"
    # Ray's sockets need a shorter path than tmp_path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, output.open("w") as log:
        env = {name: value for name, value in environment().items() if not name.startswith("RAY_")}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "TMPDIR": folder}
        with subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
        ) as process:
            try:
                process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output.read_text()


@pytest.mark.parametrize("size", ["16GiB", "1.5 gb", "500MB", "2k", "3TiB", "77", 4096, 2e9])
def test_sizes_mean_what_they_do_to_the_server(size):
    assert to_bytes(size) == parse_settings({"max_memory": size}).max_memory


NAMES = [f"shard-{number}-of-3" for number in range(3)]


def test_shards_go_only_where_they_fit_and_share_half_of_the_tightest_node():
    small, large = nodes = [Node("a", "10.0.0.1", 60), Node("b", "10.0.0.2", 300)]
    assert deal(NAMES, nodes, None) == ([large, small, large], 30)
    assert deal(NAMES, nodes, 100) == ([large] * 3, 100)
    with pytest.raises(replayhub.MemoryLimitError, match="shard-2-of-3 fits nowhere"):
        deal(NAMES, nodes, 101)


def test_shards_follow_their_buffers_on_separate_disks():
    full, empty = Folder(None, has_buffers=True), Folder("10.0.0.2", has_buffers=False)
    nodes = [
        Node("a", "10.0.0.1", 100, dict.fromkeys(NAMES[:2], full)),
        Node("b", "10.0.0.2", 100, {NAMES[0]: empty}),
        Node("c", "10.0.0.3", 100, {NAMES[2]: full}),
    ]
    check_folders(NAMES, nodes, "/data")
    assert deal(NAMES, nodes, 10)[0] == [nodes[0], nodes[0], nodes[2]]
    with pytest.raises(replayhub.ConflictError, match="no node with CPUs has shard-2-of-3"):
        check_folders(NAMES, nodes[:2], "/data")


def test_shards_keep_their_addresses_on_a_shared_disk():
    folders = dict.fromkeys(NAMES, Folder("10.0.0.2", has_buffers=True))
    folders[NAMES[1]] = Folder("10.0.0.9", has_buffers=True)
    nodes = [Node("a", "10.0.0.1", 100, folders), Node("b", "10.0.0.2", 100, folders)]
    assert deal(NAMES, nodes, 10)[0] == [nodes[1], nodes[0], nodes[1]]
    check_folders(NAMES, nodes, "/data")


def test_a_dead_nodes_shard_goes_where_its_folder_is_and_never_to_an_outdated_copy():
    name, url = NAMES[0], "http://10.0.0.9:4000"
    same = Node("a", "10.0.0.1", 100, {name: Folder("10.0.0.9", True, url)})
    outdated = Node("b", "10.0.0.2", 900, {name: Folder("10.0.0.2", True, "http://10.0.0.2:1")})
    bare, busy = Node("c", "10.0.0.3", 100), Node("d", "10.0.0.4", 500)
    load = Counter({"a": 1, "d": 1})
    assert new_home(name, url, [outdated, bare, same], load, 50) is same
    assert new_home(name, url, [outdated, busy, bare], load, 50) is bare
    # Waiting for room loses nothing, while an empty shard would lose every item.
    assert new_home(name, url, [bare, same], load, 60) is None
    assert new_home(name, url, [outdated], load, 50) is None


def test_two_copies_of_a_shard_that_have_gone_apart_are_refused():
    nodes = [
        Node("a", address, 100, dict.fromkeys(NAMES, Folder(address, has_buffers=True)))
        for address in ("10.0.0.1", "10.0.0.2")
    ]
    with pytest.raises(replayhub.ConflictError, match=r"0\.1 .* and .*0\.2 .* different copies"):
        check_folders(NAMES, nodes, "/data")
