"""The options' types and documented defaults agree with the server, and mypy enforces them."""

import ast
import re
import sys

import numpy as np
import pytest

import replayhub
from docstrings import NOT_STATED, arguments, choices, stated_default
from programs import ROOT, run
from replayhub._options import BufferOptions, ChangeableOptions, ServerSettings
from replayhub_server.core.config import CHANGEABLE, KINDS, Config
from replayhub_server.service.settings import Settings

CREATE = arguments(replayhub.Client.create_buffer)

GOOD = """\
from pathlib import Path
import replayhub
client = replayhub.local(data_dir=Path("saved"), max_memory="1GiB", token=None, timeout=5)
frames, roles = {"obs": 0}, {"reward": "r"}
schema = {"obs": replayhub.Field("uint8", (4, 84, 84))}
client.create_buffer("a", capacity=10, frames=frames, roles=roles, schema=schema, max_bytes=2e9)
client.create_buffer("b", capacity=10, frames={("obs", "camera"): None}, max_bytes="2GB")
buffer = client.create_buffer("c", kind="prioritized", capacity=10, eviction="random", alpha=1)
buffer.configure(samples_per_insert=None, initial_priority="max", durability="journal")
async def use(aclient: replayhub.AsyncClient) -> int:
    queue = await aclient.buffer("q")
    async with queue.take(1) as held, queue.batches(2) as batches, queue.writer() as writer:
        await writer.add({"x": (await aclient.fetch("w")).version})
        await held.torch().ack()
        async for batch in batches:
            await batches.update_priorities(batch.ids, (await queue.get(held.ids)).priorities)
    return (await queue.info()).size
twin: replayhub.AsyncBuffer
"""
# Each line, and what mypy's complaint about it mentions.
BAD = {
    'client.create_buffer("b", capacity=10, min_sise=5)': 'did you mean "min_size"',
    'client.create_buffer("b", capacity=10, alpha="high")': '"alpha"',
    'client.create_buffer("b", capacity=10, kind="prioritised")': '"kind"',
    'client.create_buffer("b", capacity=10, sampler="random")': '"sampler"',
    'client.create_buffer("b", capacity=10, eviction="newest")': '"eviction"',
    "buffer.configure(seed=20)": '"seed"',
    'buffer.configure(durability="always")': '"durability"',
    'replayhub.local(datadir="saved")': 'did you mean "data_dir"',
    'replayhub.local(port="8000")': '"port"',
    "_ = twin.configure(seed=20)": '"seed"',
    "twin.clear()": "must be used",
    "buffer.sample(1).wieghts": '"wieghts"',
}


def test_mypy_accepts_right_options_and_refuses_each_wrong_one(tmp_path):
    (tmp_path / "program.py").write_text(GOOD + "\n".join(BAD) + "\n")
    # Following torch's imports would take a minute.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nmypy_path = {ROOT / 'client'}\nfollow_imports = silent\n"
        "[mypy-torch.*,h5py.*,pyarrow.*,PIL.*,ml_dtypes.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    check = "from mypy import api; print(*api.run(['program.py'])[:2])"
    report = run(sys.executable, "-c", check, cwd=tmp_path)
    errors = dict(re.findall(r"^program\.py:(\d+): error: (.*)", report, re.MULTILINE))
    first = GOOD.count("\n") + 1
    assert list(map(int, errors)) == list(range(first, first + len(BAD))), report
    for error, expected in zip(errors.values(), BAD.values(), strict=True):
        assert expected in error


def test_the_types_have_exactly_the_servers_options():
    # `kind` and `capacity` are named parameters, and only the SDK itself sends `shard`.
    server = Config.model_fields.keys() - {"kind", "capacity", "shard"} | {"schema"}
    assert BufferOptions.__annotations__.keys() == server
    assert ChangeableOptions.__annotations__.keys() == set(CHANGEABLE)
    assert ServerSettings.__annotations__.keys() == Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("call", "model", "exceptions"),
    [
        (
            replayhub.Client.create_buffer,
            Config,
            {"capacity", "shard", "sampler", "eviction", "replace"},
        ),
        # A private server has a temporary folder and a free port.
        (replayhub.local, Settings, {"data_dir", "port"}),
    ],
)
def test_the_documented_defaults_are_the_servers(call, model, exceptions):
    explained = arguments(call)
    for name, field in model.model_fields.items():
        expected = NOT_STATED if name in exceptions else field.default
        assert stated_default(explained.get(name, "")) == expected, name


def test_the_documented_kinds_are_the_servers():
    documented = {
        kind: {name: ast.literal_eval(value) for name, value in re.findall(r"`(\w+)=(.+?)`", text)}
        for kind, text in choices(CREATE["kind"]).items()
    }
    assert documented == KINDS


def test_configure_explains_its_options_as_create_buffer_does():
    assert list(CREATE)[list(CREATE).index("min_size") :] == list(CHANGEABLE[1:])
    without_defaults = {n: re.sub(r" Defaults to `[^`]+`\.", "", CREATE[n]) for n in CHANGEABLE}
    assert arguments(replayhub.Buffer.configure) == without_defaults


def test_the_types_change_nothing_at_run_time(tmp_path):
    with replayhub.local(data_dir=tmp_path, keep_snapshots=np.int64(3), token=None) as client:
        options = {"kind": "prioritized", "alpha": np.float32(0.5), "schema": None, "seed": None}
        buffer = client.create_buffer("b", capacity=1e3, **options)
        buffer.configure(min_size=np.int32(5), max_priority=None)
        config = buffer.info().config
        assert (config["capacity"], config["alpha"], config["min_size"]) == (1000, 0.5, 5)
        assert client.create_buffer("b", capacity=1000, exist_ok=True).info().config == config
        for default in ({"kind": "uniform"}, {"alpha": 0.6}):
            with pytest.raises(replayhub.ConflictError, match=next(iter(default))):
                client.create_buffer("b", capacity=1000, exist_ok=True, **default)
        with pytest.raises(replayhub.InvalidRequestError, match="did you mean 'min_size'"):
            client.create_buffer("c", capacity=1, min_sise=1)
        with pytest.raises(replayhub.InvalidRequestError, match="did you mean 'alpha'"):
            buffer.configure(alpah=1)
