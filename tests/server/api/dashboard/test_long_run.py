"""The charts' labels and lines, for a history of seconds, hours or days."""

import itertools
import re

import httpx
import pytest
from playwright.sync_api import expect

from harness import steps, until

from .canvases import INKED, NOTE_LABELS

# The server starts on 1 March at 20:00 in Tokyo, and each item adds ten minutes to its history.
FAST_CLOCK = """
    import time
    from replayhub_server.monitoring import activity

    start, skipped, tick = 1_772_362_800 - time.monotonic(), 0, activity.Activity.tick
    activity.clock = lambda: start + skipped + time.monotonic()

    def ticks(self, size, memory_bytes):
        global skipped
        while skipped < 600 * (size - 1):
            skipped += 60
            tick(self, size, memory_bytes)
        time.sleep(0.002)
        tick(self, size, memory_bytes)

    activity.Activity.tick = ticks
"""
HOUR, DAY = 6, 144


@pytest.fixture
def run(start_server, phone):
    """A buffer, and a function that fills it up to a size and opens its page."""
    server = start_server(prelude=FAST_CLOCK)
    phone.page.add_init_script(NOTE_LABELS)

    def reach(size):
        if missing := size - buffer.info().size:
            buffer.add_episode(steps(0, missing, "terminated") | {"reward": [0.0] * missing})
        url = f"{server.url}/watch/buffers/b"
        until(lambda: size in httpx.get(url, trust_env=False).json()["history"]["size"])
        phone.page.goto("about:blank")
        phone.open(server.url, "buffers/b?span=run")

    with server.client() as client:
        buffer = client.create_buffer("b", kind="prioritized", capacity=10**5)
        yield buffer, reach


def drawn(tab, title):
    tab.card(title).scroll_into_view_if_needed()
    canvas = tab.card(title).locator("canvas")
    until(lambda: canvas.evaluate("canvas => canvas.labels?.length"))
    return canvas


def texts(canvas, axis):
    return [one["text"] for one in canvas.evaluate("c => c.labels") if one["axis"] == axis]


def check_labels(tab, width):
    tab.page.set_viewport_size({"width": width, "height": 2000})
    expect(tab.page.locator(".chart canvas")).to_have_count(8)
    charts = """() => [...document.querySelectorAll(".chart canvas")].map(canvas => ({
        title: canvas.closest("section").ariaLabel,
        labels: canvas.labels,
        size: [canvas.width, canvas.height],
        fits: Math.abs(canvas.width / 2 - canvas.closest(".chart").clientWidth) <= 1,
    }))"""
    until(lambda: all(chart["fits"] for chart in tab.page.evaluate(charts)))
    for chart in tab.page.evaluate(charts):
        labels, (right, bottom) = chart["labels"], chart["size"]
        for one in labels:
            assert 0 <= one["left"] < one["right"] <= right, (width, chart)
            assert 0 <= one["top"] < one["bottom"] <= bottom, (width, chart)
        for a, b in itertools.combinations(labels, 2):
            beside = a["right"] < b["left"] or b["right"] < a["left"]
            assert beside or a["bottom"] < b["top"] or b["bottom"] < a["top"], (width, chart)
        heights = [one["text"] for one in labels if one["axis"] == "y"]
        assert len(labels) > len(heights) == len(set(heights)) > 0, (width, chart)


def test_no_label_is_cut_covered_or_repeated(phone, run):
    buffer, reach = run
    buffer.add_episode(steps(0, 1, "terminated") | {"reward": [1e13]}, priorities=[1e-12])
    buffer.sample(10)
    for size in (1, HOUR, 7 * HOUR, 3 * DAY, 40 * DAY):
        reach(size)
        for width in (320, 360, 390, 601, 800, 1101, 1280, 1500):
            check_labels(phone, width)


def test_the_day_is_named_once_the_history_reaches_back_before_today(phone, run):
    _, reach = run
    phone.page.set_viewport_size({"width": 1000, "height": 1000})

    def read(title, share):
        canvas, surface = drawn(phone, title), phone.card(title).locator(".u-over")
        surface.hover(position={"x": share * (surface.bounding_box()["width"] - 1), "y": 20})
        return " ".join(texts(canvas, "x")), phone.card(title).locator(".tip").inner_text()

    reach(3 * HOUR)
    labels, tip = read("Fill", 1)
    assert re.fullmatch(r"20:30 21:00 21:30 22:00( 22:30)?|21:00 22:00", labels)
    assert re.fullmatch(r"22:\d\d:\d\d · 18", tip)

    reach(7 * HOUR)
    labels, tip = read("Fill", 1)
    assert "22:00 1 Mar 00:00 2 Mar 02:00 2 Mar" in labels
    assert re.fullmatch(r"2 Mar 02:\d\d:\d\d · 42", tip)
    # Its last point is of yesterday too.
    labels, tip = read("Episode return", 1)
    assert "1 Mar" in labels
    assert tip.startswith("1 Mar 22:5")

    reach(5 * DAY)
    assert read("Fill", 0)[0] == "2 Mar 3 Mar 4 Mar 5 Mar 6 Mar"
    assert read("Fill", 0)[1].startswith("1 Mar 20:")
    assert read("Fill", 1)[1].startswith("6 Mar 19:5")
    expect(phone.card("Fill").get_by_role("img")).to_have_accessible_name(re.compile("of 5 d"))


def test_no_line_crosses_days_without_an_episode(phone, run):
    buffer, reach = run
    for size in (3 * DAY, 3 * DAY + 3):
        for n in range(3):
            buffer.add_episode(steps(n, n + 1, "terminated"))
        reach(size)
    returns = drawn(phone, "Episode return")
    parts = [[0, 0.4], [0.4, 0.7], [0.7, 1]]
    assert [returns.evaluate(INKED, part) > 0 for part in parts] == [True, False, True]
    assert drawn(phone, "Fill").evaluate(INKED, parts[1]) > 0
