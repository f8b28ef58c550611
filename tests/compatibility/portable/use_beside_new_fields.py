"""For the first release: uses a server where some buffers have fields that it does not know."""

import json
import subprocess
import sys

import pytest

import replayhub

url, *too_new = sys.argv[1:]
with replayhub.Client(url, timeout=20) as client:
    infos = {info.name: info for info in client.buffers()}
    assert infos["plain"].schema == {"x": replayhub.Field("int64")}
    assert set(client.buffer("plain").sample(8)["x"]) <= {1, 2, 3}

    if "grouped" in infos:
        grouped = client.buffer("grouped")
        assert grouped.sample(2)["x"].tolist() == [1] * 4
        with pytest.raises(replayhub.InvalidRequestError, match=r"has groups.*upgrade"):
            next(iter(grouped.epoch(1)))

    for name in too_new:
        assert infos[name].schema is None
        assert "upgrade" in infos[name].problems[0]
        # As after unpickling, which does not open the buffer.
        handle = replayhub.Buffer(client, name)
        for call, arguments, options in [
            (client.buffer, [name], {}),
            (client.create_buffer, [name], {"capacity": 9, "exist_ok": True}),
            (handle.add, [{"x": 1, "y": 2.0}], {}),
            (handle.get, [[1]], {}),
            (handle.configure, [], {"alpha": 0.1}),
        ]:
            with pytest.raises(replayhub.InvalidRequestError, match=f"{name}.*upgrade"):
                call(*arguments, **options)

command = [sys.executable, "-P", "-m", "replayhub_server", "ls", "--url", url, "--json"]
listed = subprocess.run(command, capture_output=True, check=True).stdout
assert [info["name"] for info in json.loads(listed)] == list(infos)
