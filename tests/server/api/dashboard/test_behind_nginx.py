"""The `tab` fixture fails a test whose page asks for anything outside of the prefix."""

import pytest
from playwright.sync_api import expect

from harness import numbered, until
from nginx import Nginx, plain_config

from .canvases import INKED


@pytest.fixture
def start_nginx(tmp_path):
    started = []

    def start(config):
        started.append(Nginx(tmp_path / "nginx", config))
        return started[0].url

    yield start
    started[0].stop()


@pytest.fixture
def prefixed(start_nginx, shared_server):
    return start_nginx(plain_config([shared_server.url])) + "/0"


def test_a_run_is_watched_under_a_prefix(prefixed, tab, client):
    page = tab.open(prefixed)
    tab.run_snippet()
    assert page.locator(".brand img").evaluate("image => image.naturalWidth") > 0

    page.get_by_role("link", name="demo").click()
    expect(tab.value("Fill")).to_have_text("1,000")
    until(lambda: tab.card("Fill").locator("canvas").evaluate(INKED) > 5)
    client.buffer("demo").add({"obs": [0, 0], "action": 12345, "reward": 0})
    page.get_by_role("link", name="Look inside").click()
    expect(tab.card("Item")).to_contain_text("12345")

    # Shared, and with the prefix's last slash left out, for which nginx redirects.
    shared = page.url
    assert shared.startswith(f"{prefixed}/#/buffers/demo/inside")
    for address in (shared, shared.replace("/#", "#")):
        page.goto("about:blank")
        page.goto(address)
        expect(tab.card("Item")).to_contain_text("12345")
        assert page.url == shared
    tab.requests.remove(prefixed)
    expect(page.get_by_text("must end with a slash")).to_be_hidden()


def test_a_proxy_that_does_not_add_the_slash_is_explained(start_nginx, tab, shared_server):
    location = f"location = /replay {{ proxy_pass {shared_server.url}/; }}"
    tab.url = start_nginx(f"server {{ listen ADDRESS; {location} location / {{ return 404; }} }}")
    tab.provoke("404")
    tab.page.goto(f"{tab.url}/replay")
    expect(tab.page.get_by_text("the address must end with a slash")).to_be_visible()


def test_each_prefix_has_its_token_and_a_502_passes(start_nginx, tab, start_server):
    servers = [start_server("--token", f"s3cret-{n}") for n in range(2)]
    with servers[0].client(token="s3cret-0") as client:
        client.create_buffer("b", capacity=10, durability="journal").extend(numbered(0, 3))
    origin = start_nginx(plain_config([server.url for server in servers]))
    tab.provoke("401", "502")
    page = tab.open(f"{origin}/0", "buffers/b")
    page.get_by_label("Token").fill("s3cret-0")
    page.keyboard.press("Enter")
    expect(tab.card("Newest item")).to_contain_text("int64")

    servers[0].kill()
    expect(page.locator("#notice")).to_contain_text("a proxy before it, answers with HTTP 502")
    expect(tab.value("Fill")).to_have_text("3")
    servers[0].start()
    with servers[0].client(token="s3cret-0") as client:
        client.buffer("b").add({"x": 3})
    expect(tab.value("Fill")).to_have_text("4")
    expect(page.locator("#notice")).to_be_empty()
    expect(page.locator("main")).not_to_contain_text("502")

    # The other server is not sent this one's token.
    with page.expect_request("**/watch/overview") as request:
        page.goto(f"{origin}/1/")
    assert "authorization" not in request.value.headers
    expect(page.get_by_label("Token")).to_be_visible()
    tab.url = origin


def test_the_apis_page_works_under_a_prefix(prefixed, tab):
    page = tab.open(prefixed)
    page.get_by_role("link", name="API").click()
    page.get_by_text("/healthz", exact=True).first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".request-url pre")).to_have_text(f"{prefixed}/healthz")
    expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
