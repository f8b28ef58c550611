import numpy as np
import pytest
from playwright.sync_api import expect

import replayhub
from harness import steps, waiting

SIZES = [(360, 640), (390, 844), (844, 390)]
SMALL_TARGETS = """() => [...document.querySelectorAll("a, button, input, select, summary")]
    .map(target => [target.outerHTML.slice(0, 120), target.getBoundingClientRect()])
    .filter(([, box]) => box.width && Math.min(box.width, box.height) < 43.99)
    .map(([name, box]) => `${box.width} x ${box.height}: ${name}`)"""


def check(page, ready):
    expect(ready).to_be_visible()
    for width, height in SIZES:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(SMALL_TARGETS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_every_target_is_large_enough_for_a_finger(phone, start_server):
    server = start_server("--token", "t")
    phone.provoke("401", "404")
    page = phone.open(server.url)
    check(page, page.get_by_label("Token"))
    page.get_by_label("Token").fill("t")
    page.get_by_role("button", name="Unlock").tap()
    check(page, page.locator(".snippet"))
    check(phone.open(server.url, "buffers/b"), page.get_by_role("link", name="See all buffers"))

    with server.client(token="t") as client:
        buffer = client.create_buffer("b", kind="prioritized", capacity=1000)
        more = {"obs": np.zeros((200, 16, 16), np.uint8), "text": ["word " * 1000] * 200}
        buffer.add_episode(steps(0, 200, "terminated") | more, priorities=[1] * 199 + [1e12])
        buffer.sample(10)
    expect(page.locator(".banner a")).to_be_visible()
    check(page, phone.card("Newest item").locator("canvas"))
    page.get_by_role("link", name="Look inside").tap()
    check(page, phone.card("Item").locator("canvas").first)
    page.get_by_role("link", name="Buffers", exact=True).tap()
    check(page, page.locator(".meter"))


@pytest.mark.parametrize("options", [{}, {"min_version": 0}], ids=["steps", "rollouts"])
def test_the_rates_are_on_the_first_screen_below_a_long_banner(
    phone, client, shared_server, background, options
):
    name = "halfcheetah-v5-seed-17"
    buffer = client.create_buffer(name, kind="prioritized", capacity=1000, min_size=500, **options)
    rows = steps(0, 250, "terminated") | {"reward": np.full(250, np.nan), "version": [1] * 250}
    buffer.add_episode(rows, priorities=[1] * 249 + [1e12])
    sample = background(buffer.sample, 1)
    waiting(buffer)
    page = phone.open(shared_server.url, f"buffers/{name}")
    expect(page.locator(".banner")).to_contain_text("min_size")
    assert page.locator(".banner").bounding_box()["height"] > 80
    expect(phone.card("Progress")).to_have_count(1 if options else 0)
    for title in ("Stored", "Sampled"):
        expect(phone.value(title)).to_be_in_viewport(ratio=1)
    buffer.add_episode(rows)
    sample.result()


def test_a_shards_links_fit_too(phone, shared_shards):
    with replayhub.Client([server.url for server in shared_shards]) as client:
        client.create_buffer("on-a-phone", capacity=300).extend(steps(0, 300))
        try:
            page = phone.open(shared_shards[0].url, "buffers/on-a-phone")
            expect(page.locator(".shards a")).to_have_count(2)
            check(page, page.locator(".shards"))
        finally:
            phone.page.goto("about:blank")
            client.delete_buffer("on-a-phone")
