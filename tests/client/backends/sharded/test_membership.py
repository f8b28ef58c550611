"""Which servers make a buffer."""

import json
import pickle
import weakref

import pytest

import replayhub
from harness import contents, no_collection, numbered, steps
from replayhub import BufferNotFoundError, Client, ConflictError, InvalidRequestError
from replayhub_server.cli import main


def urls(servers):
    return [server.url for server in servers]


def test_the_order_and_spelling_of_the_urls_do_not_matter(make, shared_shards, monkeypatch):
    buffer = make()
    ids = buffer.extend(numbered(0, 100))
    assert set(ids >> 53) == {0, 1, 2}
    others = [url.replace("127.0.0.1", "localhost") for url in reversed(urls(shared_shards))]
    monkeypatch.setenv("REPLAYHUB_URL", ", ".join(others))
    for twin in (Client().buffer(buffer.name), pickle.loads(pickle.dumps(buffer))):
        assert twin.get(ids[::-1])["x"].tolist() == list(range(99, -1, -1))
        assert (twin.info().capacity, twin.info().config["capacity"]) == (100, 100)


def test_clients_that_create_at_once_get_one_buffer(client, shared_shards, background):
    def create(turn):
        own = Client(urls(shared_shards[turn % 3 :] + shared_shards[: turn % 3]))
        own.create_buffer("b", capacity=900, exist_ok=True).add({"x": turn})

    for creation in [background(create, turn) for turn in range(9)]:
        creation.result()
    assert sorted(contents(client.buffer("b"))) == list(range(9))
    with pytest.raises(ConflictError, match="created with capacity=900, not 30"):
        client.create_buffer("b", capacity=30, exist_ok=True)
    with pytest.raises(ConflictError, match="exists already"):
        client.create_buffer("b", capacity=900)


def test_a_wrong_or_missing_server_is_named(client, shared_shards, shared_server):
    a, b, c = urls(shared_shards)
    stranger, alias = shared_server.url, a.replace("127.0.0.1", "localhost")
    client.create_buffer("b", capacity=9).add({"x": 1})
    for given, error, message in [
        ([a, b], ConflictError, f"lack shard . at '{c}'"),
        (c, ConflictError, f"lack shard . at '({a}|{b})' and shard"),
        ([a, b, stranger], BufferNotFoundError, f"{stranger} has no shard.*its shard at '{c}'"),
        ([a, b, c, stranger], BufferNotFoundError, f"{stranger} has no shard"),
    ]:
        with pytest.raises(error, match=message):
            Client(given).buffer("b", timeout=0)
        with pytest.raises(error, match=message):
            Client(given).create_buffer("b", capacity=9, exist_ok=True)
    with pytest.raises(ConflictError, match=f"{a} and {alias} are both shard"):
        Client([a, b, alias]).buffer("b")
    with pytest.raises(InvalidRequestError, match="are the same server"):
        Client([a, alias]).create_buffer("new", capacity=9)
    with pytest.raises(InvalidRequestError, match="given 2 times"):
        Client([a, b, a])
    with shared_server.client() as alone:
        alone.create_buffer("b", capacity=9)
        for call in (Client([a, b, stranger]).buffer, Client([a, b, c, stranger]).delete_buffer):
            with pytest.raises(ConflictError, match=f"at {stranger} is one of its own"):
                call("b")
        alone.delete_buffer("b")
    assert [(info.name, info.size) for info in client.buffers()] == [("b", 1)]


def test_a_creation_that_one_shard_refuses_leaves_nothing(start_server):
    servers = [start_server(), start_server("--max-memory", "1MB"), start_server()]
    client = Client(urls(servers))
    with pytest.raises(replayhub.MemoryLimitError, match=servers[1].url):
        client.create_buffer("b", capacity=1_000_000)
    assert client.buffers() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 2}, "capacity=2 cannot be divided among 3 shards"),
        ({"min_size": 11}, "min_size=11 is above capacity=10"),
        ({"shard": None}, "there is no option 'shard'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        client.create_buffer("b", **{"capacity": 10, **options})
    assert client.buffers() == []


def test_a_handle_follows_a_name_to_its_new_buffer(client, shared_shards):
    old = client.create_buffer("b", capacity=30)
    ids = old.extend(numbered(0, 30))
    other = Client(urls(shared_shards))
    other.delete_buffer("b")
    other.create_buffer("b", capacity=60).extend({"y": range(60)})
    assert (old.get(ids).stale, old.sample(5)["y"].shape, old.info().capacity) == (30, (5,), 60)


def test_snapshots_are_taken_and_restored_together(make):
    buffer = make(capacity=30)
    buffer.extend(numbered(0, 20))
    first = buffer.snapshot()
    buffer.extend(numbered(20, 30))
    second = buffer.snapshot()
    assert (buffer.snapshots(), buffer.info().last_snapshot) == ([first, second], second)
    buffer.restore(first)
    assert contents(buffer) == list(range(20))
    assert [saved.name for saved in buffer.snapshots()] == [first.name, second.name, "newest"]
    buffer.clear()
    buffer.restore()
    assert contents(buffer) == list(range(20))
    with pytest.raises(InvalidRequestError, match="no snapshot named 'x'"):
        buffer.restore("x")


def test_the_commands_work_on_shards(client, make, shared_shards, capsys, tmp_path):
    def cli(*arguments, url=client.url, status=0):
        assert main.run([*map(str, arguments), "--url", url]) == status
        return "".join(capsys.readouterr())

    source = make(capacity=10_000)
    for start, stop in zip(range(0, 2000, 100), range(30, 4000, 103), strict=False):
        source.add_episode(steps(start, stop, "terminated"))
    cli("export", source.name, tmp_path / "steps.npz")
    cli("import", tmp_path / "steps.npz", "copy")
    copy = client.buffer("copy")
    assert (contents(copy), copy.info().episodes) == (contents(source), 20)
    cli("create", "tight", "--capacity", len(source))
    assert "to be sure to fit the shards" in cli(
        "import", tmp_path / "steps.npz", "tight", status=1
    )
    for verb in ("ls", "top"):
        assert [b["size"] for b in json.loads(cli(verb, "--json"))] == [len(source)] * 2 + [0]
    assert all(server.url in cli("top") for server in shared_shards)
    one = shared_shards[0].url
    assert "shard" in cli("info", "copy", url=one)
    assert "give Client the url of each" in cli("clear", "copy", "-y", url=one, status=1)
    for verb in (["snapshot"], ["clear", "-y"], ["restore", "-y"]):
        cli(*verb, "copy")
    assert len(copy) == len(source)
    cli("delete", "copy", "-y")
    assert "copy" not in cli("ls")


def test_a_shards_error_leaves_no_cycle_that_keeps_connections_open(client):
    own = Client(client.url)
    transport = weakref.ref(own._backend._servers[0].transport)
    with no_collection():
        assert own.fetch("never", timeout=0) is None
        del own
        assert transport() is None
