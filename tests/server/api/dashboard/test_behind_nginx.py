import pytest
from playwright.sync_api import expect

from harness import numbered
from nginx import Nginx, plain_config


@pytest.fixture
def prefixed(shared_server, tmp_path):
    nginx = Nginx(tmp_path / "nginx", plain_config([shared_server.url]))
    yield f"{nginx.url}/0"
    nginx.stop()


def test_the_dashboard_works_under_a_prefix(prefixed, tab, make):
    buffer = make()
    buffer.extend(numbered(0, 7))
    page = tab.open(prefixed)
    with page.expect_response(lambda reply: f"/watch/buffers/{buffer.name}" in reply.url) as detail:
        page.get_by_role("link", name=buffer.name).click()
    assert detail.value.status == 200


def test_the_apis_page_works_under_a_prefix(prefixed, tab):
    page = tab.open(prefixed)
    page.get_by_role("link", name="API").click()
    page.get_by_text("/healthz", exact=True).first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".request-url pre")).to_have_text(f"{prefixed}/healthz")
    expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
