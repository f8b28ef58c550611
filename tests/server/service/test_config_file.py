"""`serve --config`."""

import asyncio

import pytest

from harness import contents, numbered
from replayhub import Field, InvalidRequestError, StorageError
from replayhub_server.service import config_file
from replayhub_server.service.hub import Hub
from replayhub_server.service.settings import Settings

FILE = """# Café
[buffers.pong]
kind = "prioritized"
capacity = 1_000
min_size = 2

[buffers."arm.v2"]
capacity = 10
frames = { obs.camera = "none" }

[buffers."arm.v2".schema]
obs.camera = { dtype = "uint8", shape = [8, 8] }
tokens = { dtype = "int32", shape = ["none"] }
pair = ["bool", "str"]
late = "json"
reward = { dtype = "float32", late = true }
"""


def refusal(server):
    with pytest.raises(AssertionError):
        server.start()
    assert server.process.wait() == 1
    return server.log.splitlines()[-1]


def test_declared_buffers_are_created_kept_and_configured(start_server, tmp_path):
    path = tmp_path / "buffers.toml"
    path.write_text(FILE, "utf-8")
    server = start_server("--config", path)
    client = server.client()
    arm, pong = client.buffers()
    assert (pong.config["sampler"], arm.config["frames"]) == ("prioritized", {"obs.camera": None})
    assert arm.schema == {
        "obs": {"camera": Field("uint8", (8, 8))},
        "tokens": Field("int32", (None,)),
        "pair": (Field("bool"), Field("str")),
        "late": Field("json"),
        "reward": Field("float32", late=True),
    }
    client.buffer("pong").extend(numbered(0, 3))
    path.write_text(FILE.replace("min_size = 2", "min_size = 3"), "utf-8")
    server.restart()
    buffer = client.create_buffer("pong", capacity=1000, min_size=3, exist_ok=True)
    assert (contents(buffer), buffer.info().config["min_size"]) == ([0, 1, 2], 3)
    assert server.log.count("configured") == server.log.count("configured min_size=3") == 1

    server.stop()
    path.write_text("[buffers.new]\ncapacity = 1\n" + FILE.replace("1_000", "500"), "utf-8")
    assert "[buffers.pong]: capacity is 500, but buffer 'pong' has a capacity of 1000" in refusal(
        server
    )
    huge = '[buffers.huge]\ncapacity = 1e9\nschema.x = {dtype = "int64", shape = [9999]}'
    path.write_text(f"[buffers.new]\ncapacity = 1\n{FILE}{huge}", "utf-8")
    assert "[buffers.huge]: buffer 'huge', full with" in refusal(server)
    path.write_text("")
    server.start()
    assert [(i.name, i.size) for i in client.buffers()] == [("arm.v2", 0), ("pong", 3)]
    assert buffer.info().config["min_size"] == 3


def test_a_disk_that_fails_halfway_leaves_all_as_it_was(tmp_path, caplog):
    path = tmp_path / "buffers.toml"

    def declare(names, min_size):
        tables = [f"buffers.{name} = {{capacity = 5, min_size = {min_size}}}" for name in names]
        path.write_text("\n".join(tables))
        return config_file.apply(hub, config_file.read(path))

    def full(meta):
        raise OSError(28, "No space left on device")

    async def start_twice():
        await declare("abc", 1)
        hub.lifecycles["b"].service.unload(StorageError("damaged"))
        hub.lifecycles["c"].folder.write_meta = full
        with pytest.raises(StorageError, match=r"\[buffers.c\]: .*No space"):
            await declare("abcd", 2)
        assert [k.folder.read_meta().config.min_size for k in hub.lifecycles.values()] == [1, 1, 1]
        await hub.close()

    hub = Hub(Settings(data_dir=tmp_path / "data"), automatic_snapshots=False)
    asyncio.run(start_twice())
    assert "'b': not loaded, so --config is not applied" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_editors(tmp_path, encoding):
    path = tmp_path / "buffers.toml"
    path.write_text(FILE + '"é" = "bool"', encoding, newline="\r\n")
    pong, arm = config_file.read(path)
    assert (pong.given.capacity, arm.name, list(arm.schema.fields)[-1]) == (1000, "arm.v2", ("é",))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min_size", "minsize", "[buffers.pong]: there is no option 'minsize'; did you mean"),
        ("1_000", '"many"', "[buffers.pong]: option 'capacity' is 'many'"),
        ("capacity = 1_000", "", "[buffers.pong]: option 'capacity' is required"),
        ("min_size = 2", "min_size = 2000", "min_size=2000 is above capacity=1000"),
        ('"prioritized"', "prioritized", "not TOML: Invalid value (at line 3, column 8)"),
        ("[buffers.pong]", "[pong]", "key 'pong' is out of place"),
        ("[buffers.pong]", "[[buffers.pong]]", "must be a table of options"),
        ("# Café", "port = 80", "key 'port' is out of place"),
        ("[buffers.pong]", "[buffers.pong.v5]", "needs quotes: [buffers.'pong.v5']"),
        ("[buffers.pong]", '[buffers."a/b"]', "buffer name 'a/b'"),
        ('"int32"', '"int33"', "'schema.tokens': a Field has"),
        ("late = true", 'late = "yes"', "'schema.reward': a Field has late='yes'"),
        ("shape = [8, 8]", "shap = [8, 8]", "'schema.obs.camera': a field has a dtype, a shape"),
        ("{ obs.camera", "{ obs.cam", "frames names 'obs.cam'"),
        ("min_size = 2", "seed = 2020-01-01", "option 'seed'"),
    ],
)
def test_a_mistake_is_named_with_its_key(tmp_path, old, new, message):
    path = tmp_path / "buffers.toml"
    path.write_text(FILE.replace(old, new), "utf-8")
    with pytest.raises(InvalidRequestError, match=r"buffers\.toml") as raised:
        config_file.read(path)
    assert message in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"nope\.toml': it cannot be read: No such file"):
        config_file.read(tmp_path / "nope.toml")
