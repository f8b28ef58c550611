"""What the page says when a run is not healthy, or not steady."""

import contextlib
import re
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import numbered, steps, waiting
from replayhub import WaitTimeoutError

# Moves the server's clock on by the seconds in the file.
SKIPPING = """
import pathlib, time
from replayhub_server.monitoring import activity
class Time:
    time = time.time
    def monotonic():
        return time.monotonic() + float(pathlib.Path({path!r}).read_text())
activity.time = Time
"""
RESTART = r"since the restart at \d\d:\d\d:\d\d"


@pytest.fixture
def skipping(start_server, tmp_path):
    """A server's client, and a function that lets seconds pass for that server."""
    path, draft = tmp_path / "skipped", tmp_path / "draft"
    path.write_text("0")

    def skip(seconds):
        draft.write_text(str(float(path.read_text()) + seconds))
        draft.replace(path)

    with start_server(prelude=SKIPPING.format(path=str(path))).client() as client:
        yield client, skip


def rows(tab):
    return tab.card("Writers").locator("tbody tr")


def test_the_banner_links_to_an_item_that_takes_all_draws(tab, visit, make):
    buffer = make("prioritized", capacity=5000)
    ids = buffer.extend(numbered(0, 5000), np.ones(5000))
    page = visit(buffer)
    expect(tab.value("Priorities")).to_have_text("5,000")
    buffer.update_priorities(ids[4321:4322], [1e12])
    for _ in range(2):
        buffer.sample(10)
        tab.hurry()
        expect(page.get_by_role("status")).to_have_text("Problem")
        expect(page.locator(".sentence")).to_contain_text(f"item {ids[4321]} has over 99%")
        expect(tab.card("Priorities")).to_contain_text("Collapsed to 0.02% of the items")

    page.get_by_role("link", name="Buffers").click()
    page.get_by_role("link", name=f"Open item {ids[4321]}").click()
    expect(tab.card("Item")).to_contain_text("4321")
    buffer.update_priorities(ids[4321:4322], [1])
    tab.hurry()
    expect(page.locator(".status")).not_to_contain_text("collapsed")
    expect(page.get_by_role("link", name="Open item")).to_have_count(0)


def test_a_writer_at_a_full_queue_stores_nothing_a_second(tab, visit, make):
    queue = make("queue", capacity=1000)
    with queue.writer(batch_size=100) as writer:
        writer.extend(numbered(0, 1100))
        waiting(queue)
        page = visit(queue)
        expect(rows(tab).locator("td").last).to_contain_text("waiting")
        expect(rows(tab).locator("td").nth(1)).to_have_text("0")
        expect(tab.value("Stored")).to_have_text("0")
        expect(page.locator(".sentence")).to_contain_text("The writer at")
        queue.sample(100)


def test_a_writers_wait_goes_on_through_its_retries(tab, visit, make, background):
    queue = make("queue", capacity=1)
    queue.add({"x": 1})
    stop = threading.Event()

    def retry():
        while not stop.is_set():
            with contextlib.suppress(WaitTimeoutError):
                queue.add({"x": 2}, timeout=0.4)

    writer = background(retry)
    visit(queue)
    try:
        expect(rows(tab).locator("td").last).to_have_text(re.compile(r"waiting ([2-9]|\d\d) s"))
    finally:
        stop.set()
        writer.result()


def test_an_actor_that_stores_in_bursts_has_an_even_rate(skipping, tab):
    client, skip = skipping
    buffer = client.create_buffer("b", capacity=100)
    page = tab.open(client.url, "buffers/b")
    for _ in range(3):
        skip(15)
        buffer.extend(numbered(0, 1500))
    skip(6)
    tab.hurry()
    expect(page.locator(".sentence")).to_contain_text("items are arriving in bursts, the last")
    about_100 = re.compile(r"^([89]\d(\.\d)?|100)$")
    expect(tab.value("Stored")).to_have_text(about_100)
    expect(rows(tab).locator("td").nth(1)).to_have_text(about_100)
    expect(tab.card("Stored")).to_contain_text("1 active writer")
    skip(120)
    tab.hurry()
    expect(tab.value("Stored")).to_have_text("0")
    expect(page.locator(".sentence")).to_contain_text("no item has arrived for 2 min")


def test_the_one_quiet_writer_of_16_comes_first(skipping, tab):
    client, skip = skipping
    buffer = client.create_buffer("b", capacity=100)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(buffer.writer()) for _ in range(16)]
        for working in (writers, writers[:10] + writers[11:], writers[:10] + writers[11:]):
            skip(100)
            for writer in working:
                writer.add({"x": 1})
                writer.flush()
    tab.open(client.url, "buffers/b")
    expect(rows(tab)).to_have_count(16)
    expect(rows(tab).first).to_have_text(re.compile(r"#11.*quiet for 3\.\d min"))
    expect(tab.card("Stored")).to_contain_text("15 active writers, 1 quiet")


def test_after_a_restart_the_page_does_not_say_never(tab, server):
    with server.client() as client:
        client.create_buffer("b", capacity=10).add_episode(steps(0, 4, "terminated"))
        client.create_buffer("lost", capacity=10, durability="none").add({"x": 1})
    server.restart()
    page = tab.open(server.url, "buffers/b")
    for title in ("Episode return", "Age when sampled", "Writers"):
        expect(tab.card(title)).to_contain_text(re.compile(f"Not {RESTART}"))
    expect(tab.card("Episode return")).to_contain_text("Last 6 · 1 episode")
    expect(page.locator(".sentence")).to_contain_text("no item has arrived since the restart")
    assert " yet" not in page.inner_text("main").replace("No history yet", "")

    tab.open(server.url, "buffers/lost")
    expect(page.locator(".empty:visible")).to_contain_text(re.compile(f"stored {RESTART}"))


def test_a_nan_return_is_reported_in_both_spans(tab, visit, make):
    buffer = make(capacity=5000)
    # The whole run keeps only every other one of so many, and the second is not among those.
    rewards = np.ones(700)
    rewards[1] = np.nan
    with buffer.writer(batch_size=50) as writer:
        for part in np.split(rewards, 14):
            writer.extend({"reward": part, "terminated": np.ones(50, bool)})
            writer.flush()
    page = visit(buffer)
    expect(tab.card("Episode return")).to_contain_text("1 return was NaN or infinite")
    page.get_by_role("link", name="Whole run").click()
    expect(page.get_by_text("Since the buffer's creation at")).to_be_visible()
    tab.next_poll()
    expect(tab.card("Episode return")).to_contain_text("1 return was NaN or infinite")


def test_the_page_says_why_there_are_no_returns(tab, visit, make):
    alone, unrewarded, endless, going = (make() for _ in range(4))
    alone.extend(steps(0, 4, "terminated"))
    unrewarded.add_episode(numbered(0, 4))
    with endless.writer() as one, going.writer() as other:
        one.add({"reward": 1.0})
        other.extend(steps(0, 2))
        one.flush()
        other.flush()
        for buffer, reason in [
            (alone, "Items from buffer.add or extend stand alone"),
            (unrewarded, 'Returns need a field "reward"'),
            (endless, "there is no end flag"),
            (going, "No episode has ended yet"),
        ]:
            visit(buffer)
            expect(tab.card("Episode return")).to_contain_text(reason)


def test_a_buffer_that_max_bytes_bounds_does_not_look_nearly_empty(tab, visit, make):
    buffer = make(capacity=10_000, max_bytes=100_000)
    for _ in range(2):
        buffer.extend({"text": [np.random.default_rng(0).bytes(10_000)] * 9})
    share = re.compile(r"of 10,000( items)? · (9\d|>99|100)% of max_bytes")
    expect(visit().locator(".meter")).to_contain_text(share)
    visit(buffer)
    expect(tab.card("Fill")).to_contain_text(share)


def test_a_replay_ratio_of_one_is_singular(tab, visit, make):
    def with_ratio_of_one(route):
        detail = route.fetch().json()
        detail["summary"]["replay_ratio"] = 1.0001
        route.fulfill(json=detail)

    buffer = make()
    buffer.add({"x": 1})
    tab.page.route(re.compile(rf"/watch/buffers/{buffer.name}(\?|$)"), with_ratio_of_one)
    visit(buffer)
    expect(tab.card("Replay ratio")).to_contain_text("1 sample per item")
    tab.page.unroute_all(behavior="wait")
