"""The wire, as a client without the SDK sees it."""

import http.client
import json
import struct
import subprocess

import httpx
import msgpack
import numpy as np
import pytest

from programs import require
from replayhub import Field
from replayhub.protocol.limits import MAX_BODY_BYTES, MAX_JSON_BYTES
from wire import Wire


@pytest.fixture
def web(shared_server, client):
    with httpx.Client(base_url=shared_server.url, trust_env=False, timeout=20) as web:
        options = {"kind": "prioritized", "capacity": 10, "alpha": 1, "epsilon": 0}
        assert web.put("/v1/buffers/b", json=options).status_code == 201
        yield web


def leaf(**changes):
    data = struct.pack("<4f", 1, 2, 3, 4)
    return {"path": ["obs", 0], "dtype": "float32", "shape": [2, 2], "data": data} | changes


def post(web, verb, body, **options):
    content = body if isinstance(body, bytes) else msgpack.packb(body)
    headers = {"content-type": "application/msgpack"} | options.pop("headers", {})
    return web.post(f"/v1/buffers/b/{verb}", content=content, headers=headers, **options)


def refusal(response):
    assert 400 <= response.status_code < 500
    error = response.json()["error"]
    return f"{response.status_code} {error['code']}: {error['message']}"


def test_plain_msgpack_stores_updates_samples_and_snapshots(web):
    stored = msgpack.unpackb(post(web, "store", {"items": [leaf()]}).content)
    ids = struct.unpack("<2q", stored["ids"]["data"])
    reply = post(web, "update-priorities", {"ids": ids, "priorities": [0, 3.5]})
    assert msgpack.unpackb(reply.content) == {"applied": 2, "stale": 0}
    rows = msgpack.unpackb(post(web, "sample", {"n": 1}).content)
    assert rows["items"] == [leaf(shape=[1, 2], data=struct.pack("<2f", 3, 4))]
    assert rows["priorities"] == {"dtype": "float64", "shape": [1], "data": struct.pack("<d", 3.5)}
    assert msgpack.unpackb(post(web, "snapshot", {}).content)["reason"] == "manual"


def test_curl_stores_and_samples_json_without_a_content_type(web, shared_server):
    def curl(verb, body):
        url = f"{shared_server.url}/v1/buffers/b/{verb}"
        arguments = [require("curl"), "-sS", "--noproxy", "*", "-d", json.dumps(body), url]
        return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)

    items = {"obs": [[1.5, 2], ["NaN", 4]], "reward": [0, 1]}
    ids = curl("store", {"items": items, "priorities": [0, 1]})["ids"]["data"]
    rows = curl("sample", {"n": 1})
    assert rows["ids"]["data"] == ids[1:]
    assert rows["items"] == [
        {"path": ["obs"], "dtype": "float32", "shape": [1, 2], "data": ["NaN", 4]},
        {"path": ["reward"], "dtype": "float32", "shape": [1], "data": [1]},
    ]
    again = curl("store", {"items": rows["items"]})
    assert curl("get", {"ids": again["ids"]})["items"] == rows["items"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\xc1", "not valid msgpack"),
        (b"hello", "not a msgpack store request"),
        (msgpack.packb({"items": [leaf()]})[:-3], "truncated"),
        (msgpack.packb({"items": [leaf()]}) + b"\0", "trailing"),
        ({}, "missing required field `items`"),
        ({"items": [leaf()], "priority": [1, 1]}, "unknown field `priority`"),
        ({"items": []}, "at least one field"),
        ({"items": [leaf(dtype="O")]}, "'obs.0' has dtype 'O', but must be one of bool"),
        ({"items": [leaf(shape=[2, 3])]}, "16 bytes of data, but float32 in the shape"),
        ({"items": [leaf(shape=[-1, 2])]}, ">= 0"),
        ({"items": [leaf(shape=[2**40, 2**40])]}, "16 bytes of data"),
        ({"items": [leaf(shape=[2**40, 0], data=b"")]}, "the number of items is 1099511627776"),
        ({"items": [leaf(shape=[0, 2**63, 2], data=b"")]}, "too large for an array"),
        ({"items": [leaf(shape=[1, 2**40, 0], data=b"")]}, "a Field has shape"),
        ({"items": [leaf(dtype="bool", shape=[1], data=b"\2")]}, "must be 0 or 1"),
        ({"items": [leaf(), leaf()]}, "given twice"),
        ({"items": [leaf(), leaf(path=["obs"])]}, "both an array and the parent"),
        ({"items": [leaf(path=["obs", 10**12])]}, "the positions 0, 1"),
        ({"items": [leaf(), leaf(path=["obs", "a"])]}, "all strings"),
        ({"items": [leaf(path=[])]}, "must start with a string"),
        ({"items": [leaf(path=[0])]}, "must start with a string"),
        (
            {"items": [leaf(path=["a"] * 17)]},
            "17 levels of nesting in 'items[0].path', but the limit is 16",
        ),
        (
            b"\x81\xa5items\xdd\xff\xff\xff\xff",
            "over 4,096 fields in 'items', but the limit is 4,096",
        ),
        ({"items": [leaf()] * 4097}, "there are 4,097 fields in 'items', but the limit is 4,096"),
        ({"items": [leaf(shape=[1] * 17)]}, "17 axes in 'items[0].shape', but the limit is 16"),
        ({"items": [leaf()], "priorities": [1] * (2**20 + 1)}, "1,048,577 priorities"),
        (b"\x81\xa5items" + b"\x91" * 100_000, "Expected `object`"),
        ({"items": [leaf()], "priorities": [1, float("nan")]}, "priority 1 is nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_store_is_named_and_changes_nothing(web, body, message):
    assert message in refusal(post(web, "store", body))
    info = web.get("/v1/buffers/b").json()
    assert (info["size"], info["schema"]) == (0, None)
    assert post(web, "store", {"items": [leaf()]}).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("POST", "/v1/buffers/b/store", "{oops", "400 invalid_request: the body is neither"),
        ("POST", "/v1/buffers/b/store", "[" * 100_000, "400 invalid_request: the body is neither"),
        ("POST", "/v1/buffers/b/store", '{"items": {"\\ud800": [1]}}', "400 schema: key"),
        ("POST", "/v1/buffers/b/sample?timeout=0", '{"n": 1}', "408 wait_timeout: no sample"),
        ("POST", "/v1/buffers/b/sample?timeout=nan", '{"n": 1}', "400 invalid_request: timeout"),
        ("POST", "/v1/buffers/b/smaple", "", "404 invalid_request: there is no call 'smaple'; did"),
        ("POST", "/v1/buffers/c/sample", '{"n": 1}', "404 buffer_not_found"),
        ("POST", "/v1/buffers/b/restore", '{"name": "../x"}', "404 invalid_request: buffer 'b'"),
        ("GET", "/v1/buffers/b/sample", "", "405 invalid_request"),
        ("GET", "/nowhere", "", "404 invalid_request: Not Found: GET '/nowhere'"),
        ("PUT", "/v1/buffers/b", '{"capacity": 1}', "409 conflict"),
        ("PUT", "/v1/buffers/c", "[]", "400 invalid_request: the body is []"),
        ("PUT", "/v1/buffers/c", "", "400 invalid_request: option 'capacity' is required"),
        ("PUT", "/v1/buffers/c?exist_ok=maybe", "{}", "400 invalid_request: exist_ok is 'maybe'"),
        ("PUT", "/v1/buffers/c", '{"capacity": 1, "schema": 3}', "400 schema"),
    ],
    ids=lambda value: value[:30],
)
def test_every_refusal_has_a_status_and_our_error_form(web, method, path, body, expected):
    assert refusal(web.request(method, path, content=body)).startswith(expected)


@pytest.mark.parametrize("name", ["..", "../../x", "..%2F..%2Fx", "%2E%2E", "a%00", "..%5Cx", "/x"])
def test_no_name_leads_outside_the_data_folder(web, shared_server, name):
    before = set(shared_server.data_dir.parent.rglob("*"))
    for method, suffix in [("PUT", ""), ("DELETE", ""), ("POST", "/snapshot")]:
        # Not httpx, which would resolve the dots itself.
        raw = http.client.HTTPConnection("127.0.0.1", shared_server.port)
        raw.request(method, f"/v1/buffers/{name}{suffix}", '{"capacity": 1}' * (method == "PUT"))
        response = raw.getresponse()
        assert (response.status, b"is not allowed" in response.read()) == (400, True)
        raw.close()
    assert set(shared_server.data_dir.parent.rglob("*")) == before


def test_a_body_over_the_limit_is_refused_before_it_is_sent(web, shared_server):
    raw = http.client.HTTPConnection("127.0.0.1", shared_server.port, timeout=20)
    raw.request("POST", "/v1/buffers/b/store", headers={"content-length": str(MAX_BODY_BYTES * 4)})
    response = raw.getresponse()
    assert (response.status, b"is 4 GiB, but the limit is 1 GiB" in response.read()) == (413, True)
    raw.close()


def test_json_has_a_lower_limit_also_when_the_body_hides_its_size(web):
    chunks = (b" " * (1 << 20) for _ in range(5))
    assert refusal(web.put("/v1/buffers/c", content=chunks)).startswith("413")
    body = b" " * MAX_JSON_BYTES + b"{}"
    assert "send msgpack" in refusal(web.post("/v1/buffers/b/ids", content=body))


def test_a_reply_over_the_limit_is_refused_before_anything_is_consumed(web, client):
    queue = client.create_buffer("q", kind="queue", capacity=2)
    queue.add({"x": np.zeros(5 << 20, np.uint8)})
    assert "limit is 4 MiB" in refusal(web.post("/v1/buffers/q/sample", json={"n": 1}))
    assert len(queue) == 1
    client.buffer("b").add({"x": np.zeros(1 << 20, np.uint8)})
    assert "2,000 items is 1.953 GiB" in refusal(post(web, "sample", {"n": 2000}))


@pytest.mark.parametrize("shape", [(3 << 19,), (None,)], ids=["fixed", "variable"])
def test_reads_by_id_keep_to_the_limit_of_json_replies(web, client, shape):
    buffer = client.create_buffer("q", capacity=9, schema={"x": Field("uint8", shape)})
    step = np.zeros(3 << 19, np.uint8)
    starts = [int(buffer.add_episode({"x": [step] * length})[0]) for length in (1, 1, 3)]

    def ask(verb, ids):
        return web.post(f"/v1/buffers/q/{verb}", json={"ids": ids})

    assert "limit is 4 MiB" in refusal(ask("get", starts))
    assert ask("get-episodes", starts).json()["episodes"]["lengths"]["data"] == [1, 1]
    assert "limit is 4 MiB" in refusal(ask("get-episodes", starts[2:]))


def test_a_store_of_256_megabytes_passes(make):
    buffer = make(capacity=256)
    block = np.arange(1 << 26, dtype=np.int32).reshape(256, -1)
    ids = buffer.extend({"x": block})
    assert np.array_equal(buffer.get(ids[-2:])["x"], block[-2:])


def test_a_key_makes_a_request_take_effect_once_and_must_increase(web):
    def store(key):
        return post(web, "store", {"items": [leaf()]}, headers={"replayhub-key": key})

    assert store("mine:5").content == store("mine:5").content
    assert "numbers must increase" in refusal(store("mine:4"))
    assert "must be <channel>:<number>" in refusal(store("mine"))
    assert web.get("/v1/buffers/b").json()["size"] == 2


def test_openapi_lists_every_route_and_its_page_needs_no_internet(web):
    document = web.get("/openapi.json").json()
    verbs = ["store", "sample", "update-priorities", "snapshot", "get", "restore"]
    assert {f"/v1/buffers/{{name}}/{verb}" for verb in verbs} < document["paths"].keys()
    assert document["paths"]["/v1/buffers/{name}"].keys() == {"put", "get", "patch", "delete"}
    text = json.dumps(document)
    references = {part.split('"')[0] for part in text.split('"#/components/schemas/')[1:]}
    assert references <= document["components"]["schemas"].keys()
    page = web.get("/docs").text
    assert "://" not in page
    assert web.get(page.split('<script src="')[1].split('"')[0]).status_code == 200


def test_a_json_store_whose_reply_could_not_be_sent_stores_nothing(web):
    response = web.post("/v1/buffers/b/store", json={"items": {"x": [0] * 600_000}})
    assert refusal(response).startswith("413")
    assert web.get("/v1/buffers/b").json()["inserted"] == 0


def test_large_and_small_fields_in_one_reply_are_plain_msgpack(web):
    rng = np.random.default_rng(0)
    columns = {
        name: rng.bytes(size) for name, size in zip("abcd", (9, 1 << 18, 1, 700_001), strict=True)
    }
    items = [
        {"path": [n], "dtype": "uint8", "shape": [1, len(d)], "data": d} for n, d in columns.items()
    ]
    web.put("/v1/buffers/large", json={"capacity": 1})
    web.post("/v1/buffers/large/store", content=msgpack.packb({"items": items}))
    reply = web.post("/v1/buffers/large/sample", content=msgpack.packb({"n": 1}))
    assert msgpack.unpackb(reply.content)["items"] == items


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "b/store", {"items": {f"f{n}": [1] for n in range(4097)}}),
        ("POST", "b/sample", {"n": 1, "fields": ["x"] * 4097}),
        ("POST", "b/schema", {"schema": [{"path": ["x"], "dtype": "bool"}] * 4097}),
        ("PUT", "c", {"capacity": 1, "schema": [{"path": ["x"], "dtype": "bool"}] * 4097}),
    ],
    ids=range(4),
)
def test_one_field_too_many_is_counted_in_json_too(web, method, path, body):
    message = refusal(web.request(method, f"/v1/buffers/{path}", json=body))
    assert "4,097 fields" in message
    assert "4,096" in message


@pytest.mark.parametrize(
    ("path", "label", "size", "start", "words"),
    [
        ("buffers/b/store", "application/json", 500 << 20, b"", "a JSON body is 500 MiB"),
        ("buffers/b/store", "text/plain", 500 << 20, b"{", "a JSON body is 500 MiB"),
        (
            "buffers/b/ids",
            "text/plain",
            4194305,
            b" ",
            "4,194,305 bytes, but the limit is 4,194,304",
        ),
        (
            "buffers/b/store",
            "",
            2**30 + 1,
            b"",
            "1,073,741,825 bytes, but the limit is 1,073,741,824",
        ),
        ("published/p/publish", "", 11 * 10**8, b"", "limit is 1 GiB: publish the value in parts"),
    ],
    ids=range(5),
)
def test_a_declared_size_is_refused_at_once(web, shared_server, path, label, size, start, words):
    head = f"POST /v1/{path} HTTP/1.1\r\ncontent-type: {label}\r\ncontent-length: {size}\r\n\r\n"
    with Wire(shared_server) as wire:
        wire.send(head.encode() + start)
        status, body = wire.reply()
    assert status == 413
    assert words in body.decode()


def test_large_msgpack_may_be_labelled_as_json(web):
    body = {"items": [leaf(dtype="uint8", shape=[1, 5 << 20], data=bytes(5 << 20))]}
    assert post(web, "store", body, headers={"content-type": "application/json"}).status_code == 200


def test_large_json_comes_back_as_it_was_sent(web):
    numbers = np.random.default_rng(0).integers(-999, 999, (2, 50_000)) / 4
    items = {"x": numbers.tolist(), "none": [[], []], "word": ["a", "b"]}
    ids = web.post("/v1/buffers/b/store", json={"items": items}).json()["ids"]["data"]
    rows = web.post("/v1/buffers/b/get", json={"ids": ids}).json()
    assert [leaf["data"] for leaf in rows["items"]] == [numbers.ravel().tolist(), [], ["a", "b"]]
    assert rows["ids"]["data"] == ids
