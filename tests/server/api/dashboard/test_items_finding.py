"""Pages, orders and addresses, and what becomes of them when the buffer or the server changes."""

import re

import numpy as np
from playwright.sync_api import expect

from harness import numbered, steps

from .items import field, order_by, picks

UNREACHABLE = "ERR_CONNECTION_REFUSED", "ERR_CONNECTION_RESET", "ERR_EMPTY_RESPONSE", "ERR_FAILED"


def lists(tab, xs, extent=None):
    expect(picks(tab).locator(".preview")).to_have_text([f"x {x}" for x in xs])
    if extent:
        expect(tab.card("Items").get_by_role("status")).to_have_text(extent.replace("-", "\u2013"))


def turn(tab, which):
    tab.page.get_by_role("link", name=f"{which} page").click()


def look_up(tab, pasted):
    tab.page.get_by_label("Item id").fill(pasted)
    tab.page.keyboard.press("Enter")


def test_pages_and_items_have_addresses_and_a_history(tab, visit, make):
    buffer = make()
    ids = buffer.extend(numbered(0, 25))
    page = visit(buffer, "/inside")
    lists(tab, range(24, 14, -1), "1-10 of 25")
    expect(page.get_by_role("link", name="Previous page")).to_be_disabled()
    order_by(tab, "Oldest")
    lists(tab, range(10))
    turn(tab, "Next")
    lists(tab, range(10, 20), "11-20 of 25")
    picks(tab).nth(3).click()
    expect(tab.fact("Item", "Id")).to_have_text(str(ids[13]))

    page.reload()
    lists(tab, range(10, 20))
    expect(field(tab, "x")).to_have_text("13")
    expect(picks(tab).nth(3)).to_have_attribute("aria-current", "true")
    expect(page.get_by_label("Order")).to_have_value("oldest")
    page.go_back()
    expect(field(tab, "x")).to_have_text("10")
    turn(tab, "Last")
    lists(tab, range(15, 25), "16-25 of 25")
    turn(tab, "Previous")
    lists(tab, range(5, 15))
    turn(tab, "First")
    lists(tab, range(10))
    page.go_back()
    lists(tab, range(5, 15))


def test_one_huge_priority_among_equals_comes_first(tab, visit, make):
    buffer = make("prioritized", capacity=20_000)
    ids = buffer.extend(numbered(0, 20_000))
    buffer.update_priorities(ids[12_345:12_346], [1e9])
    buffer.sample(1)
    visit(buffer, "/inside?order=priority")
    lists(tab, [12_345, *range(19_999, 19_990, -1)])
    facts = rf"{ids[12_345]}[\d.]+ m?s oldPriority 1,000,000,000 · sampled 1 timeNo episode"
    expect(picks(tab).first).to_contain_text(re.compile(facts))
    expect(tab.card("Item")).to_contain_text("it was not stored as a step of an episode")
    expect(tab.card("Fields")).to_contain_text("From some of the 20,000 items")
    order_by(tab, "Least sampled")
    lists(tab, range(10))


def test_an_id_is_looked_up_as_it_was_pasted(tab, visit, make):
    buffer = make()
    ids = buffer.extend(numbered(0, 50))
    buffer.delete(ids[:1])
    page = visit(buffer, "/inside")
    look_up(tab, f" np.int64({ids[7]}),")
    expect(field(tab, "x")).to_have_text("7")
    expect(page).to_have_url(re.compile(rf"/inside\?id={ids[7]}$"))

    tab.provoke("400", "404")
    alert = tab.card("Item").get_by_role("alert")
    look_up(tab, "<b>seven")
    expect(alert).to_contain_text("The text '<b>seven' is not an id")
    look_up(tab, str(ids[0]))
    expect(alert).to_contain_text(f"Item {ids[0]} is not in buffer")
    expect(field(tab, "x")).to_have_count(0)
    lists(tab, range(49, 39, -1))
    picks(tab).nth(1).click()
    expect(page.get_by_label("Item id")).to_be_empty()


def test_going_back_shows_an_item_with_the_time_when_it_was_read(timed_tab, shared_server, make):
    buffer = make()
    buffer.extend(numbered(0, 3))
    tab = timed_tab
    page = tab.open(shared_server.url, f"buffers/{buffer.name}/inside")
    expect(field(tab, "x")).to_have_text("2")
    taken = tab.card("Item").locator(".taken")
    then = taken.text_content()
    page.clock.fast_forward("05:00")
    picks(tab).nth(1).click()
    expect(field(tab, "x")).to_have_text("1")
    expect(taken).not_to_have_text(then)
    page.go_back()
    expect(field(tab, "x")).to_have_text("2")
    expect(taken).to_have_text(then)


def test_replaced_contents_replace_the_items_on_the_page(tab, visit, client, make):
    buffer = make()
    buffer.extend(numbered(0, 3))
    saved = buffer.snapshot()
    page = visit(buffer, "/inside")
    picks(tab).nth(1).click()
    expect(field(tab, "x")).to_have_text("1")
    tab.provoke("404")

    def shows(*xs):
        tab.hurry()
        lists(tab, xs)
        expect(field(tab, "x")).to_have_text(str(xs[0]))
        highest = tab.card("Fields").get_by_role("cell").nth(3)
        expect(highest).to_have_text(str(xs[0]))

    buffer.clear()
    expect(page.get_by_text("The buffer is empty")).to_be_visible()
    expect(tab.card("Item")).to_be_hidden()
    buffer.add({"x": 7})
    shows(7)
    buffer.restore(saved)
    shows(2, 1, 0)
    client.delete_buffer(buffer.name)
    client.create_buffer(buffer.name, capacity=5).extend(numbered(8, 10))
    shows(9, 8)


def test_the_newest_item_says_when_it_is_no_longer_that(tab, visit, make):
    buffer = make()
    ids = buffer.extend(numbered(700, 703))
    visit(buffer)
    newest = tab.card("Newest item")
    expect(newest.locator("pre")).to_have_text("702")
    buffer.delete(ids[-1:])
    tab.hurry()
    expect(newest).to_contain_text("It may be gone: 1 item left since then.")
    buffer.extend(numbered(703, 705))
    tab.hurry()
    expect(newest).to_contain_text("This was the newest then: 2 items came after it.")
    newest.get_by_role("button", name="Refresh").click()
    expect(newest.locator("pre")).to_have_text("704")
    expect(newest).not_to_contain_text("then")
    buffer.clear()
    buffer.add({"x": 900})
    expect(newest.locator("pre")).to_have_text("900")


def test_every_card_repeats_a_look_that_failed(tab, visit, make):
    buffer = make()
    ids = buffer.add_episode({**steps(0, 3, "terminated"), "long": np.ones((3, 3000), np.int8)})
    tab.provoke(*UNREACHABLE)
    page = tab.page

    def recovers(what, act, card):
        page.route(f"**/watch/inside/*/{what}?*", lambda route: route.abort())
        act()
        expect(card).to_contain_text("The server cannot be reached")
        page.unroute_all(behavior="wait")
        tab.hurry()
        expect(page.locator("main")).not_to_contain_text("cannot be reached")

    refresh = page.get_by_role("button", name="Refresh").click
    recovers("items", lambda: visit(buffer), tab.card("Newest item"))
    recovers("item", lambda: visit(buffer, f"/inside?id={ids[1]}"), tab.card("Item"))
    recovers("item", page.get_by_role("button", name="Next step").click, tab.card("Item"))
    expect(field(tab, "x")).to_have_text("2")
    recovers("value", page.get_by_role("button", name="Show all").click, field(tab, "long"))
    recovers("fields", refresh, tab.card("Fields"))
    recovers("items", refresh, page.locator("main"))
    expect(picks(tab)).to_have_count(3)


def test_a_restart_keeps_the_place_and_claims_no_age(tab, server):
    with server.client() as client:
        ids = client.create_buffer("b", capacity=50, durability="journal").extend(numbered(0, 30))
    page = tab.open(server.url, f"buffers/b/inside?after={ids[20]}&id={ids[15]}")
    expect(field(tab, "x")).to_have_text("15")
    tab.provoke(*UNREACHABLE)
    server.kill()
    page.get_by_role("button", name="Refresh").click()
    expect(tab.card("Item")).to_contain_text("cannot be reached")
    server.start()
    expect(tab.fact("Item", "Age")).to_have_text("unknown: stored before the buffer was loaded")
    lists(tab, range(19, 9, -1), "11-20 of 30")
    expect(field(tab, "x")).to_have_text("15")
    expect(page.locator("main")).not_to_contain_text("cannot be reached")


def test_a_step_has_its_true_number_when_the_start_or_the_end_is_absent(tab, visit, make):
    buffer = make(capacity=50)
    with buffer.writer() as writer:
        writer.extend(steps(0, 80, "terminated"))
        writer.flush()
        position = visit(buffer, "/inside").locator(".position")
        expect(position).to_have_text(
            "Step 80 of 80. Step 30 is not here, so the slider starts at step 31."
        )
        writer.extend(steps(0, 3))
        writer.flush()
        first = buffer.ids()[-3]
        tab.page.get_by_role("button", name="Refresh").click()
        expect(position).to_have_text(
            "Step 3 of at least 3. Step 4 has not arrived, or is no longer here."
        )
    expect(tab.fact("Item", "Episode")).to_have_text(str(first))
    expect(picks(tab).nth(1)).to_contain_text(f"Step 2 of at least 3 · episode …{str(first)[-6:]}")


def test_on_a_phone_the_list_and_the_chosen_item_are_in_view(tab, visit, make):
    buffer = make()
    with buffer.writer() as writer:
        long = {"say": ["w" * 3000] * 30, "photo": np.zeros((30, 8, 8), np.uint8)}
        writer.extend({**steps(0, 30), **long})
    tab.page.set_viewport_size({"width": 360, "height": 640})
    page = visit(buffer, "/inside")
    expect(picks(tab).first).to_be_in_viewport(ratio=1)
    expect(picks(tab).first.get_by_text("episode …")).to_be_in_viewport(ratio=1)
    picks(tab).nth(1).click()
    expect(field(tab, "x")).to_have_text("28")
    expect(tab.fact("Item", "Id")).to_be_in_viewport(ratio=1)
    field(tab, "say").get_by_role("button", name="Show all").click()
    controls = page.locator(":is(.item-controls, .browser) :is(a, button, input, select):visible")
    sides = [min(box["width"], box["height"]) for box in (c.bounding_box() for c in controls.all())]
    assert len(sides) > 20
    assert min(sides) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") == 360
