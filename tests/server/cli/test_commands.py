"""The commands that talk to a server."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from harness import command, contents, flip_byte, numbered, steps, until
from programs import source_environment
from replayhub import Client, Field, InvalidRequestError
from replayhub_server.cli import main, options
from rollout_scene import SCHEMA, grouped_queue, set_scene, store


@pytest.fixture
def cli(client, capsys, monkeypatch):
    """Returns the output of a command, or its one line of error."""
    monkeypatch.setenv("REPLAYHUB_URL", client.url)

    def cli(*arguments, status=0, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        result, (out, err) = main.run(list(arguments)), capsys.readouterr()
        assert result == status, err
        if not status:
            return out
        (line,) = [line for line in err.splitlines() if "[y/N]" not in line]
        assert (line[:7], out) == ("error: ", "")
        return line

    return cli


def test_create_takes_any_option(cli, client):
    assert "no buffers yet" in cli("ls")
    schema = '{obs.cam = {dtype = "uint8", shape = [4, 8]}, reward = "float32"}'
    more = ["--alpha", "0.5", "--min-size=10", "--stratified", "False", "--durability", "none"]
    more += ["--max-bytes", "1MB", "--frames", '{obs.cam = "none"}', "--schema", schema]
    out = cli("create", "b", "--kind", "prioritized", "--capacity", "1e3", *more)
    assert out == "Buffer 'b' is ready: prioritized, capacity 1,000.\n"
    info = client.buffer("b").info()
    given = {"alpha": 0.5, "min_size": 10, "stratified": False, "durability": "none"}
    assert info.config == info.config | given | {"max_bytes": 10**6, "frames": {"obs.cam": None}}
    assert info.schema == {"obs": {"cam": Field("uint8", (4, 8))}, "reward": Field("float32")}
    again = cli("create", "b", "--capacity", "1_000", "--exist-ok", "--json")
    assert json.loads(again)["config"]["alpha"] == 0.5


def test_ls_info_and_top_report(cli, make):
    buffer = make(capacity=2000)
    buffer.add_episode(steps(0, 1500, "terminated"))
    buffer.sample(30)
    saved = json.loads(cli("snapshot", buffer.name, "--json"))["name"]
    header, row = cli("ls").splitlines()
    assert header.split()[:5] == ["BUFFER", "KIND", "ITEMS", "CAPACITY", "FULL"]
    assert row.split()[:5] == [buffer.name, "uniform", "1,500", "2,000", "75%"]
    text = " ".join(cli("info", buffer.name).split())
    for part in ("items 1,500 of 2,000", "mean return 1,124,250", "reward float32 ()", saved):
        assert part in text
    assert "items are arriving, and batches are being drawn" in cli("top")
    for arguments in (["ls"], ["top"]):
        assert [(b["name"], b["size"]) for b in json.loads(cli(*arguments, "--json"))] == [
            (buffer.name, 1500)
        ]
    info = json.loads(cli("info", buffer.name, "--json"))
    assert (info["sampled"], [s["name"] for s in info["snapshots"]]) == (30, [saved])
    buffer.add_episode(steps(0, 1, "terminated") | {"reward": [float("nan")]})
    assert "1,124,250 in the last 2, apart from 1 NaN or infinite" in cli("info", buffer.name)


def test_snapshots_are_named_and_deleted(cli, make):
    buffer = make(durability="none")
    assert "as step 1/2 (" in cli("snapshot", buffer.name, "--name", "step 1/2")
    assert "holds 0 items" in cli("restore", buffer.name, "step 1/2", "-y")
    assert "did you mean" in cli("delete-snapshot", buffer.name, "step 1/3", status=1)
    assert "nothing was changed" in cli("delete-snapshot", buffer.name, "step 1/2", status=1)
    cli("delete-snapshot", buffer.name, "step 1/2", "-y")
    assert [saved.reason for saved in buffer.snapshots()] == ["restore"]


def test_clear_restore_and_delete_ask_first(cli, make, client):
    buffer = make()
    buffer.extend(numbered(0, 2))
    first = buffer.snapshot().name
    buffer.add({"x": 2})
    assert "Saved" in cli("snapshot", buffer.name)
    buffer.add({"x": 3})
    for verb in ("clear", "restore", "delete"):
        for typed in ("", "\n", "n\n", "yesterday\n"):
            assert "nothing was changed" in cli(verb, buffer.name, typed=typed, status=1)
    assert contents(buffer) == [0, 1, 2, 3]
    assert "holds 3 items" in cli("restore", buffer.name, typed="Y\n")
    assert "holds 2 items" in cli("restore", buffer.name, first, "--yes")
    cli("clear", buffer.name, "-y")
    assert len(buffer) == 0
    cli("delete", buffer.name, typed="yes\n")
    assert client.buffers() == []


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("info pnog", 1, "did you mean 'pong'?"),
        ("delete ../pong", 1, "buffer name '../pong'"),
        ("restore pong", 1, "has no snapshot to restore"),
        ("create pong --capacity 5", 1, "exists already"),
        ("create b --capacity lots", 1, "option 'capacity' is 'lots'"),
        ("create b --capacity 5 --alhpa 1", 1, "did you mean 'alpha'?"),
        ("create b --capacity 5 --alpha", 2, "'--alpha' is not an option with a value"),
        ("create --alpha 1 b --capacity 5", 2, "name must come before '--alpha'"),
        ("create b", 2, "--capacity'; see `replayhub create --help`"),
        ("ls --url ftp://x", 1, "must look like"),
        ("lsit", 2, "No such command"),
    ],
)
def test_a_mistake_is_one_line(cli, client, line, status, message):
    client.create_buffer("pong", capacity=1)
    assert message in cli(*line.split(), status=status)
    assert [info.name for info in client.buffers()] == ["pong"]


def test_a_buffer_that_failed_to_load_does_not_pass_for_empty(cli, server, capsys):
    server.client().create_buffer("b", capacity=5).extend(numbered(0, 3))
    server.stop()
    flip_byte(server.files("b", "*.snapshot")[0], 9)
    server.start()
    for report in (["ls"], ["top"], ["info", "b"]):
        text = cli(*report, "--url", server.url)
        assert "no readable snapshot" in text
        assert "0%" not in text
    for verb in ("clear", "delete"):
        assert main.run([verb, "b", "--url", server.url]) == 1
        assert "items (number unknown)" in capsys.readouterr().err


def test_a_token_and_a_server_that_is_gone(cli, start_server, monkeypatch):
    server = start_server("--token", "s3cret")
    assert "needs a token" in cli("ls", "--url", server.url, status=1)
    assert cli("ls", "--url", server.url, "--token", "s3cret", "--json") == "[]\n"
    server.kill()
    monkeypatch.setattr(options, "_FIRST_ANSWER_SECONDS", 0)
    assert f"no answer from {server.url}" in cli("ls", "--url", server.url, status=1)


def test_field_names_stay_text_in_a_terminal(cli, make):
    buffer = make()
    buffer.add({"[red]:smile:[/]": 1, "é": 2})
    assert "[red]:smile:[/]" in cli("info", buffer.name)
    assert "é" in cli("info", buffer.name)
    assert cli("info", buffer.name, "--json").isascii()
    assert "\x1b" not in cli("--\x1b[2J", status=2)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_one_line():
    env = source_environment(PYTHONUNBUFFERED="")
    with open("/dev/full", "w") as full:
        ran = subprocess.run(command("--version"), stdout=full, stderr=subprocess.PIPE, env=env)
    assert (ran.returncode, ran.stderr) == (1, b"error: [Errno 28] No space left on device\n")


def test_an_answer_in_another_encoding_is_a_no(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"s\xed\n"), "utf-8"))
    with pytest.raises(InvalidRequestError, match="nothing was changed"):
        options.confirm("Sure?", yes=False)


def test_help_imports_nothing_heavy():
    code = "import sys, replayhub_server.cli.main as m; m.run(['--help']); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert {"serve", "ls", "top", "delete"} <= set(words)
    assert not {"numba", "fastapi", "pydantic", "rich", "h5py", "torch"} & set(words)


def test_top_is_live_in_a_terminal_and_outlasts_the_server(server):
    buffer = server.client().create_buffer("b", capacity=9000)
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    env = source_environment(TERM="xterm", COLUMNS="120")
    code = "from replayhub_server.cli import main, top; top._PERIOD_SECONDS = 0.05; main.main()"
    arguments = [sys.executable, "-c", code, "top", "--url", server.url]
    with subprocess.Popen(arguments, stdout=theirs, env=env) as top:
        try:
            until(lambda: shows("no item has arrived yet"))
            buffer.extend(numbered(0, 4321))
            until(lambda: shows("4,321"))
            server.process.send_signal(signal.SIGSTOP)
            until(lambda: shows("The server is gone"), 15)
            screen.clear()
            server.process.send_signal(signal.SIGCONT)
            until(lambda: shows("4,321"))
            top.send_signal(signal.SIGINT)
            assert top.wait(30) == 0
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)


def test_info_and_top_show_rollouts_only_where_there_are_some(cli, client, make):
    plain = make()
    assert "lease" not in (cli("info", plain.name) + cli("top")).lower()
    with set_scene(grouped_queue(client)):
        info, top = (
            [" ".join(line.split()) for line in cli(*arguments).splitlines()]
            for arguments in (["info", "rollouts"], ["top"])
        )
    assert set(info) >= {
        "removed 0 evicted, 2 consumed, 0 deleted, 26 dropped",
        "groups 5 open, 4 unscored, 3 ready",
        "missing <b>reward in 8 items",
        "leases 1, with 2 items",
        "steps 2 uncommitted, with 4 items; last committed: 0",
        "drops 6 stale, 0 timeout, 7 equal, 0 undeliverable",
        "versions 10 to 12; items: 6 of 10, 6 of 11, 13 of 12",
        "<b>reward float32, late ()",
    }
    header = top.index("BUFFER OPEN UNSCORED READY LEASES STEPS VERSIONS DROPS")
    assert top[header + 1 : header + 3] == ["rollouts 5 4 3 1 2 10 to 12 6 stale, 7 equal", ""]


def test_top_adds_up_the_rollouts_of_shards(shared_shards, capsys):
    urls = [server.url for server in shared_shards]
    with Client(urls) as client:
        buffer = client.create_buffer("r", capacity=300, schema=SCHEMA, min_version=1)
        try:
            for version in range(30):
                store(buffer, [version], version, rewards=(0, 1) if version % 3 else None)
            assert main.run(["top", "--url", ",".join(urls)]) == 0
        finally:
            client.delete_buffer("r")
    assert "r - 18 40 0 0 1 to 29 2 stale" in " ".join(capsys.readouterr().out.split())
