"""What docs/http.md tells a client without the SDK, followed to the letter."""

import json
import re
import struct

import httpx
import msgpack

from programs import ROOT, environment, require, run


def array(dtype, code, *values):
    data = struct.pack(f"<{len(values)}{code}", *values)
    return {"dtype": dtype, "shape": [len(values)], "data": data}


def numbers(packed, code):
    return [value for (value,) in struct.iter_unpack(f"<{code}", packed["data"])]


def test_the_pages_curl_commands_run_as_printed(client, tmp_path):
    require("curl")
    script = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "docs/http.md").read_text("utf-8"))[1]
    script = script.replace("http://127.0.0.1:8000", client.url)
    output = run("sh", "-ec", script, cwd=tmp_path, env=environment(no_proxy="*"))
    rows = json.loads(output[output.rindex('{"items"') :])
    assert [leaf["shape"] for leaf in rows["items"]] == [[2, 2], [2]]
    assert len(client.buffer("demo")) == 2


def test_msgpack_alone_links_steps_across_stores_and_carries_text(client):
    url = f"{client.url}/v1/buffers/plain"
    with httpx.Client(trust_env=False) as web:

        def call(verb, **body):
            reply = web.post(f"{url}/{verb}", content=msgpack.packb(body))
            return msgpack.unpackb(reply.raise_for_status().content)

        web.put(url, json={"capacity": 10, "sampler": "oldest"}).raise_for_status()
        zero = array("int64", "q", 0)
        cursors = {"previous": zero, "steps": zero, "returns": array("float64", "d", 0)}
        for reward, word in [(1, b"hi"), (2, b""), (4, "café".encode())]:
            text = {"dtype": "str", "shape": [len(word)], "data": word}
            items = [
                {"path": ["reward"], **array("float32", "f", reward)},
                {"path": ["terminated"], **array("bool", "?", reward == 4)},
                {"path": ["word"], **text, "lengths": array("int64", "q", len(word))},
            ]
            cursors = call("store", items=items, streams={"cursors": cursors})["cursors"]
        rows = call("sample", n=3, n_step=2, gamma=0.5)
    reward, _, word = rows["items"]
    assert numbers(reward, "f") == [2, 4, 4]
    assert numbers(rows["discounts"], "f") == [0.25, 0, 0]
    assert (word["data"].decode(), numbers(word["lengths"], "q")) == ("hicafé", [2, 0, 5])


def test_json_asks_for_offsets_and_for_an_epoch_of_windows(client, make):
    buffer = make()
    ids = buffer.add_episode({"obs": {"x": [1, 2, 3]}, "done": [False, False, True]}).tolist()
    with httpx.Client(trust_env=False) as web:

        def call(verb, **body):
            return web.post(f"{client.url}/v1/buffers/{buffer.name}/{verb}", json=body)

        for offsets in {"obs.x": [-1, 1]}, [[["obs", "x"], [-1, 1]]]:
            rows = call("get", ids=ids[:2], fields=["obs"], offsets=offsets).json()
            ((x,), (mask,)) = rows["items"], rows["masks"]
            assert (x["shape"], x["data"]) == ([2, 2], [1, 2, 1, 3])
            assert (mask["path"], mask["data"]) == (["obs", "x"], [False, True, True, True])
        assert sorted(call("epoch", sequence_length=2).json()["ids"]["data"]) == ids[:2]
        assert call("get", ids=ids, sequence_length=2, skip_invalid=True).json()["stale"] == 1
        for steps in [], [0.5], [1 << 16], [0] * 4097:
            refusal = call("sample", n=1, offsets={"obs": steps})
            assert (refusal.status_code, "lists of 1 to 4,096" in refusal.text) == (400, True)
