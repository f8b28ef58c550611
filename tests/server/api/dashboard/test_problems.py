"""Suspect calls, as the dashboard shows them."""

from playwright.sync_api import expect


def test_each_problem_is_shown_once_and_as_text(make, visit):
    buffer = make(alpha=0.5)
    buffer.get(buffer.extend({"<b>x": [1]}), fields={"<b>x": 2})
    page = visit(buffer)
    expect(page.locator(".badge")).to_have_text("Problem")
    expect(page.locator(".sentence")).to_contain_text("ignores alpha")
    expect(page.locator(".problems li")).to_have_count(1)
    expect(page.locator(".problems li")).to_contain_text("fields={'<b>x': 2}")
