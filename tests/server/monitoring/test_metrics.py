import re
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness import numbered, until, waiting
from programs import require
from replayhub import SchemaError
from rollout_scene import grouped_queue, set_scene, store


def scrape(server):
    return httpx.get(f"{server.url}/metrics", trust_env=False).text


def series(server):
    return {
        (sample.name.removeprefix("replayhub_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(scrape(server))
        for sample in family.samples
    }


def test_metrics_count_what_happened_and_go_with_their_buffer(server, background):
    client = server.client()
    buffer = client.create_buffer("a.b-c", kind="prioritized", capacity=4)
    ids = buffer.extend(numbered(0, 6))
    buffer.sample(5)
    buffer.update_priorities(ids, [1] * 6)
    with pytest.raises(SchemaError):
        buffer.add({"y": 1})
    httpx.post(f'{server.url}/v1/buffers/"}}/<b>', trust_env=False)
    assert ("snapshot_age_seconds", "a.b-c") not in series(server)
    buffer.snapshot()
    buffer.clear()
    buffer.add({"x": 1})
    learner = background(buffer.sample, 2, replace=False)
    waiting(buffer)

    seen = series(server)
    totals = {"stored_items": 7, "sampled_items": 5, "evicted_items": 2, "stale_updates": 2}
    assert {name: seen[f"{name}_total", "a.b-c"] for name in totals} == totals
    assert (seen["items", "a.b-c"], seen["stored_bytes", "a.b-c"]) == (1, 8)
    assert seen["waiting_requests", "a.b-c", "sample"] == seen["healthy", "a.b-c"] == 1
    assert (
        seen["wait_seconds_total", "a.b-c", "sample"] > 0 <= seen["snapshot_age_seconds", "a.b-c"]
    )
    errors = {key[1:]: count for key, count in seen.items() if key[0] == "errors_total" and count}
    assert errors == {("schema", "store"): 1, ("invalid_request", "manage"): 1}
    assert seen["request_duration_seconds_count", "store"] == 3
    assert seen["request_duration_seconds_bucket", "60.0", "store"] == 3
    check = [require("promtool"), "check", "metrics"]
    checked = subprocess.run(check, input=scrape(server), text=True, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    buffer.add({"x": 2})
    learner.result()
    client.delete_buffer("a.b-c")
    assert "a.b-c" not in scrape(server)


def test_prometheus_scrapes_with_a_read_token(start_server, tmp_path):
    server = start_server("--token", "full", "--read-token", "read")
    server.client(token="full").create_buffer("b", capacity=9).extend(numbered(0, 7))
    job = {
        "job_name": "replayhub",
        "scrape_interval": "200ms",
        "authorization": {"credentials": "read"},
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    command = [require("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "prometheus.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stderr=file) as prometheus:
        try:
            until(lambda: "ready to receive" in log.read_text())
            address = re.search(r'"Listening on".*address=(\S+)', log.read_text())[1]

            def results():
                url = f"http://{address}/api/v1/query?query=replayhub_items"
                return httpx.get(url, trust_env=False).json()["data"]["result"]

            (result,) = until(results)
            assert (result["metric"]["buffer"], result["value"][1]) == ("b", "7")
        finally:
            prometheus.kill()


def test_every_counter_is_there_before_its_first_event(server):
    buffer = server.client().create_buffer("b", kind="prioritized", capacity=4)
    before = series(server)
    assert before["errors_total", "schema", "store"] == 0
    assert before["request_duration_seconds_count", "sample"] == 0
    buffer.update_priorities(buffer.extend(numbered(0, 6)), [1] * 6)
    buffer.sample(1)
    with pytest.raises(SchemaError):
        buffer.add({"y": 1})
    for path in ("nowhere", "v1/buffers/missing"):
        assert httpx.get(f"{server.url}/{path}", trust_env=False).status_code == 404
    new = series(server).keys() - before.keys()
    assert not [key for key in new if key[0].endswith(("_total", "_count", "_sum", "_bucket"))]


def test_rollouts_have_series_of_their_own_whose_counters_never_fall(server, background):
    client = server.client()
    buffer = grouped_queue(client, "r")
    client.create_buffer("plain", capacity=4)
    buffer.snapshot()
    before = series(server)
    assert before["drops_total", "r", "stale"] == before["dropped_items_total", "r"] == 0
    assert before["wait_seconds_total", "r", "take_step"] == 0
    assert not [key for key in before if "plain" in key and re.search("drop|lease|take", str(key))]

    leased = set_scene(buffer)
    waiters = [
        background(buffer.take, 4),
        background(buffer.take_step, 3, 4),
        background(buffer.take, 9, missing="<b>reward"),
    ]
    until(lambda: len(buffer.info().waiting) == 3)
    expected = {
        **{("groups", "r", state): n for state, n in (("open", 5), ("unscored", 4), ("ready", 3))},
        **{("waiting_requests", "r", call): 1 for call in ("sample", "take_step", "take_missing")},
        ("missing_items", "r", "<b>reward"): 8,
        ("leases", "r"): 1,
        ("leased_items", "r"): 2,
        ("uncommitted_steps", "r"): 2,
        ("uncommitted_items", "r"): 4,
        ("committed_step", "r"): 0,
        ("lowest_version", "r"): 10,
        ("highest_version", "r"): 12,
    }
    totals = {
        ("drops_total", "r", "stale"): 6,
        ("drops_total", "r", "equal"): 7,
        ("drops_total", "r", "timeout"): 0,
        ("dropped_items_total", "r"): 26,
        ("stored_items_total", "r"): 53,
    }
    assert series(server).items() >= (expected | totals).items()
    check = [require("promtool"), "check", "metrics"]
    checked = subprocess.run(check, input=scrape(server), text=True, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    store(buffer, range(100, 105), version=12)
    store(buffer, [200], version=12, rewards=None, members=1)
    for batch in (leased, waiters[0].result(), waiters[2].result()):
        batch.release()
    waiters[1].result()
    counters = {key: n for key, n in series(server).items() if key[0].endswith("_total")}
    buffer.restore()
    after = series(server)
    assert after["groups", "r", "open"] == 0
    assert [key for key, n in counters.items() if after[key] < n] == []
