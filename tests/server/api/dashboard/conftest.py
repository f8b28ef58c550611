from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from programs import require

FLAGS = Path(__file__).with_name("chromium-flags.txt").read_text().split()

LOOK = {"viewport": {"width": 1280, "height": 1000}, "color_scheme": "light"}

expect.set_options(timeout=30_000)


class Tab:
    """A page, and all that it has requested and complained of."""

    def __init__(self, page):
        self.page = page
        self.requests, self.complaints, self.provoked = [], [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("console", self._note)

    def _note(self, message):
        if message.type in ("error", "warning"):
            self.complaints.append(message.text)

    def open(self, url, route=""):
        self.url = url
        self.page.goto(f"{url}/#/{route}")
        return self.page

    def provoke(self, *failures):
        """The browser itself logs each request that fails."""
        self.provoked += failures

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def value(self, title):
        return self.card(title).locator(".value")

    def fact(self, title, term):
        return self.card(title).locator(f"dt:text-is('{term}') + dd")

    def run_snippet(self):
        """Runs the page's Python, which must name the address that the page was opened at."""
        snippet = self.page.locator(".snippet")
        expect(snippet).to_be_visible()
        assert f'Client("{self.url}")' in snippet.inner_text()
        names = {}
        exec(snippet.inner_text(), names)
        names["client"].close()

    def asked(self, part):
        return [url for url in self.requests if part in url]

    def next_poll(self):
        with self.page.expect_request_finished(lambda request: "/watch/" in request.url):
            pass

    def hurry(self):
        """Saves the wait for the next poll: a page polls at once when its tab is shown again."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def check(self):
        def provoked(text):
            failed = text.startswith("Failed to load resource")
            return failed and any(failure in text for failure in self.provoked)

        assert [text for text in self.complaints if not provoked(text)] == []
        assert [url for url in self.requests if not url.startswith(self.url + "/")] == []


@pytest.fixture(scope="package")
def browser():
    chromium = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="package")
def window(browser):
    """Shared, since opening one costs as much as a whole test. A blank tab keeps it open."""
    context = browser.new_context(**LOOK)
    context.new_page()
    return context


def checked(page):
    """Fails the test if the console has errors, or a request went to another place."""
    tab = Tab(page)
    yield tab
    page.close()
    tab.check()


# They ask for the servers' fixtures so as to be closed before those take buffers and servers away.
@pytest.fixture
def tab(window, client, start_server):
    yield from checked(window.new_page())


@pytest.fixture
def timed_tab(browser, client, start_server):
    """Its clock can be moved on. That affects a whole window, so it has its own."""
    page = browser.new_page(**LOOK)
    page.clock.install()
    yield from checked(page)


@pytest.fixture
def phone(browser, client, start_server):
    """A small one, in a time zone far from UTC."""
    size = {"width": 360, "height": 640}
    options = {"is_mobile": True, "has_touch": True, "device_scale_factor": 2}
    yield from checked(browser.new_page(viewport=size, timezone_id="Asia/Tokyo", **options))


@pytest.fixture
def visit(tab, shared_server):
    def visit(buffer=None, rest=""):
        return tab.open(shared_server.url, "" if buffer is None else f"buffers/{buffer.name}{rest}")

    return visit
