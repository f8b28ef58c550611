"""A page that takes long to make holds up no other request."""

import httpx

from harness import until

SLOW_ENCODER = """
    import os
    import time

    from replayhub_server.api.pages import metrics

    def choose_encoder(accepted, choose=metrics.choose_encoder):
        encode, content_type = choose(accepted)

        def when_allowed(registry):
            open({gate!r}, "w").close()
            while os.path.exists({gate!r}):
                time.sleep(0.005)
            return encode(registry)

        return when_allowed, content_type

    metrics.choose_encoder = choose_encoder
"""


def get(server, path):
    return httpx.get(server.url + path, trust_env=False, timeout=30).raise_for_status()


def test_calls_are_served_while_the_metrics_are_encoded(start_server, background, tmp_path):
    gate = tmp_path / "gate"
    server = start_server(prelude=SLOW_ENCODER.format(gate=str(gate)), reimport=False)
    client = server.client(timeout=10)
    client.create_buffer("b", capacity=1).add({"x": 1})
    scrape = background(get, server, "/metrics")
    until(gate.exists)
    client.delete_buffer("b")
    gate.unlink()
    assert 'replayhub_items{buffer="b"} 1.0' in scrape.result().text
