from playwright.sync_api import expect

from replayhub import Field
from rollout_scene import grouped_queue, set_scene, store


def rows(place):
    return place.locator("dl > div")


def test_both_pages_show_where_the_groups_stand(tab, visit, client, make):
    plain, buffer = make(), grouped_queue(client)
    plain.add({"x": 1})
    leased = set_scene(buffer)
    listed = visit().get_by_role("listitem")
    expect(rows(listed.filter(has_text="rollouts"))).to_contain_text(
        [
            *("Open groups5", "Unscored groups4", "Ready groups3"),
            *("Leases · uncommitted steps1 · 2", "Dropped groups6 stale, 7 equal"),
            "Versions10 to 12",
        ]
    )
    expect(listed.filter(has_text=plain.name)).not_to_contain_text("Ready")

    visit(buffer)
    expect(rows(tab.card("Progress"))).to_have_text(["Open5", "Unscored4", "Ready3"])
    expect(tab.card("Progress")).to_contain_text("<b>reward is missing in 8 items")
    expect(rows(tab.card("Leases and steps")).locator("dd")).to_have_text(
        ["1, with 2 items", "2, with 4 items", "0"]
    )
    expect(rows(tab.card("Drops")).locator("dd")).to_have_text(["6", "0", "7", "0"])
    expect(tab.card("Versions").locator("dt")).to_have_text(["12", "11", "10"])
    expect(tab.card("Versions").locator("dd")).to_have_text(["13", "6", "6"])
    expect(tab.card("Schema")).to_contain_text("float32, late")

    leased.ack()
    for version in (13, 14, 2**60):
        store(buffer, [version], version)
    tab.hurry()
    expect(tab.fact("Leases and steps", "Leases")).to_have_text("0")
    labels = ["about 1.15292e18", "14", "13", "12", "Older"]
    expect(tab.card("Versions").locator("dt")).to_have_text(labels)
    expect(tab.fact("Versions", "Older")).to_have_text("10")
    tab.page.set_viewport_size({"width": 360, "height": 4000})
    tab.page.wait_for_function("() => document.documentElement.scrollWidth === 360")

    visit(plain)
    expect(tab.value("Fill")).to_have_text("1")
    expect(tab.card("Progress")).to_have_count(0)


def test_the_viewer_shows_a_missing_field_as_missing_and_json_as_text(tab, visit, make):
    buffer = make(schema={"chat": Field("json"), "scores": Field("float32", (2,), late=True)})
    item = buffer.add({"chat": [{"content": "<b>hi"}]})
    page = visit(buffer, "/inside")
    chat, scores = (page.locator(f".fields dt:has-text('{n}') + dd") for n in ("chat", "scores"))
    expect(scores).to_have_text("missing")
    expect(chat).to_contain_text('"<b>hi"')
    ranges = tab.card("Fields").get_by_role("row", name="scores").get_by_role("cell")
    expect(ranges).to_have_text(["float32", *"\N{EN DASH}" * 5, "0"])

    buffer.update([item], {"scores": [[0, 2]]})
    page.get_by_role("button", name="Refresh").click()
    expect(scores.locator("pre")).to_have_text("[0.0, 2.0]")
