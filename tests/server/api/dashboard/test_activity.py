import re

import httpx
import numpy as np
from playwright.sync_api import expect

from harness import flip_byte, numbered, steps, until, waiting

from .canvases import INKED


def test_the_empty_states_snippet_works_and_the_numbers_move(tab, visit, client):
    page = visit()
    tab.run_snippet()
    tab.hurry()
    expect(page.get_by_role("listitem")).to_contain_text("1,000 of 100,000 items")
    expect(page.locator(".snippet")).to_be_hidden()

    page.get_by_role("link", name="demo").click()
    expect(tab.value("Fill")).to_have_text("1,000")
    assert page.url.endswith("/#/buffers/demo")
    expect(tab.value("Sampled")).to_have_text("0")
    expect(tab.card("Schema").get_by_role("row", name="obs")).to_have_text("obsfloat32(2,)")
    expect(tab.card("Writers").locator("tbody tr")).to_have_count(1)
    expect(tab.fact("Snapshots", "A crash now")).to_have_text("would lose changes")

    buffer = client.buffer("demo")
    buffer.add({"obs": [0, 0], "action": 0, "reward": 0})
    buffer.sample(50)
    buffer.snapshot()
    expect(tab.value("Fill")).to_have_text("1,001")
    expect(tab.value("Sampled")).not_to_have_text("0")
    expect(tab.value("Age when sampled")).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(tab.card("Writers").locator("tbody tr")).to_have_count(2)
    expect(tab.fact("Snapshots", "A crash now")).to_have_text("would lose nothing")
    assert len(tab.asked("/watch/inside/")) == 1


def test_history_is_there_when_the_page_opens(tab, visit, make, shared_server):
    buffer = make("prioritized", capacity=200)
    url = f"{shared_server.url}/watch/buffers/{buffer.name}"

    def recorded(size):
        until(lambda: size in httpx.get(url, trust_env=False).json()["history"]["size"])

    buffer.add_episode(steps(0, 4, "terminated"), priorities=[1] * 4)
    recorded(4)
    buffer.add_episode(steps(4, 100, "terminated"), priorities=[1] * 95 + [1e6])
    buffer.sample(10)
    recorded(100)

    page = visit(buffer)
    expect(page.locator(".chart canvas")).to_have_count(8)
    for chart in page.locator(".chart").all():
        assert chart.locator("canvas").evaluate(INKED) > 5

    def described(title, text):
        label = tab.card(title).get_by_role("img").get_attribute("aria-label")
        assert re.search(text, label), label

    described("Fill", "from [04] to 100")
    described("Episode return", "raw: from 6 to 4,944, .* smoothed: from 6 to 2,475")
    described("Priorities", r"1 to [\d.]+: 99% of items, <0.01% of draws.* 1% of items, >99% of d")
    expect(tab.value("Priorities")).to_have_text("1")
    expect(tab.card("Priorities")).to_contain_text("Collapsed to 1% of the items")

    tab.card("Fill").locator(".u-over").hover(position={"x": 150, "y": 20})
    expect(tab.card("Fill").locator(".tip")).to_have_text(re.compile(r"[\d:]{8} · \d+"))
    buffer.add_episode(steps(0, 1, "terminated") | {"reward": [np.nan]})
    with page.expect_response(url + "?span=run"):
        page.get_by_role("link", name="Whole run").click()
    expect(tab.card("Episode return")).to_contain_text("1 return was NaN or infinite")


def test_the_sentence_says_who_waits_and_outlives_a_selection(tab, visit, make, background):
    buffer = make(min_size=50)
    sample = background(buffer.sample, 1)
    waiting(buffer)
    page = visit(buffer)
    sentence = page.locator(".sentence")
    expect(sentence).to_have_text(re.compile("The learner at .* for a batch, .* min_size is 50"))
    expect(page.get_by_role("status")).to_have_text("Waiting")
    expect(page.get_by_text("Nothing has been stored yet")).to_be_visible()

    link = page.get_by_role("link", name="Look inside")
    link.focus()
    before = sentence.text_content()
    # As a mouse would: inside the text, and over the part that changes.
    sentence.evaluate("({firstChild: t}) => getSelection().setBaseAndExtent(t, 4, t, t.length - 1)")
    expect(sentence).not_to_have_text(before)
    selected, whole = sentence.evaluate("p => [String(getSelection()), p.textContent]")
    assert selected == whole[4:-1]
    expect(link).to_be_focused()

    buffer.extend(numbered(0, 50))
    sample.result()
    tab.hurry()
    expect(page.get_by_role("status")).to_have_text("Active")
    expect(tab.card("Newest item")).to_contain_text("49")
    expect(page.get_by_text("Nothing has been stored yet")).to_be_hidden()


def test_a_buffer_that_is_unknown_appears_and_is_deleted(tab, client, shared_server):
    tab.provoke("404")
    page = tab.open(shared_server.url, "buffers/later")
    expect(page.get_by_text("There is no such buffer")).to_be_visible()
    client.create_buffer("later", capacity=5).add({"x": 1})
    tab.hurry()
    expect(tab.value("Fill")).to_have_text("1")
    client.delete_buffer("later")
    tab.hurry()
    expect(page.get_by_text("This buffer is gone")).to_be_visible()
    expect(tab.card("Fill")).to_have_count(0)
    # It now watches the list of buffers, instead of failing once a second.
    with page.expect_request("**/watch/**") as poll:
        tab.hurry()
    assert poll.value.url.endswith("/overview")


def test_a_buffer_that_failed_to_load_does_not_pass_for_empty(tab, server):
    with server.client() as client:
        client.create_buffer("broken", capacity=5).extend({"x": np.arange(3)})
    server.stop()
    flip_byte(server.files("broken", "*.snapshot")[0], 9)
    server.start()
    page = tab.open(server.url)
    expect(page.locator(".badge")).to_have_text("Problem")
    assert "0 of 5" not in page.inner_text("main")
    page.get_by_role("link", name="broken").click()
    expect(page.get_by_text("This buffer is not loaded")).to_be_visible()
    expect(page.locator(".sentence")).to_contain_text("no readable snapshot")
    expect(tab.card("Fill")).to_have_count(0)
