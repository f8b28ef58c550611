"""Late fields, json fields, leases and steps, for a client that sends only JSON."""

import json
import re
import sys

import httpx
import msgpack
import numpy as np
import pytest

from programs import ROOT, environment, run

PAGE = (ROOT / "docs/http.md").read_text("utf-8")
SCHEMA = [
    {"path": ["messages"], "dtype": "json", "shape": []},
    {"path": ["reward"], "dtype": "float32", "shape": [], "late": True},
]
VALUES = [{"a": {"b": [1, 2.5]}}, [], {}, None, "NaN", 10**30, [True, "é"]]


class Calls:
    def __init__(self, web):
        self.web = web

    def __call__(self, verb, **body):
        reply = self.web.post(f"b/{verb}?timeout=0", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refused(self, verb, content):
        error = self.web.post(f"b/{verb}?timeout=0", content=content).json()["error"]
        return f"{error['code']}: {error['message']}"


@pytest.fixture
def call(client):
    with httpx.Client(base_url=f"{client.url}/v1/buffers/", trust_env=False) as web:
        options = {"kind": "queue", "capacity": 20, "max_deliveries": 2, "schema": SCHEMA}
        assert web.put("b", json=options).json()["schema"] == SCHEMA
        yield Calls(web)


def columns(tree):
    return {array["path"][0]: array["data"] for array in tree}


def scored(*messages):
    return {"messages": messages, "reward": [1] * len(messages)}


def test_the_pages_program_runs_as_printed(client, tmp_path):
    program = re.search(r"(?s)## Rollouts.*?```py\n(.*?)```", PAGE)[1]
    program = program.replace("http://127.0.0.1:8000", client.url)
    output = run(sys.executable, "-c", program, cwd=tmp_path, env=environment(no_proxy="*"))
    assert f"# {output}" in program
    info = client.buffer("rollouts").info()
    assert (info.inserted, info.size) == (2, 0)


def test_the_pages_bodies_store_what_they_say(call):
    for body in re.findall(r"(?s)```json\n(.*?)```", PAGE):
        call("store", **json.loads(body))
    rows = call("get", ids=call("ids")["ids"])
    assert columns(rows["items"]) == {
        "messages": [[{"role": "user", "content": "2 + 2?"}], [], [], []],
        "reward": [1, 0, 0.5, 0],
    }
    assert columns(rows["missing"]) == {"reward": [False, False, False, True]}


def test_json_values_are_the_same_in_every_form(call, client):
    ids = call("store", items={"messages": VALUES})["ids"]["data"]
    rows = call("get", ids=ids, fields=["messages"])
    assert rows["items"] == [{"path": ["messages"], "dtype": "json", "shape": [7], "data": VALUES}]
    ids += call("store", items=rows["items"])["ids"]["data"]
    ids += call("store", items={"messages": [1, 2]}, single=True)["ids"]["data"]
    assert client.buffer("b").get(ids)["messages"] == [*VALUES, *VALUES, [1, 2]]

    call("update", ids=[ids[:2], ids[2:4]], fields={"messages": [[[0], {"n": 1}], [2, None]]})
    update = {"ids": ids[4:5], "fields": {"messages": [{"n": 4}]}}
    call("ride", riders=[{"channel": "c", "sequence": 1, "update": update}])
    assert client.buffer("b").get(ids[:5])["messages"] == [[0], {"n": 1}, 2, None, {"n": 4}]


def raw_cell(text):
    lengths = {"dtype": "int64", "shape": [1], "data": len(text).to_bytes(8, "little")}
    cell = {"dtype": "json", "shape": [len(text)], "data": text, "lengths": lengths}
    return msgpack.packb({"items": [{"path": ["messages"], **cell}]})


def test_an_empty_cell_in_msgpack_is_null(call):
    call.web.post("b/store", content=raw_cell(b"")).raise_for_status()
    assert columns(call("get", ids=call("ids")["ids"])["items"])["messages"] == [None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"items": {"messages": [{"a": NaN}]}}', "'messages' has nan"),
        ('{"items": {"messages": ["\\ud800"]}}', "lone surrogate"),
        ('{"items": {"messages": [' + "[" * 65 + "]" * 65 + "]}}", "more than 64 deep"),
        ('{"items": {"messages": {"role": ["user"]}}}', "one JSON value for each item"),
        ('{"items": {"reward": [1]}}', "'messages' is missing"),
        ('{"items": {"messages": [1], "reward": [[1, 2]]}}', "'reward' has shape"),
        ('{"items": {"messages": [1], "reward": [1]}, "missing": {"reward": []}}', "missing"),
        ('{"items": {"messages": [1]}, "missing": {"messages": [true]}}', "'messages'"),
        (raw_cell(b"{'a': 1}"), "'messages' is not valid json"),
        (raw_cell(b"[" * 65 + b"]" * 65), "more than 64 deep"),
    ],
    ids=range(10),
)
def test_a_bad_store_is_refused_by_name_and_stores_nothing(call, content, cause):
    assert re.match(f"(schema|invalid_request): .*{cause}", call.refused("store", content))
    assert call("size") == {"size": 0}


def test_a_lease_is_repeated_renewed_released_and_acked_by_its_name(call):
    ids = call("store", items=scored("a", "b"))["ids"]["data"]
    first = call("take", n=1, name="mine")
    assert (first["lease"], columns(first["items"])["messages"]) == ("mine", ["a"])
    assert call("take", n=1, name="mine")["ids"] == first["ids"]
    assert call("renew", leases=["mine", "other"]) == {"ended": ["other"]}

    call("release", lease="mine")
    call("release", lease="mine")
    assert call.refused("ack", '{"lease": "mine"}').startswith("conflict")
    call("release", lease=call("take", n=1)["lease"])
    (drop,) = call("dropped")["drops"]
    assert (drop["key"], drop["reason"]) == (ids[0], "undeliverable")
    assert call("dropped", after=drop["number"])["drops"] == []

    last = call("take", n=5, partial=True)
    assert last["ids"]["data"] == ids[1:]
    assert call.refused("take", '{"n": 1}').startswith("wait_timeout")
    call("ack", lease=last["lease"])
    assert call("size") == {"size": 0}


def test_ranks_share_a_step_until_it_is_committed(call):
    call("store", items=scored(*"abcd"))
    shares = [call("take-step", step=3, n=4, rank=rank, world_size=2) for rank in (0, 1, 0)]
    got = [columns(share["items"])["messages"] for share in shares]
    assert (sorted(got[0] + got[1]), got[2]) == (list("abcd"), got[0])
    assert shares[0]["share"] == {
        "part_rows": {"dtype": "int64", "shape": [2], "data": [0, 1]},
        "part_sizes": {"dtype": "int64", "shape": [1], "data": [2]},
        "total_tokens": None,
    }
    assert "rank is 2" in call.refused("take-step", '{"step": 3, "n": 4, "rank": 2}')
    call("commit-step", step=3)
    assert call.refused("take-step", '{"step": 3, "n": 4}').startswith("conflict")


def test_any_order_stores_the_members_of_a_group_that_has_room(call):
    call.web.delete("b")
    options = {"kind": "queue", "capacity": 2, "group_by": "key", "group_size": 2}
    call.web.put("b", json=options).raise_for_status()
    call("store", items={"key": [1]})
    reply = call("store", items={"key": [2, 1]}, partial=True, any_order=True)
    assert (reply["accepted"]["data"], reply["ids"]["shape"]) == ([False, True], [1])
    assert call("epoch")["group_size"] == 2


def test_a_batch_that_is_too_large_for_json_is_not_leased_or_consumed(call, client):
    client.buffer("b").extend({"messages": ["x" * (3 << 20)] * 2, "reward": [0, 1]})
    for verb in ("take", "sample"):
        assert "limit is 4 MiB" in call.refused(verb, '{"n": 2}')
    assert len(client.buffer("b").take(2, timeout=0).ids) == 2


def test_a_batch_that_was_consumed_is_not_refused_afterwards(call, client):
    call.web.delete("b")
    queue = client.create_buffer("b", kind="queue", capacity=1)
    # Each is within the limit of a JSON reply, and their sum is not.
    queue.add({"fixed": np.zeros(1 << 17), "text": "x" * (7 << 19)})
    reply = call.web.post("b/sample", json={"n": 1})
    assert (reply.status_code, len(queue)) in ((200, 0), (413, 1))


def test_openapi_describes_the_calls_and_fields(client):
    page = httpx.get(f"{client.url}/openapi.json", trust_env=False).json()
    for verb in ("take", "ack", "release", "renew", "take-step", "commit-step", "dropped"):
        assert page["paths"][f"/v1/buffers/{{name}}/{verb}"]["post"]["summary"]
    schemas = page["components"]["schemas"]
    assert "late" in schemas["FieldSpec"]["properties"]
    assert "json" in schemas["Leaf"]["properties"]["dtype"]["enum"]
    assert "min_version" in schemas["ChangeableOptions"]["properties"]
