import numpy as np
from playwright.sync_api import expect

CHART_PIXELS = "canvas => canvas.toDataURL()"


def test_nothing_scrolls_sideways_on_a_narrow_screen(tab, visit, client):
    buffer = client.create_buffer("n" * 128, capacity=10**6, frames={"obs": 0})
    item = {
        "obs": np.zeros((4, 84, 84), np.uint8),
        "wide": np.zeros((20, 256), np.uint8),
        "k" * 256: np.arange(60) * 1e30,
        "text": "\u202e" + "w" * 3000,
    }
    with buffer.writer() as writer:
        writer.add(item)
    buffer.sample(1)
    tab.page.set_viewport_size({"width": 360, "height": 4000})

    def fits(ready):
        expect(ready).to_be_visible()
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360

    fits(visit().locator(".meter"))
    fits(visit(buffer).locator(".filmstrip"))
    fits(tab.card("Priorities").locator("canvas"))
    fits(visit(buffer, "/inside").get_by_role("rowheader", name="wide"))
    frames = tab.page.locator(".filmstrip").first.locator("canvas").all()
    assert len(frames) == 4
    assert len({frame.bounding_box()["y"] for frame in frames}) == 1


def test_the_theme_follows_the_system_until_it_is_chosen(tab, visit, make):
    buffer = make()
    buffer.add({"x": 1})
    page = visit(buffer)
    root, toggle = page.locator("html"), page.get_by_role("button", name="Dark theme")
    chart = tab.card("Priorities").locator("canvas")
    light = chart.evaluate(CHART_PIXELS)
    expect(root).to_have_css("color-scheme", "light")

    page.emulate_media(color_scheme="dark")
    expect(root).to_have_css("color-scheme", "dark")
    expect(toggle).to_have_attribute("aria-pressed", "true")
    assert chart.evaluate(CHART_PIXELS) != light
    toggle.click()
    page.reload()
    expect(root).to_have_css("color-scheme", "light")

    # Back at the system's theme, it follows the system again.
    toggle.click()
    expect(root).to_have_css("color-scheme", "dark")
    page.emulate_media(color_scheme="light")
    expect(root).to_have_css("color-scheme", "light")
