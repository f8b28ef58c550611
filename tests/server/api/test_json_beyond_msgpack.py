"""JSON can say things that msgpack cannot, in which requests are compared and saved."""

import json

import httpx
import pytest

from harness import numbered


@pytest.mark.parametrize(
    ("verb", "body", "cause"),
    [
        ("sample", {"n": 2**70}, "64 bits"),
        ("standing", {"n": 1, "stride": -(2**70)}, "64 bits"),
        ("sample", {"n": 1, "fields": ["\ud800"]}, "not valid"),
        ("report", {"cause": "a", "sentence": "\ud800"}, "not valid"),
    ],
)
def test_what_msgpack_cannot_hold_is_refused(make, shared_server, verb, body, cause):
    buffer = make()
    buffer.extend(numbered(0, 3))
    url = f"{shared_server.url}/v1/buffers/{buffer.name}/{verb}"
    reply = httpx.post(url, content=json.dumps(body), trust_env=False)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert buffer.info().problems == []
