from playwright.sync_api import expect

from harness import numbered
from programs import ROOT


def test_the_empty_page_says_how_to_install_and_its_snippet_runs_twice(visit, client):
    page = visit()
    expect(page.locator(".snippet")).to_be_visible()
    assert f"`{page.locator('code').inner_text()}`" in (ROOT / "README.md").read_text("utf-8")
    snippet = page.locator(".snippet").inner_text()
    for _ in range(2):
        names = {}
        exec(snippet, names)
        names["client"].close()
    assert client.buffer("demo").info().size == 2000


def test_the_bar_looks_empty_or_full_only_if_the_buffer_is(visit, make):
    for size in (0, 1, 500, 999, 1000):
        buffer = make(capacity=1000)
        if size:
            buffer.extend(numbered(0, size))
    page = visit()
    expect(page.locator(".level")).to_have_count(5)

    def pixels(size):
        row = page.locator(".meter", has=page.get_by_text(f"{size:,} of 1,000 items", exact=True))
        return row.locator(".level").evaluate("level => level.offsetWidth")

    assert [pixels(size) for size in (0, 1, 500, 999, 1000)] == [0, 3, 70, 136, 140]


def test_a_buffer_is_on_disk_once_it_is_saved(visit, make):
    buffer = make()
    buffer.add({"x": 1})
    disk = visit().locator("dt:text-is('On disk') + dd")
    expect(disk).to_have_text("nothing")
    buffer.snapshot()
    expect(disk).to_contain_text("B")
