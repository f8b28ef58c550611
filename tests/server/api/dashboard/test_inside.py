import re

import numpy as np
from playwright.sync_api import expect

from harness import numbered, steps

from .items import field, order_by, picks, stored

MARKUP = '<img src="x" onerror="document.title = 1"><b>&amp;</b>'


def pixels(canvas):
    width, height, data = canvas.evaluate("""canvas => {
        const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [image.width, image.height, [...image.data]];
    }""")
    rgba = np.reshape(data, (height, width, 4))
    assert (rgba[..., 3] == 255).all()
    return rgba[..., :3]


def test_frames_have_the_stored_pixels_and_stand_side_by_side(tab, visit, make):
    rng = np.random.default_rng(0)
    stack, photo = (rng.integers(0, 256, shape, np.uint8) for shape in ((4, 12, 20), (9, 14, 3)))
    buffer = make(frames={"obs": 0})
    buffer.add({"obs": stack, "photo": photo})
    visit(buffer, "/inside")

    frames = field(tab, "obs").locator("canvas")
    expect(frames).to_have_count(4)
    for frame, canvas in zip(stack, frames.all(), strict=True):
        assert (pixels(canvas) == frame[..., None]).all()
    assert (pixels(field(tab, "photo").locator("canvas")) == photo).all()

    boxes = [canvas.bounding_box() for canvas in frames.all()]
    assert len({box["y"] for box in boxes}) == 1
    assert [box["x"] for box in boxes] == sorted({box["x"] for box in boxes})
    scale = boxes[0]["width"] / 20
    assert scale == int(scale) == boxes[0]["height"] / 12 > 1
    expect(frames.first).to_have_css("image-rendering", "pixelated")


def test_markup_and_controls_stay_text(tab, visit, make):
    buffer = make()
    buffer.add({"text": f"{MARKUP} a\u202eb\x1b[0m\0 שלום\nnext", MARKUP: 1})
    page = visit(buffer, "/inside")
    shown = f"{MARKUP} a\\u202eb\\u001b[0m\\u0000 שלום\nnext"
    assert stored(tab, "text").text_content() == shown
    expect(tab.card("Items")).to_contain_text(MARKUP)
    expect(tab.card("Fields").get_by_role("rowheader")).to_have_text(["text", MARKUP])
    expect(page.locator("main img, main b")).to_have_count(0)

    page.get_by_role("link", name="Activity").click()
    expect(tab.card("Schema").get_by_role("rowheader")).to_have_text(["text", MARKUP])
    expect(tab.card("Newest item")).to_contain_text(shown)
    expect(page.locator("main img, main b")).to_have_count(0)
    expect(page).to_have_title(f"{buffer.name} · ReplayHub")


def test_orders_and_ranges_are_fetched_only_when_asked_for(tab, visit, make):
    buffer = make("prioritized")
    losses = np.array([np.nan, np.nan, np.inf, -1, *[0] * 15, 18], np.float32)
    buffer.extend({**numbered(0, 20), "loss": losses}, priorities=np.roll(np.arange(1, 21), 8))
    page = visit(buffer, "/inside")
    expect(field(tab, "x")).to_have_text("19")
    cells = tab.card("Fields").get_by_role("row", name="loss").get_by_role("cell")
    expect(cells).to_have_text(["float32", "-1", "1", "18", "2", "1", "20"])
    expect(page.get_by_role("slider")).to_be_hidden()
    picks(tab).nth(2).click()
    expect(field(tab, "x")).to_have_text("17")
    tab.next_poll()
    assert len(tab.asked("/watch/inside/")) == 3
    expect(tab.card("Fields")).to_contain_text("From the 20 items here")

    order_by(tab, "Highest priority")
    expect(field(tab, "x")).to_have_text("7")
    page.reload()
    expect(tab.fact("Item", "Priority")).to_have_text("20")
    visit(buffer, "/inside?order=random")
    expect(tab.card("Items").get_by_role("status")).to_have_text("10 at random of 20")
    expect(page.get_by_role("link", name="Next page")).to_be_hidden()


def test_an_episode_is_reached_and_stepped_through_by_keyboard(tab, visit, make):
    buffer = make()
    ids = buffer.add_episode(steps(0, 30, "terminated"))
    page = visit()

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"the Tab key does not reach {target}")

    def press(*keys, reaching):
        for key in keys:
            page.keyboard.press(key)
        expect(field(tab, "x")).to_have_text(str(reaching))
        expect(page.locator(".position")).to_have_text(f"Step {reaching + 1} of 30")
        expect(page.get_by_role("slider")).to_have_value(str(reaching + 1))

    tab_to(page.get_by_role("link", name=buffer.name))
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("link", name="Look inside"))
    press("Enter", reaching=29)
    # Presses that come faster than the answers all count, and one past the end does not.
    press("ArrowRight", *["ArrowLeft"] * 7, "ArrowRight", reaching=23)
    tab_to(page.get_by_role("button", name="Previous step"))
    press("Enter", reaching=22)
    tab_to(page.get_by_role("slider"))
    press("Home", reaching=0)
    press("ArrowRight", "ArrowRight", reaching=2)
    tab_to(page.get_by_role("button", name="Next step"))
    press("Space", reaching=3)
    expect(page).to_have_url(re.compile(f"id={ids[3]}$"))

    tab.provoke("404")
    buffer.delete(ids[3:4])
    page.keyboard.press("Space")
    expect(tab.card("Item").get_by_role("alert")).to_contain_text(f"Item {ids[3]} is not in buffer")
