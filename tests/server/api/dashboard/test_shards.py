"""The dashboard of one of a buffer's shards."""

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from harness import numbered, until
from replayhub import Client
from replayhub.protocol.limits import SERIAL_BITS


@pytest.fixture
def urls(buffer, shared_shards):
    """By the shards' numbers."""
    url = f"{shared_shards[0].url}/v1/buffers/{buffer.name}"
    return httpx.get(url, trust_env=False).json()["shard"]["urls"]


@pytest.fixture
def buffer(shared_shards):
    with Client([server.url for server in shared_shards]) as client:
        yield client.create_buffer(
            "parts", kind="prioritized", capacity=900, samples_per_insert=2, seed=0
        )
        client.delete_buffer("parts")


def test_a_shard_shows_its_own_part_and_links_to_the_others(buffer, tab, urls):
    # More than two shards can hold, so that none is empty wherever the items go.
    sizes = np.bincount(buffer.extend(numbered(0, 700)) >> SERIAL_BITS, minlength=3)
    own = sizes.argmin()
    assert 0 < sizes[own] < 300
    page = tab.open(urls[own], "buffers/parts")
    expect(tab.value("Fill")).to_have_text(str(sizes[own]))
    expect(tab.card("Fill")).to_contain_text("of 300")
    expect(page.locator(".shards")).to_contain_text("one of 3 shards")
    links = {a.inner_text(): a.get_attribute("href") for a in page.locator(".shards a").all()}
    assert links == {f"shard {n}": f"{urls[n]}/#/buffers/parts" for n in range(3) if n != own}


def test_a_shard_names_the_learner_that_waits_for_the_whole_buffer(buffer, tab, urls, background):
    learner = background(buffer.sample, 1)

    def waited_at():
        overviews = {url: httpx.get(f"{url}/watch/overview", trust_env=False) for url in urls}
        states = {url: reply.json()["buffers"][0]["state"] for url, reply in overviews.items()}
        return next((url for url in urls if states[url] == "waiting"), None)

    page = tab.open(until(waited_at), "buffers/parts")
    expect(page.locator(".sentence")).to_contain_text("The learner at")
    buffer.extend(numbered(0, 600))
    learner.result()


def test_a_shard_does_not_take_its_own_share_of_draws_for_the_whole_buffers(buffer, tab, urls):
    ids = buffer.extend(numbered(0, 600), np.ones(600))
    buffer.update_priorities(ids[7:8], [1e12])
    page = tab.open(urls[ids[7] >> SERIAL_BITS], "buffers/parts")
    expect(page.locator(".sentence")).to_contain_text("over 99% of this shard's probability")
    page.get_by_role("link", name=f"Open item {ids[7]}").click()
    expect(tab.card("Item")).to_contain_text(str(ids[7]))


def test_a_shard_that_is_empty_or_not_written_to_does_not_speak_for_the_others(buffer, tab, urls):
    own = buffer.add({"x": 1}) >> SERIAL_BITS
    page = tab.open(urls[own - 1], "buffers/parts")
    expect(page.locator(".empty:visible")).to_have_text(
        "Nothing has been stored on this shard yet", use_inner_text=True
    )
    # The tab is checked for requests to any server but the last.
    page.goto("about:blank")
    tab.requests.clear()
    tab.open(urls[own], "buffers/parts")
    expect(tab.card("Writers").get_by_text("may be storing to another shard")).to_be_visible()
